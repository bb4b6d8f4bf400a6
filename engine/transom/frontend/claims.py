"""The memory that requests hold outside the cache, counted in bytes against one limit.

Whatever grows with a request is claimed before it is made, by an upper estimate that covers every process.
"""

import contextlib
import math
import threading
from collections.abc import Iterator

from transom.errors import AbandonedError, OverloadedError, TooLargeError
from transom.system.host import return_freed_memory
from transom.system.units import format_size

# Large requests leave a share of the limit to small ones, so that a few of them cannot shut everyone out. Small ones
# leave a share to replies that are under way, so that a flood cannot cut those short.
SMALL_BYTES = 4 << 20
_SHARE_FOR_LARGE = 7 / 8
_SHARE_FOR_SMALL = 15 / 16
_WORTH_RETURNING_BYTES = 32 << 20


class MemoryBudget:
    """What all requests hold together. Only their claims change it."""

    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.held = 0
        self.lock = threading.RLock()


class Claim:
    """One request's part of a budget. Closing it frees that part, and stops the work still being done for it."""

    def __init__(self, budget: MemoryBudget | None = None) -> None:
        self._budget = budget or MemoryBudget()
        self.is_large = False  # whether it ever was
        self._held = 0
        self._abandoned = False

    @property
    def held(self) -> int:
        return self._held

    def add(self, nbytes: int, purpose: str, *, urgent: bool = False) -> None:
        """Hold more, or raise an error that names the `purpose`. What is `urgent` may take the very last bytes."""
        budget = self._budget
        with budget.lock:
            self.check_open()
            wanted = self._held + nbytes
            share = _SHARE_FOR_SMALL if wanted <= SMALL_BYTES else _SHARE_FOR_LARGE
            limit = budget.limit if urgent else budget.limit * share
            if wanted > limit:
                raise TooLargeError(
                    f"With {purpose}, this request needs {format_size(wanted)} of memory, and the limit is "
                    f"{format_size(limit)}. Ask for less at once, or raise --max-request-memory-bytes.",
                    code="request_too_large",
                )
            if budget.held + nbytes > limit:
                raise OverloadedError(f"Other requests hold the memory for {purpose}; try again shortly.")
            self._held = wanted
            self.is_large = self.is_large or wanted > SMALL_BYTES
            budget.held += nbytes

    def release(self, nbytes: int) -> None:
        with self._budget.lock:
            nbytes = min(nbytes, self._held)  # closing may have come first
            self._held -= nbytes
            self._budget.held -= nbytes

    @contextlib.contextmanager
    def borrowing(self, nbytes: int, purpose: str) -> Iterator[None]:
        """Hold working memory for as long as a job runs."""
        self.add(nbytes, purpose)
        try:
            yield
        finally:
            if nbytes > _WORTH_RETURNING_BYTES:
                return_freed_memory()
            self.release(nbytes)

    def check_open(self) -> None:
        if self._abandoned:
            raise AbandonedError("The request was abandoned.")

    def abandon(self) -> None:
        """Stop the work still being done for it. It holds its memory until it is closed."""
        self._abandoned = True

    def close(self) -> None:
        with self._budget.lock:
            self.abandon()
            self.release(self._held)
