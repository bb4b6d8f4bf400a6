"""Writes rows of a matrix into its panels."""

import numpy as np
import torch
from torch import Tensor

from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.panels import PANEL, QUAD, UNIT, Layout, Packing
from transom_kernels.cpu.primitives import Array, as_array, at, panel_index
from transom_kernels.geometry import ceil_div
from transom_kernels.quantised import Quantised, Rows

_EVERY_BYTE = 0x01010101


def pack(rows: Rows, layout: Layout, depth: int, panels: Array, first: int) -> None:
    """Writes rows from `first` on. `panels` is bytes, and zero where nothing has been packed."""
    if isinstance(layout, Packing):
        assert isinstance(rows, Quantised)
        _pack_headers(rows, layout, depth, panels, first)
        _pack_codes(rows, layout, depth, panels, first)
    else:
        assert isinstance(rows, Tensor)
        plain = as_array(rows.to(layout).contiguous())
        _pack_dense(plain, panels.view(plain.dtype), first)


def _pack_headers(rows: Quantised, packing: Packing, depth: int, panels: Array, first: int) -> None:
    block = packing.block_depth(depth)
    blocks = ceil_div(depth, block)
    panel, column = np.divmod(first + np.arange(len(rows)), PANEL)
    for name, (offset, vectors) in packing.header.items():
        part = as_array(rows.parts[name].contiguous())
        strides = (panels.shape[1], part.itemsize, packing.panel_bytes(block), PANEL * part.itemsize)
        header = np.ndarray((len(panels), PANEL, blocks, vectors), part.dtype, panels, offset, strides)
        whole_blocks = np.pad(part, ((0, 0), (0, blocks * vectors - part.shape[1])))
        header[panel, column] = whole_blocks.reshape(len(rows), blocks, vectors)


def _pack_codes(rows: Quantised, packing: Packing, depth: int, panels: Array, first: int) -> None:
    codes = rows.codes.view(torch.uint8).numpy()
    if codes.shape[1] < depth:
        codes = np.pad(codes, ((0, 0), (0, depth - codes.shape[1])))
    codes = np.ascontiguousarray(codes)
    units = np.arange(depth // UNIT)
    starts = (units * UNIT // packing.block_depth(depth) + 1) * packing.header_bytes + units * packing.unit_bytes
    if packing.format.floating:
        _pack_floats(codes, starts, panels, first)
        return
    # Flipping a signed code's top bit adds `zero` to it. A table is given its `zero` as it is unpacked.
    flip = 0 if packing.format.levels else packing.zero * _EVERY_BYTE
    _pack_integers(codes.view(np.uint32), flip, np.array(packing.fields), starts // QUAD, panels.view(np.uint32), first)


@serial
def _pack_dense(rows: Array, panels: Array, first: int) -> None:
    for row in range(len(rows)):
        index, column = divmod(first + row, PANEL)
        source = at(rows[row], 0)
        panel = at(panels[index], 0)
        for k in range(rows.shape[1]):
            panel[panel_index(k, column, panels.itemsize)] = source[k]


@serial
def _pack_floats(codes: Array, starts: Array, panels: Array, first: int) -> None:
    for row in range(len(codes)):
        index, column = divmod(first + row, PANEL)
        for unit in range(len(starts)):
            source = at(codes[row], unit * UNIT)
            target = at(panels[index], starts[unit] + column)
            for k in range(UNIT):
                target[k * PANEL] = source[k]


@serial
def _pack_integers(quads: Array, flip: int, fields: Array, starts: Array, panels: Array, first: int) -> None:
    """Works on 32-bit words, each of which is a quad of one column."""
    for row in range(len(quads)):
        index, column = divmod(first + row, PANEL)
        for field in range(len(fields)):
            quad, low_bit, width, vector, position = fields[field]
            mask = ((1 << width) - 1) * _EVERY_BYTE
            source = at(quads[row], quad)
            target = at(panels[index], vector * PANEL + column)
            for unit in range(len(starts)):
                target[starts[unit]] |= ((source[unit * (UNIT // QUAD)] ^ flip) >> low_bit & mask) << position
