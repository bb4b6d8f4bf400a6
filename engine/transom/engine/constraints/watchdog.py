"""Cancels a native call once its thread has done too much work in it.

Work is the thread's own processor time, so a busy or paused machine cancels nothing.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_TICK_SECONDS = 0.02


@dataclass
class _Call:
    seconds: float
    cancel: Callable[[], None]
    first_seen: float | None = None  # on its thread's clock; most calls end before any tick sees them


class _Watchdog:
    """One thread, which ticks only while calls are being made."""

    def __init__(self) -> None:
        self._calls: dict[int, _Call] = {}  # by thread
        self._active = threading.Event()

    @contextlib.contextmanager
    def limit(self, seconds: float, cancel: Callable[[], None]) -> Iterator[None]:
        thread = threading.get_ident()
        self._calls[thread] = _Call(seconds, cancel)
        if not self._active.is_set():
            self._active.set()
            _start_once(self._watch)
        try:
            yield
        finally:
            del self._calls[thread]

    def _watch(self) -> None:
        while self._active.wait():
            time.sleep(_TICK_SECONDS)
            self._active.clear()
            for thread in list(self._calls):
                self._active.set()
                self._check(thread)

    def _check(self, thread: int) -> None:
        if (call := self._calls.get(thread)) is None:
            return
        now = _processor_seconds(thread)
        if call.first_seen is None:
            call.first_seen = now
        elif now - call.first_seen > call.seconds:
            call.cancel()


@functools.cache
def _start_once(watch: Callable[[], None]) -> None:
    threading.Thread(target=watch, name="grammar watchdog", daemon=True).start()


def _processor_seconds(thread: int) -> float:
    if not hasattr(time, "pthread_getcpuclockid"):  # macOS lets a thread read only its own clock
        return time.process_time()
    return time.clock_gettime(time.pthread_getcpuclockid(thread))


WATCHDOG = _Watchdog()
