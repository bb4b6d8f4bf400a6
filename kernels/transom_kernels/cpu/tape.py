"""Records kernel calls with their buffers. Replaying them skips the Python between kernels: a tenth of a small step."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from transom_kernels.backend import Recording, Tensors
from transom_kernels.replay import ReplayError


class Tape:
    """Runs kernels, and notes them while it records. A kernel that writes an activation must go through `run`."""

    def __init__(self) -> None:
        self._calls: list[tuple[Callable[..., object], tuple[Any, ...]]] | None = None

    def run(self, kernel: Callable[..., object], *args: Any) -> None:
        kernel(*args)
        if self._calls is not None:
            self._calls.append((_entry(kernel), args))

    def run_plain(self, function: Callable[..., Tensors], *args: Any) -> Tensors:
        """For torch code, which makes its own results."""
        calls = self._calls
        if calls is None:
            return function(*args)
        self._calls = None  # a replay runs the function whole, with any kernels that it calls
        try:
            result = function(*args)
        finally:
            self._calls = calls
        if not all(isinstance(each, Tensor) for each in (result if isinstance(result, tuple) else [result])):
            raise ReplayError("`plain` must return tensors, since a replay can renew nothing else.")
        calls.append((_refill, (result, function, args)))
        return result

    def record(self, forward: Callable[[], Tensor]) -> Recording:
        calls = self._calls = []
        try:
            result = forward()
        finally:
            self._calls = None

        def replay() -> None:
            for kernel, args in calls:
                kernel(*args)

        return Recording(result, replay)


def _entry(kernel: Any) -> Any:
    """A numba kernel that has only ever had one signature needs no dispatch on its arguments' types."""
    compiled = getattr(kernel, "overloads", {})
    return next(iter(compiled.values())).entry_point if len(compiled) == 1 else kernel


def _refill(old: Tensors, function: Callable[..., Tensors], args: tuple[Any, ...]) -> None:
    new = function(*args)
    for target, source in [(old, new)] if isinstance(old, Tensor) else zip(old, new, strict=True):
        if target is not source:
            target.copy_(source)
