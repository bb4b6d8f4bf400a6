"""Memory straight from the system: not resident until written, and on huge pages where those are offered."""

import contextlib
import math
import mmap

import numpy as np
import torch
from torch import Tensor

from transom_kernels.cpu import team
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.primitives import Array, at, viewed
from transom_kernels.cpu.threads import fetch_add
from transom_kernels.geometry import round_up

_SLAB_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20
_OVERREAD = 2  # bytes that a tile loads past the last panel


def untouched_zeros(nbytes: int) -> Tensor:
    whole_pages = round_up(nbytes + _OVERREAD, _HUGE_PAGE)  # Linux starts such a region on a huge page's boundary
    region = mmap.mmap(-1, whole_pages, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Linux only, and optional there
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)[:nbytes]


def residency_flags(memory: Tensor) -> Array:
    """For `make_resident`: one for each huge page."""
    return np.zeros(memory.nbytes // _HUGE_PAGE + 1, np.bool_)


@serial
def make_resident(memory: Array, flags: Array, offsets: Array) -> None:
    """Fault in the huge pages at these byte offsets, with a page for each thread. It changes no byte.

    In a virtual machine a fault can take milliseconds, and threads that meet on one page would each wait it out.
    Memory is used in rising order, so threads that are left over take the pages that come next.
    """
    pages = np.empty(len(offsets) + team.size(), np.int64)
    count = 0
    for offset in offsets:
        if not flags[offset // _HUGE_PAGE]:
            flags[offset // _HUGE_PAGE] = True
            pages[count] = offset // _HUGE_PAGE
            count += 1
    while count % team.size():
        following = pages[:count].max() + 1
        if following * _HUGE_PAGE + 8 > memory.size or flags[following]:
            break
        flags[following] = True
        pages[count] = following
        count += 1
    team.share(_fault_in, count, (memory, pages))


@serial
def _fault_in(item: int, memory: Array, pages: Array) -> None:
    word = viewed(at(memory, pages[item] * _HUGE_PAGE), np.int64)
    fetch_add(word, 0, 1)  # adding 0 would be compiled to a read, which maps only the shared page of zeros
    fetch_add(word, 0, -1)


class Slabs:
    """Lays tensors end to end, so that small weights share huge pages and a step reads memory in order."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > len(self._rest):
            self._rest = untouched_zeros(max(nbytes, _SLAB_BYTES))
        taken = self._rest[:nbytes]
        self._rest = self._rest[round_up(nbytes, 64) :]
        return taken.view(dtype).view(shape)
