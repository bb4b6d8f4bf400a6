"""Runs a torch computation a little at a time, so that the engine can take steps in between."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SLICE_ROWS = 512  # a few GFLOP of a released tower's products, and still enough rows to run at full speed


class _Abandoned(BaseException):
    pass


class Pausable:
    """A computation that runs only inside `advance`.

    It has a thread only for a stack to pause on: that thread runs while the caller waits, and never beside it.
    """

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._resumed = threading.Semaphore(0)
        self._paused = threading.Semaphore(0)
        self._deadline = 0.0
        self._abandoned = False
        self._outcome: Tensor | Exception | None = None
        self._thread = threading.Thread(target=self._run, args=[compute], name="vision tower", daemon=True)
        self._thread.start()

    def advance(self, seconds: float) -> Tensor | None:
        """The result, or None if it is not ready. Each call makes progress, however small `seconds` is."""
        self._deadline = time.monotonic() + seconds
        self._resumed.release()
        self._paused.acquire()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def close(self) -> None:
        self._abandoned = True
        self._resumed.release()
        self._thread.join()

    def _run(self, compute: Callable[[], Tensor]) -> None:
        try:
            self._resumed.acquire()
            with torch.inference_mode(), _InSlices(self._pause_if_due):
                self._outcome = compute()
        except _Abandoned:
            pass
        except Exception as error:
            self._outcome = error
        finally:
            self._paused.release()

    def _pause_if_due(self) -> None:
        if not self._abandoned and time.monotonic() >= self._deadline:
            self._paused.release()
            self._resumed.acquire()
        if self._abandoned:
            raise _Abandoned


class _InSlices(TorchFunctionMode):
    """Offers a pause before each product and attention. On a CPU one can take a second, so there it cuts them by rows.

    It also widens a weight that is kept narrower than the activations.
    """

    def __init__(self, pause: Callable[[], None]) -> None:
        super().__init__()
        self._pause = pause

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear:
            args = (args[0], args[1].to(args[0].dtype), *args[2:])
        elif func is not functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        rows, *others = args
        masked = kwargs.get("attn_mask") is not None or kwargs.get("is_causal")
        pieces = []
        slices = rows.split(_SLICE_ROWS, dim=-2) if rows.is_cpu and not masked else [rows]
        for piece in slices:
            self._pause()
            pieces.append(func(piece, *others, **kwargs))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=-2)
