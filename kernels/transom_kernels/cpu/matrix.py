"""Weight matrices, packed in panels."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from transom_kernels.cpu.compiling import parallel, serial
from transom_kernels.cpu.memory import Slabs
from transom_kernels.cpu.primitives import Array, as_array, at, take_ticket, ticket_counter, widen
from transom_kernels.cpu.tape import Tape
from transom_kernels.cpu.tile import PANEL, depth_group, multiply, panel_index
from transom_kernels.geometry import ceil_div, round_up

_ROW_BLOCK = 72  # input rows that stay in the L2 cache while weights stream past them
_PREFETCH_BYTES = 2048
_ITEMS_PER_THREAD = 8


class Workspace(NamedTuple):
    """What one back end's matrices share."""

    threads: int
    slabs: Slabs
    tape: Tape


class PackedMatrix:
    def __init__(
        self, outputs: int, inputs: int, slices: Iterable[Tensor], dtype: torch.dtype, workspace: Workspace
    ) -> None:
        self.outputs, self.inputs, self.workspace = outputs, inputs, workspace
        self.depth = round_up(inputs, 2)
        self.panels = as_array(workspace.slabs.zeros((ceil_div(outputs, PANEL), self.depth * PANEL), dtype))
        self.nbytes = self.panels.nbytes
        filled = 0
        for rows in slices:
            _pack(as_array(rows.to(dtype).contiguous()), self.panels, filled)
            filled += len(rows)

    def padded(self, x: Tensor) -> Array:
        return self._with_width(x.numpy(), self.depth)

    def linear(self, x: Tensor) -> Tensor:
        out = np.empty((x.shape[0], len(self.panels) * PANEL), np.float32)
        self.workspace.tape.run(product, self.padded(x), self.panels, out, self.workspace.threads)
        return torch.from_numpy(self._with_width(out, self.outputs))

    def rows(self, ids: Tensor) -> Tensor:
        out = np.empty((ids.shape[0], self.inputs), np.float32)
        self.workspace.tape.run(_gather, self.panels, ids.numpy(), out)
        return torch.from_numpy(out)

    def _with_width(self, x: Array, width: int) -> Array:
        """Cut, or padded with zeros."""
        if x.shape[1] == width:
            return x
        resized = np.zeros((len(x), width), np.float32)
        self.workspace.tape.run(np.copyto, resized[:, : x.shape[1]], x[:, :width])
        return resized


@serial
def _pack(rows: Array, panels: Array, first: int) -> None:
    group = depth_group(panels.itemsize)
    for row in range(len(rows)):
        index, column = divmod(first + row, PANEL)
        source, panel = at(rows[row], 0), at(panels[index], 0)
        for k in range(rows.shape[1]):
            panel[panel_index(k, column, group)] = source[k]


@serial
def unpack_row(panels: Array, row: int, out: Array) -> None:
    group = depth_group(panels.itemsize)
    panel = at(panels[row // PANEL], 0)
    for k in range(len(out)):
        out[k] = widen(panel[panel_index(k, row % PANEL, group)])


@serial
def _gather(panels: Array, ids: Array, out: Array) -> None:
    for i in range(len(ids)):
        unpack_row(panels, ids[i], out[i])


@serial
def _product_worker(x: Array, panels: Array, out: Array, threads: int, counter: Array) -> None:
    rows, depth = x.shape
    stride = out.shape[1]
    share = -(-len(panels) // (threads * _ITEMS_PER_THREAD))
    shares = -(-len(panels) // share)
    start = np.zeros(1, np.int64)
    ahead = _PREFETCH_BYTES // panels.itemsize
    while True:
        block, part = divmod(take_ticket(counter), shares)
        top = block * _ROW_BLOCK
        if top >= rows:
            return
        height = min(_ROW_BLOCK, rows - top)
        for index in range(part * share, min((part + 1) * share, len(panels))):
            left, panel, result = at(x, top * depth), at(panels, index * depth * PANEL), at(out, top * stride)
            multiply(
                height, left, depth, panel, at(start, 0), len(start), depth, ahead, at(result, index * PANEL), stride
            )


@parallel
def product(x: Array, panels: Array, out: Array, threads: int) -> None:
    """`out[rows, panels * 16] = x[rows, depth] @ panels`."""
    counter = ticket_counter()
    for _ in prange(threads):
        _product_worker(x, panels, out, threads, counter)
