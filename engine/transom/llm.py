"""The engine in the caller's own process."""

import itertools
import numbers
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transom.engine.engine import Engine
from transom.errors import RequestError, TransomError
from transom.frontend.chat import Chat, checked_effort
from transom.frontend.claims import Claim
from transom.frontend.conversation.chat_completions import read_messages, read_toolbox
from transom.frontend.output import Output, joined
from transom.frontend.prompts import Prompt, PromptEncoder
from transom.frontend.reply import Reply
from transom.frontend.requests import RequestBuilder
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom.params import SamplingParams

Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_ONE_AT_A_TIME = threading.Lock()  # the kernels' thread pool is the process's, and is not always re-entrant
_first_process: dict[str, int] = {}


@dataclass(frozen=True)
class Result:
    prompt_token_ids: list[int]
    outputs: list[Output]  # one for each of `n`
    cached_tokens: int = field(compare=False)


class LLM:
    """A model, loaded in this process. Calls from several threads take turns."""

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        """`flags` are those of `transom serve`, with underscores."""
        _check_not_forked()
        options = EngineOptions(**flags)
        checkpoint = open_checkpoint(os.fspath(model), options)
        self.encoder = PromptEncoder(checkpoint, options)
        with _ONE_AT_A_TIME:
            self.engine = Engine(checkpoint, options, self.encoder.spellings)
        self._interrupted = False
        self._requests = RequestBuilder(checkpoint, self.encoder, self.engine.info)

    def generate(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], params: Params = None
    ) -> list[Result]:
        """Complete one prompt or many, each text or token ids. Results come in the same order."""
        _check_not_forked()
        single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], numbers.Integral))
        batch: Sequence[Any] = [prompts] if single else prompts
        return self._run([self.encoder.encode(prompt) for prompt in batch], params)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        reasoning_effort: str | None = None,
    ) -> list[Result]:
        """Answer one conversation or many."""
        _check_not_forked()
        batch: Sequence[Any] = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        toolbox = read_toolbox(tools or (), tool_choice, parallel=parallel_tool_calls)
        chats = (
            Chat(
                messages=read_messages(conversation),
                toolbox=toolbox,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables=chat_template_kwargs or {},
                reasoning_effort=checked_effort(reasoning_effort, "reasoning_effort"),
            )
            for conversation in batch
        )
        return self._run([self.encoder.encode(chat) for chat in chats], params)

    def _run(self, prompts: list[Prompt], params: Params) -> list[Result]:
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts but {len(each)} SamplingParams.")
        claim = Claim()
        replies = []
        for _, run in itertools.groupby(zip(prompts, each, strict=True), key=lambda pair: id(pair[1])):
            pairs = list(run)  # those with the same parameters share one copy of them, and of any grammar
            checked = [self._requests.checked(prompt, own, claim) for prompt, own in pairs]
            replies += self._requests.replies(checked, pairs[0][1], claim)
        with _ONE_AT_A_TIME:
            pieces = self._complete({reply.request.id: reply for reply in replies})
        results: list[Result] = []
        for reply in replies:
            if reply.request.choice == 0:
                results.append(Result(reply.request.prompt.tolist(), [], reply.cached_tokens))
            results[-1].outputs.append(joined(pieces[reply.request.id]))
        return results

    def _complete(self, replies: dict[int, Reply]) -> dict[int, list[Output]]:
        if self._interrupted:  # Ctrl-C can come between any two lines, so nothing that the last call touched is kept
            self.engine.reset()
        self._interrupted = True
        try:
            pieces = self._read_replies(replies)
        except TransomError:  # raised between steps, when all is in order
            for request_id in replies:
                self.engine.cancel(request_id)
            self._interrupted = False
            raise
        self._interrupted = False
        return pieces

    def _read_replies(self, replies: dict[int, Reply]) -> dict[int, list[Output]]:
        pieces: dict[int, list[Output]] = {request_id: [] for request_id in replies}
        for reply in replies.values():
            self.engine.add(reply.request)
        while self.engine.busy:
            for event in self.engine.step():
                own = pieces[event.request_id]
                if own and own[-1].finish_reason:  # a stop string came earlier in this step
                    continue
                own.append(replies[event.request_id].add(event))
                if own[-1].finish_reason:
                    self.engine.cancel(event.request_id)
        return pieces


def _check_not_forked() -> None:
    """A fork has none of its parent's threads, and would wait for them for ever."""
    if _first_process.setdefault("id", os.getpid()) != os.getpid():
        raise TransomError(
            "This process was forked from one that had loaded an LLM, so it cannot run any. "
            "Start it with multiprocessing's spawn method, or fork before loading."
        )
