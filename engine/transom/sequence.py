"""A request's state inside the engine."""

import time
from array import array

from transom.cache.tables import SequencePages
from transom.request import Logprobs, Request


class Sequence:
    """It knows `tokens` and has cached the first `computed` of them. A step closes that gap."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: array[int] = request.prompt  # shared among choices until this one first runs
        self.computed = 0
        self.prompt_logprobs: list[Logprobs] = []
        self.queue_seconds: float | None = None
        self._arrived = time.monotonic()
        self._pages: SequencePages | None = None

    @property
    def pages(self) -> SequencePages:
        assert self._pages is not None, "only a running sequence has pages"
        return self._pages

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed

    def start(self, pages: SequencePages) -> None:
        self._pages = pages
        if self.queue_seconds is None:
            self.queue_seconds = time.monotonic() - self._arrived
            self.tokens = array("i", self.tokens)

    def stop(self) -> None:
        self.pages.release()
        self._pages, self.computed = None, 0
