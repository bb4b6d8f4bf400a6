"""The engine in the caller's own process."""

import numbers
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transom.admission import Admission
from transom.core import Engine
from transom.errors import RequestError
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom.params import SamplingParams
from transom.prompts import Prompt, PromptEncoder
from transom.text.chat import Chat, checked_effort
from transom.text.chat_completions import read_messages, read_toolbox
from transom.text.output import Output, joined
from transom.text.reply import Reply

Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

_ONE_AT_A_TIME = threading.Lock()  # the kernels' thread pool is the process's, and is not always re-entrant


@dataclass(frozen=True)
class Result:
    prompt_token_ids: list[int]
    outputs: list[Output]  # one for each of `n`
    cached_tokens: int = field(compare=False)


class LLM:
    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        """`flags` are those of `transom serve`, with underscores."""
        options = EngineOptions(**flags)
        checkpoint = open_checkpoint(os.fspath(model), options)
        self.encoder = PromptEncoder(checkpoint, options)
        with _ONE_AT_A_TIME:
            self.engine = Engine(checkpoint, options)
        self._admission = Admission(checkpoint, self.encoder, self.engine.info)

    def generate(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], params: Params = None
    ) -> list[Result]:
        """Complete one prompt or many, each text or token ids. Results come in the same order."""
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
        groups = [self._admission.replies(prompt, own) for prompt, own in zip(prompts, each, strict=True)]
        with _ONE_AT_A_TIME:
            pieces = self._complete({reply.request.id: reply for group in groups for reply in group})
        return [
            Result(
                group[0].request.prompt.tolist(),
                [joined(pieces[reply.request.id]) for reply in group],
                group[0].cached_tokens,
            )
            for group in groups
        ]

    def _complete(self, replies: dict[int, Reply]) -> dict[int, list[Output]]:
        pieces: dict[int, list[Output]] = {request_id: [] for request_id in replies}
        try:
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
        finally:  # an error or Ctrl-C leaves nothing behind for the next call
            for request_id in replies:
                self.engine.cancel(request_id)
        return pieces
