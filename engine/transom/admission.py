"""Checks a prompt and its parameters against the model, and makes the engine's requests."""

import itertools
import math
import secrets
from array import array
from collections.abc import Collection

from transom.errors import RequestError
from transom.loading.checkpoint import Checkpoint
from transom.params import SamplingParams
from transom.prompts import Prompt, PromptEncoder, too_long
from transom.request import Decoding, Request
from transom.status import EngineInfo
from transom.text.reply import Reply

_GREEDY_BELOW = 1e-5


class Admission:
    def __init__(self, checkpoint: Checkpoint, encoder: PromptEncoder, info: EngineInfo) -> None:
        self._encoder, self._defaults = encoder, checkpoint.sampling_defaults
        self._vocab_size, self._max_length = info.vocab_size, info.capacity.max_model_len
        self._stop_ids = frozenset(token for token in encoder.stop_ids if 0 <= token < info.vocab_size)
        self._suppressed = {token: -math.inf for token in checkpoint.suppressed_ids if 0 <= token < info.vocab_size}
        self._ids = itertools.count()

    def replies(self, prompt: Prompt, params: SamplingParams) -> list[Reply]:
        """One for each choice. Each holds the request to submit, and reads the events that answer it."""
        length = len(prompt.token_ids)
        room = self._max_length - length
        if not length:
            raise RequestError("The prompt is empty.", "prompt")
        if room < (params.max_tokens != 0):
            raise too_long(self._max_length, length)
        self.check_ids(prompt.token_ids, "prompt")
        if params.stop_strings:
            self._encoder.required_tokenizer()
        tokens, decoding = array("i", prompt.token_ids), self._decoding(params)
        max_tokens = room if params.max_tokens is None else min(room, params.max_tokens)
        seed = secrets.randbits(64) if params.seed is None else params.seed
        requests = (
            Request(
                next(self._ids), tokens, max_tokens, decoding, seed, choice, params.cache_salt, prompt.message_offsets
            )
            for choice in range(params.n)
        )
        return [Reply(request, params, self._encoder.tokenizer) for request in requests]

    def check_ids(self, ids: Collection[int], param: str) -> None:
        for token in ids:
            if not hasattr(token, "__index__") or not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{param} has {token!r:.40}, not a token id from 0 to {self._vocab_size - 1}.", param
                )

    def _decoding(self, params: SamplingParams) -> Decoding:
        self.check_ids(params.logit_bias, "logit_bias")
        self.check_ids(params.stop_token_ids, "stop_token_ids")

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
            logit_bias={**params.logit_bias, **self._suppressed},
            stop_ids=frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else self._stop_ids),
            min_tokens=params.min_tokens,
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )
