"""Encodes the media that keeps a sequence waiting, a little between each two steps."""

from weakref import WeakKeyDictionary

from torch import Tensor

from transom.protocol.request import Span
from transom.runner.encoders.tower import Tower
from transom.scheduling.scheduler import Scheduler
from transom.scheduling.sequence import SequenceState

_SECONDS_BETWEEN_STEPS = 0.2


class SpanEncoder:
    """Drives the tower, and keeps each span's rows for as long as a request refers to the span."""

    def __init__(self, tower: Tower | None) -> None:
        self.embeddings: WeakKeyDictionary[Span, Tensor] = WeakKeyDictionary()
        self._tower = tower
        self._unfinished: tuple[SequenceState, Span] | None = None

    def next_span(self, scheduler: Scheduler) -> tuple[SequenceState, Span] | None:
        """The one that was begun, unless its request has ended; then the one that the scheduler waits for."""
        for candidate in (self._unfinished, scheduler.wanted_span):
            if candidate and scheduler.holds(candidate[0]):
                return candidate
        if self._unfinished:
            self.clear()
        return None

    def work_on(self, sequence: SequenceState, span: Span) -> bool:
        """Return whether the span's rows are ready."""
        assert self._tower
        if span not in self.embeddings:  # the choices of a request share their spans
            self._unfinished = (sequence, span)
            rows = self._tower.work_on(span, sequence.request.scope, _SECONDS_BETWEEN_STEPS)
            if rows is None:
                return False
            self.embeddings[span] = rows.cpu()  # a long queue must not fill the device
        self._unfinished = None
        return True

    def clear(self) -> None:
        self._unfinished = None
        if self._tower:
            self._tower.abandon()
