"""The decorators that compile kernels, and where the results are kept."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import event


def _cache_folder() -> str:
    """Named after all the sources: numba watches only a kernel's own file, and would keep stale code from others."""
    here = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in sorted([*here.glob("*.py"), *here.parent.glob("*.py")]))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(
        numba.config.CACHE_DIR or os.path.join(home, "transom"), hashlib.sha256(sources).hexdigest()[:16]
    )


_CACHE_FOLDER = _cache_folder()


class _OneCompilerAtATime(event.Listener):  # type: ignore[misc]
    """Replicas may share the folder, and numba's index of it is not safe for two writers."""

    _lock = FileLock(os.path.join(_CACHE_FOLDER, "lock"))

    def on_start(self, _event: Any) -> None:
        with contextlib.suppress(OSError):
            self._lock.acquire()

    def on_end(self, _event: Any) -> None:
        self._lock.release()


event.register("numba:compiler_lock", _OneCompilerAtATime())


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(function, nogil=True, error_model="numpy", **options)
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
        with contextlib.suppress(RuntimeError):  # with nowhere to write, it compiles at each start
            kernel.enable_caching()
        numba.config.CACHE_DIR = usual
        return kernel

    return decorate


_REORDER = {"contract", "reassoc", "nsz"}  # not full fast-math: a NaN must reach the logits to be reported
serial = _compiler(fastmath=_REORDER)
parallel = _compiler(fastmath=_REORDER, parallel=True)
in_order = _compiler(fastmath={"contract"})
inlined = _compiler(fastmath={"contract"}, forceinline=True)
