"""The form in which a product takes its inputs, and the code that rounds them to it.

It depends on the matrix and the chip, and never on the number of rows: a row's result must not depend on its batch.
"""

import functools
from dataclasses import dataclass

import torch
from llvmlite import ir

from transom_kernels.cpu.chip import Chip
from transom_kernels.cpu.dots import HIGHEST_INPUT, dot_for
from transom_kernels.cpu.panels import QUAD, UNIT, Layout, holds_integers
from transom_kernels.cpu.vectors import F32, I8, I32, Code, Routine, Value, like

SCALE_OFFSET = UNIT  # in a record
_WORD = 4
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float's low bits
_ROUNDER_BITS = 0x4B400000
_LEAST_PEAK_BITS = 0x0D800000  # 2 ** -100, so that zeros have a scale with an inverse


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """What a product's rows are rounded to. Floating rows are plain arrays.

    int8 rows are held as `[depth / 32, rows]` records, since a tile takes the same 32 inputs from every row in turn.
    A record is:

        32 levels, as int8
        their scale, as float32
        with `centre`, a 32-bit word for each run: where its sums start, as `Dot` describes
        with `sums`, a float32 for each run: the sum of its levels, which the weights' offsets multiply
    """

    dtype: torch.dtype
    run: int = UNIT  # the inputs that share one of the weights' scales
    centre: int = 0  # which the sums' starts take off every weight
    starts_per_lane: int = 0
    sums: bool = False

    def start_offset(self, run: int) -> int:
        return SCALE_OFFSET + _WORD * (1 + run)

    def sum_offset(self, run: int) -> int:
        return self.start_offset(self.runs if self.centre else 0) + _WORD * run

    @property
    def runs(self) -> int:
        return UNIT // self.run

    @property
    def record_bytes(self) -> int:
        return self.sum_offset(self.runs if self.sums else 0)


def input_format(layout: Layout, chip: Chip) -> InputFormat:
    """Integer weights meet int8, and floating ones the narrowest floats that the chip multiplies fast."""
    if not holds_integers(layout):
        in_pairs = layout == torch.bfloat16 and chip.pairs_bfloat16
        return InputFormat(dtype=torch.bfloat16 if in_pairs else torch.float32)
    dot = dot_for(layout, chip)
    return InputFormat(
        dtype=torch.int8,
        run=layout.run,
        centre=dot.centre if dot.starts_per_lane else 0,
        starts_per_lane=dot.starts_per_lane,
        sums=layout.format.offsets,
    )


@functools.cache
def rounder(inputs: InputFormat, chip: Chip) -> int:
    """`(row, units, first record, bytes between records)` rounds one row of float32 to int8."""

    def emit(code: Code, row: Value, units: Value, records: Value, stride: Value) -> None:
        with code.loop(units) as unit:
            values = code.read(code.past(row, unit, _WORD * UNIT), F32, UNIT)
            _emit_record(code, inputs, values, code.past(records, unit, stride))

    return Routine(chip, "pipi", emit).address()


def _emit_record(code: Code, inputs: InputFormat, values: Value, record: Value) -> None:
    # Sizes sort as their bits do, with NaN on top. So a value that is not finite reaches the scale, and each result.
    sizes = code.each("and_", code.bitcast(values, like(values, I32)), 0x7FFFFFFF)
    peak = code.bitcast(code.named("llvm.umax.i32", I32, code.reduced("umax", sizes), I32(_LEAST_PEAK_BITS)), F32)
    scale = code.fmul(peak, F32(1 / HIGHEST_INPUT))
    inverse = code.fdiv(F32(HIGHEST_INPUT), peak)
    shifted = code.each("fadd", code.fmul(values, code.splat(inverse, UNIT)), _ROUNDER)
    levels = code.each("sub", code.bitcast(shifted, sizes.type), _ROUNDER_BITS)
    code.write(record, code.trunc(levels, like(levels, I8)))
    code.write(code.past(record, SCALE_OFFSET), scale)
    for run in range(inputs.runs):
        own = code.lanes(levels, range(run * inputs.run, (run + 1) * inputs.run))
        if inputs.centre:
            code.write(code.past(record, inputs.start_offset(run)), _starts(code, inputs, own))
        if inputs.sums:
            code.write(code.past(record, inputs.sum_offset(run)), code.sitofp(code.reduced("add", own), F32))


def _starts(code: Code, inputs: InputFormat, levels: Value) -> Value:
    """One word. Each of a lane's sums takes its share of every quad."""
    while levels.type.count > QUAD:
        half = levels.type.count // 2
        levels = code.add(code.lanes(levels, range(half)), code.lanes(levels, range(half, 2 * half)))
    while levels.type.count > inputs.starts_per_lane:
        count = levels.type.count
        levels = code.add(code.lanes(levels, range(0, count, 2)), code.lanes(levels, range(1, count, 2)))
    return code.trunc(code.each("mul", levels, -inputs.centre), like(levels, ir.IntType(32 // inputs.starts_per_lane)))
