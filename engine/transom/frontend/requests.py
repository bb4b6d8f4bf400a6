"""Checks prompts and their parameters against the model, and makes the engine's requests."""

import dataclasses
import itertools
import math
import secrets
from array import array
from collections.abc import Collection, Sequence

from transom.errors import RequestError
from transom.frontend.claims import Claim
from transom.frontend.formats.format import ReplyStart, Turn
from transom.frontend.grammar_compiler import needs_grammar
from transom.frontend.prompts import Prompt, PromptEncoder, TooLongError
from transom.frontend.reply import Reply
from transom.loading.checkpoint import Checkpoint
from transom.params import SamplingParams
from transom.protocol.request import Decoding, Generate, Request, Scope, Score, Task
from transom.protocol.status import EngineInfo

_GREEDY_BELOW = 1e-5

# What a request holds, in bytes, in both processes together.
_CHOICE_BYTES = 4096
_TOKEN_BYTES = 4  # in each process, and again in each running choice
_EDIT_BYTES = 200  # for each token with a bias or a penalty, in each running choice
LOGPROB_BYTES = 400  # for a token's own, or an alternative: as objects, and then as JSON


class RequestBuilder:
    """Makes the engine's requests, and the replies that read their events. Threads may share it."""

    def __init__(self, checkpoint: Checkpoint, encoder: PromptEncoder, info: EngineInfo) -> None:
        self._encoder = encoder
        self._defaults = checkpoint.sampling_defaults
        self._vocab_size = info.vocab_size
        self._capacity = info.capacity
        self._stop_ids = frozenset(token for token in encoder.stop_ids if 0 <= token < info.vocab_size)
        self._suppressed = [token for token in checkpoint.suppressed_ids if 0 <= token < info.vocab_size]
        self._ids = itertools.count()

    def checked(self, prompt: Prompt, params: SamplingParams, claim: Claim) -> Prompt:
        """Refuse a prompt that cannot be served. Otherwise claim its memory, and return it with its tokens packed."""
        length = len(prompt.token_ids)
        if not length:
            raise RequestError("The prompt is empty.", "prompt")
        limit = self._longest_sequence(prompt)
        shortest_reply = 0 if params.max_tokens == 0 else 1
        if length + shortest_reply > limit:
            raise TooLongError(limit, length)
        self.check_ids(prompt.token_ids, "prompt")
        claim.add(params.n * _CHOICE_BYTES + (2 + params.n) * length * _TOKEN_BYTES, "its prompts")
        if params.prompt_logprobs is not None:
            entries = params.n * length * (1 + params.prompt_logprobs)
            claim.add(entries * LOGPROB_BYTES, "its prompts' log-probabilities")
        return dataclasses.replace(prompt, token_ids=array("i", prompt.token_ids))

    def replies(self, prompts: Sequence[Prompt], params: SamplingParams, claim: Claim) -> list[Reply]:
        """One for each choice of each `checked` prompt. With a grammar, this waits for a worker."""
        if params.stop_strings or params.structured_outputs is not None:
            self._encoder.required_tokenizer()
        running = min(len(prompts) * params.n, self._capacity.max_sequences)
        decodings: dict[ReplyStart | None, Decoding] = {}  # the prompts of one call differ in nothing else that counts
        replies = []
        for prompt in prompts:
            start = prompt.turn.start if prompt.turn else None
            if start not in decodings:
                decodings[start] = self._decoding(params, prompt.turn, running, claim)
            replies += self._choices(prompt, params, decodings[start])
        edits = len(params.logit_bias) + len(params.stop_token_ids)
        if any(decoding.repetition_penalty != 1 for decoding in decodings.values()):
            edits += max(len(set(prompt.token_ids)) for prompt in prompts)
        claim.add(running * edits * _EDIT_BYTES, "its biases and penalties")
        return replies

    def check_ids(self, ids: Collection[int], param: str) -> None:
        for token in ids:
            if not hasattr(token, "__index__") or not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{param} has {token!r:.40}, not a token id from 0 to {self._vocab_size - 1}.", param
                )

    def _choices(self, prompt: Prompt, params: SamplingParams, decoding: Decoding) -> list[Reply]:
        assert isinstance(prompt.token_ids, array)
        task = self._task(prompt, params, decoding)
        replies = []
        for choice in range(params.n):
            request = Request(
                id=next(self._ids),
                prompt=prompt.token_ids,
                task=task,
                choice=choice,
                scope=Scope(salt=params.cache_salt),
                spans=prompt.spans,
                message_offsets=prompt.message_offsets,
            )
            turn = prompt.turn
            parser = turn.format.parser(turn, params.structured_outputs is not None) if turn else None
            replies.append(Reply(request, params, self._encoder.tokenizer, parser))
        return replies

    def _task(self, prompt: Prompt, params: SamplingParams, decoding: Decoding) -> Task:
        if params.max_tokens == 0:
            return Score(params.prompt_logprobs)
        room = self._longest_sequence(prompt) - len(prompt.token_ids)
        unseeded = params.seed in (None, -1)  # as on vLLM and llama.cpp
        return Generate(
            max_tokens=room if params.max_tokens is None else min(room, params.max_tokens),
            decoding=decoding,
            seed=secrets.randbits(64) if unseeded else params.seed or 0,
            prompt_logprobs=params.prompt_logprobs,
        )

    def _longest_sequence(self, prompt: Prompt) -> int:
        """An indivisible span is computed in one step, so it needs more pages than text does."""
        capacity = self._capacity
        indivisible = max((span.length for span in prompt.spans if span.indivisible), default=0)
        if not indivisible:
            return capacity.max_model_len
        return capacity.layout.longest_sequence(capacity.pages, capacity.max_model_len, indivisible)

    def _decoding(self, params: SamplingParams, turn: Turn | None, running: int, claim: Claim) -> Decoding:
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.stop_token_ids, "stop_token_ids")
        foreign = turn.format.foreign_ids if turn and turn.toolbox.tools else ()
        banned = [token for token in (*foreign, *self._suppressed) if token < self._vocab_size]
        stop_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_ids |= self._stop_ids
        grammar = self._encoder.grammars.compile(params, turn, running, claim) if needs_grammar(params, turn) else None

        def setting(name: str) -> float:
            given = getattr(params, name)
            return float(self._defaults.get(name, getattr(Decoding, name)) if given is None else given)

        return Decoding(
            temperature=0.0 if setting("temperature") < _GREEDY_BELOW else setting("temperature"),
            top_k=int(setting("top_k")) if 0 < setting("top_k") < self._vocab_size else 0,
            top_p=max(setting("top_p"), 1e-30),  # 0 keeps the best token
            min_p=setting("min_p"),
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=setting("repetition_penalty"),
            logit_bias={**params.logit_bias, **dict.fromkeys(banned, -math.inf)},
            stop_ids=stop_ids,
            min_tokens=params.min_tokens,
            logprobs=params.logprobs,
            grammar=grammar,
        )
