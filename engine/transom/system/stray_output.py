"""Keeps a JSON log valid, whatever native code, libraries and child processes print."""

import atexit
import contextlib
import json
import logging
import os
import sys
import threading
from typing import TextIO

from transom.system.log_formats import json_line

_END = "\0"  # children may hold the pipe open, so its end has to be said
_LAST_WORDS_SECONDS = 2


class StrayOutput:
    """A pipe in place of standard output and error, which children inherit, and a thread that makes JSON of it."""

    def __init__(self, handler: "logging.StreamHandler[TextIO]") -> None:
        self._handler = handler
        self._reading_end, self._writing_end = os.pipe()
        self._relaying = threading.Thread(target=self._relay, daemon=True)

    def capture(self) -> None:
        """From now until this process exits. Its own records go past the pipe."""
        self._handler.setStream(os.fdopen(os.dup(sys.stderr.fileno()), "w"))
        for stream in (sys.stdout, sys.stderr):
            os.dup2(self._writing_end, stream.fileno())
        self._relaying.start()
        atexit.register(self._finish)

    def _relay(self) -> None:
        with os.fdopen(self._reading_end, errors="replace", closefd=False) as pipe:
            for line in pipe:
                text = line.rstrip()
                if text == _END:
                    return
                if text:
                    self._write(text if _is_record(text) else json_line("output", logging.WARNING, text))

    def _write(self, line: str) -> None:
        assert self._handler.lock
        with self._handler.lock, contextlib.suppress(OSError):  # were the pipe not emptied, its writers would stall
            print(line, file=self._handler.stream, flush=True)

    def _finish(self) -> None:
        sys.stdout.flush()
        os.write(self._writing_end, f"\n{_END}\n".encode())
        self._relaying.join(_LAST_WORDS_SECONDS)


def _is_record(text: str) -> bool:
    """One that a child's own handler wrote, and that no other writer has cut into."""
    try:
        return text.startswith('{"time": ') and "message" in json.loads(text)
    except ValueError:
        return False
