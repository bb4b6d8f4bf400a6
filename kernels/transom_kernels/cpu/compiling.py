"""The decorators that compile kernels."""

from collections.abc import Callable
from typing import Any

import numba

from transom_kernels.cpu.kernel_cache import KernelCache


def _compiler(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        kernel = numba.njit(function, nogil=True, error_model="numpy", **options)
        kernel._cache = KernelCache(function)
        return kernel

    return decorate


_REORDER = {"contract", "reassoc", "nsz"}  # not full fast-math: a NaN must reach the logits to be reported
serial = _compiler(fastmath=_REORDER)
in_order = _compiler(fastmath={"contract"})
inlined = _compiler(fastmath={"contract"}, forceinline=True)
