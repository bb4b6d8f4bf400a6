"""The product of floating rows and panels: a few rows at a time, summed in registers.

Each sum runs in depth order whatever the number of rows, so a row's result does not depend on its batch. There is
one function for each layout, called by address, so that the numba kernels around it are compiled once for all.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch

from transom_kernels.cpu.chip import HOST, Chip
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.decoding import walk_dense, walk_float8
from transom_kernels.cpu.inputs import input_format
from transom_kernels.cpu.panels import PANEL, Layout, Packing
from transom_kernels.cpu.primitives import Array, Pointer, at, call
from transom_kernels.cpu.vectors import F32, I32, I64, Code, Routine, Value, filled

ABREAST = 4
ABREAST_ROWS = 4 if HOST.has("avx512f") else 1
PREFETCH_BYTES = 8192 if HOST.has("avx512f") else 2048
ONE_PIECE = np.array([0, PREFETCH_BYTES])  # the offsets of a lone panel, or of a lone segment
MULTIPLIER = ("multiplier", np.int64, 3)  # a record's field for a `Multiplier`
_ABREAST_PREFETCH_BYTES = np.int64(PREFETCH_BYTES // ABREAST)
_ZEROS = filled(F32, PANEL, 0)


class Multiplier(NamedTuple):
    """The addresses of one layout's tiles."""

    one_panel: int
    most_rows: int  # that `one_panel` takes
    abreast: int  # for `ABREAST` panels and up to `ABREAST_ROWS` rows


class _Cell(NamedTuple):
    """One row's 16 results."""

    row: Value
    result: Value
    sums: Value  # since the last scales
    scaled: Value


def tile_rows(layout: Layout, chip: Chip) -> int:
    """As many as the registers hold sums for, beside what decoding needs."""
    if chip.has("avx512f"):
        return 16 if input_format(layout, chip).dtype == torch.bfloat16 else 8
    return 4 if isinstance(layout, Packing) or layout == torch.float8_e4m3fn else 6


@functools.cache
def multiplier(layout: Layout, chip: Chip) -> Multiplier:
    most_rows = tile_rows(layout, chip)
    return Multiplier(
        one_panel=float_tile(layout, chip, 1, most_rows).address(),
        most_rows=most_rows,
        abreast=float_tile(layout, chip, ABREAST, ABREAST_ROWS).address(),
    )


def float_tile(layout: Layout, chip: Chip, width: int, most_rows: int) -> Routine:
    """Rows times `width` panels, with code for each number of rows. `multiply` explains the arguments."""

    def emit(
        code: Code,
        rows: Value,
        x: Value,
        x_stride: Value,
        base: Value,
        offsets: Value,
        starts: Value,
        segments: Value,
        depth: Value,
        ahead: Value,
        out: Value,
        out_stride: Value,
        apart: Value,
    ) -> None:
        def cell(panel: int, row: int) -> _Cell:
            return _Cell(
                row=code.past(x, x_stride, 4 * row),
                result=code.past(code.past(out, out_stride, 4 * row), apart, 4 * panel),
                sums=code.variable(_ZEROS),
                scaled=code.variable(_ZEROS),
            )

        panels = [code.past(base, code.read(code.past(offsets, i, 8), I64)) for i in range(width)]
        for height in range(1, most_rows + 1):
            with code.if_then(code.icmp_signed("==", rows, I64(height))):
                cells = [[cell(panel, row) for row in range(height)] for panel in range(width)]
                with code.loop(segments) as segment:
                    start = code.read(code.past(starts, segment, 8), I64)
                    pieces = [code.past(panel, start) for panel in panels]
                    _emit_segment(code, layout, pieces, cells, code.mul(segment, depth), depth, ahead)
                for own in cells:
                    for each in own:
                        code.write(each.result, code.load(each.scaled if isinstance(layout, Packing) else each.sums))

    return Routine(chip, "ipipppiiipii", emit)


def _emit_segment(
    code: Code, layout: Layout, panels: list[Value], cells: list[list[_Cell]], first: Value, depth: Value, ahead: Value
) -> None:
    """Each panel meets its own list of cells, from depth `first` of their rows."""
    inputs = input_format(layout, code.chip).dtype
    in_pairs = inputs == torch.bfloat16

    def add(which: int, k: Value, weights: Value) -> None:
        for cell in cells[which]:
            address = code.past(cell.row, code.add(first, k), inputs.itemsize)
            own = code.splat(code.read(address, I32 if in_pairs else F32), PANEL)
            sums = code.load(cell.sums)
            if in_pairs:
                code.store(code.named("llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, own, weights), cell.sums)
            else:
                code.store(code.multiply_add(own, weights, sums), cell.sums)

    def scale(which: int, _start: Value, _length: Value, scales: Value) -> None:
        for cell in cells[which]:
            code.store(code.multiply_add(code.load(cell.sums), scales, code.load(cell.scaled)), cell.scaled)
            code.store(_ZEROS, cell.sums)

    if isinstance(layout, Packing):
        walk_float8(code, layout, panels, depth, ahead, add, scale)
    else:
        walk_dense(code, layout, panels, depth, ahead, add, in_pairs)


@serial
def multiply(
    functions: Array,
    x: tuple[Pointer, int, int],
    panels: tuple[Pointer, Pointer, int],
    segments: tuple[Pointer, int, int],
    out: tuple[Pointer, int, int],
) -> None:
    """Rows times panels. Strides in `x` and `out` count 4-byte words, and the rest count bytes.

    functions: a `Multiplier`.
    x: its start, rows and stride. It is in the layout's `InputFormat`.
    panels: a base, each one's offset from it, and their count. One more offset says what to prefetch after the last.
    segments: the pieces that a panel lies in, as each one's offset in it, their count, and the depth of each.
    out: its start, and the strides of a row and of a panel's 16 columns.
    """
    one_panel, most_rows, abreast = functions
    left, rows, x_stride = x
    base, offsets, count = panels
    results, out_stride, apart = out
    # A few rows wait on their own sums and on memory, which serves several streams faster than one.
    together = count - count % ABREAST if rows <= ABREAST_ROWS else 0
    for panel in range(0, together, ABREAST):
        walk = (base, at(offsets, panel), segments, _ABREAST_PREFETCH_BYTES)
        call(abreast, (rows, left, x_stride, walk, at(results, panel * apart), out_stride, apart))
    for panel in range(together, count):
        walk = (base, at(offsets, panel), segments, offsets[panel + 1] - offsets[panel])
        done = 0
        for tiles_left in range((rows + most_rows - 1) // most_rows, 0, -1):
            height = (rows - done + tiles_left - 1) // tiles_left  # even heights: a thin tile waits on its own sums
            result = at(results, panel * apart + done * out_stride)
            call(one_panel, (height, at(left, done * x_stride), x_stride, walk, result, out_stride, apart))
            done += height
