"""What the formats' parsers share. One parser serves streamed and unstreamed replies alike."""

import secrets
from collections.abc import Mapping

from transom.frontend.formats.arguments import ArgumentReader
from transom.frontend.output import Output, ToolCall

_SURPLUS = "} \t\r\n"  # models lose count of their braces


class Parser:
    """Reads one reply, and adds what it finds to `output`. This one finds only text.

    Markers are read by token id, so text that merely spells one stays text.
    """

    def __init__(
        self, markers: Mapping[int, str] | None = None, *, parallel: bool = True, end_text: str | None = None
    ) -> None:
        self.markers = markers or {}
        self.end_text = end_text  # ends the answer, where the template's end of a turn is no one token
        self.output = Output()
        self.thinking = False
        self.calls = 0
        self.complete = False  # the one call that was allowed has been read
        self._parallel = parallel
        self._arguments: ArgumentReader | None = None  # while inside a call's
        self._after_arguments = False  # they are whole, but their call is still open
        self._between_parts = False

    def read(self, text: str) -> None:
        self._say(text)

    def read_marker(self, marker: str) -> None:
        self._say(marker)

    def finish(self, cut_short: bool) -> None:
        """Give up whatever is held back."""
        if not cut_short:
            self._end_call()

    def _say(self, text: str) -> None:
        if self._between_parts:
            text = text.lstrip()
            self._between_parts = not text
        if not self.complete:
            self.output.text += text

    def _begin_call(self, name: str) -> None:
        self.output.tool_calls.append(ToolCall(self.calls, id=f"call_{secrets.token_hex(12)}", name=name))
        self.calls += 1
        self._arguments = ArgumentReader()

    def _read_arguments(self, text: str) -> str:
        """Return the text that is no part of a call."""
        if self._arguments is not None:
            written, text = self._arguments.read(text)
            self._write_arguments(written)
            if self._arguments.complete:
                self._end_call()
                self._after_arguments = True
        if self._after_arguments:
            text = text.lstrip(_SURPLUS)
            self._after_arguments = not text
        return text

    def _write_arguments(self, text: str) -> None:
        calls = self.output.tool_calls
        if calls and calls[-1].index == self.calls - 1:
            calls[-1].arguments += text
        elif text:
            calls.append(ToolCall(self.calls - 1, text))

    def _end_call(self) -> None:
        self._after_arguments = False
        if self._arguments is None:
            return
        self._write_arguments(self._arguments.finish())
        self._arguments = None
        self._between_parts = True
        self.complete = not self._parallel
