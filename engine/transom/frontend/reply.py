"""Turns one request's events into text, thoughts and calls, a token at a time."""

import codecs
from collections.abc import Iterable

from transom.errors import GenerationError
from transom.frontend.formats.parser import Parser
from transom.frontend.output import Output
from transom.frontend.tokenizer.tokenizer import Tokenizer
from transom.params import SamplingParams
from transom.protocol.events import Event
from transom.protocol.request import Request


class Detokenizer:
    """Gives whole characters only. The bytes of one that is never completed are dropped."""

    def __init__(self, tokenizer: Tokenizer | None, skip_special: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        if self._tokenizer is None or (self._skip_special and token in self._tokenizer.special_ids):
            return ""
        return self._decoder.decode(self._tokenizer.token_bytes(token))

    def pieces(self, tokens: Iterable[int]) -> list[str]:
        return [self.add(token) for token in tokens]


class Reply:
    """Reads the events of one request. Stop strings apply to the answer's text, not to thoughts or calls."""

    def __init__(
        self, request: Request, params: SamplingParams, tokenizer: Tokenizer | None, parser: Parser | None = None
    ) -> None:
        self.request = request
        self.generated = 0
        self.cached_tokens = 0
        self.reasoning_tokens = 0
        self._parser = parser or Parser()
        self._detokenizer = Detokenizer(tokenizer, params.skip_special_tokens)
        self._include_stop = params.include_stop_str_in_output
        self._callers_stops = params.stop_strings
        self._stops = list(self._callers_stops)
        if self._parser.end_text and not params.ignore_eos:
            self._stops.append(self._parser.end_text)
        self._held = ""  # text that may turn out to start a stop string
        self._length = 0

    def add(self, event: Event) -> Output:
        """If the result has a finish reason and the event has none, the caller cancels the request."""
        if event.error:
            raise GenerationError(event.error)
        parser = self._parser
        output = Output(finish_reason=event.finish_reason)
        parser.output = output
        if event.prompt:
            self.cached_tokens = event.prompt.cached_tokens
            output.prompt_logprobs = event.prompt.prompt_logprobs
        if event.token is not None:
            self.generated += 1
            output.token_ids = [event.token]
            output.text_offsets = [self._length]
            output.logprobs = [event.logprobs] if event.logprobs else []
            self._read(event.token)
        if event.finish_reason:
            parser.finish(cut_short=event.finish_reason == "length")
        self._length += len(output.text)
        self._apply_stops(output)
        if parser.complete:
            output.finish_reason = "stop"
        if output.finish_reason == "stop" and parser.calls:
            output.finish_reason = "tool_calls"
        return output

    def _read(self, token: int) -> None:
        parser = self._parser
        was_thinking = parser.thinking
        if token in parser.markers:
            parser.read_marker(parser.markers[token])
        elif token not in self.request.decoding.stop_ids or self._include_stop:
            parser.read(self._detokenizer.add(token))
        if was_thinking or parser.thinking:
            self.reasoning_tokens += 1

    def _apply_stops(self, output: Output) -> None:
        pending = self._held + output.text
        if found := self._stop_in(pending, new_from=len(self._held)):
            end, start = found
            output.text = pending[:end] if self._include_stop else pending[:start]
            output.finish_reason = "stop"
            if pending[start:end] in self._callers_stops:
                output.stop_string = pending[start:end]
            self._held = ""
        else:
            safe = len(pending) if output.finish_reason or output.tool_calls else self._safe_length(pending)
            output.text = pending[:safe]
            self._held = pending[safe:]

    def _stop_in(self, text: str, new_from: int) -> tuple[int, int] | None:
        """The end and the start of a stop string that new text completes. The first to be completed wins."""
        if self.generated < self.request.decoding.min_tokens:
            return None
        found = ((text.find(stop, max(0, new_from - len(stop) + 1)), len(stop)) for stop in self._stops)
        return min(((start + length, start) for start, length in found if start >= 0), default=None)

    def _safe_length(self, text: str) -> int:
        if not self._stops:
            return len(text)
        return next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self._stops))
