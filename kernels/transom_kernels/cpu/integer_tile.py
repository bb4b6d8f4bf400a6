"""The product of int8 rows and panels of integer codes.

A unit of weights is unpacked into registers once, and stays there while every row meets it. Integer sums last for one
run. The float sums wait in the L1 cache, so one loop serves any number of rows, and treats each of them alike.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from transom_kernels.cpu.chip import Chip
from transom_kernels.cpu.decoding import Strip
from transom_kernels.cpu.dots import Dot, dot_for
from transom_kernels.cpu.inputs import SCALE_OFFSET, InputFormat
from transom_kernels.cpu.panels import PANEL, QUAD, UNIT, Packing
from transom_kernels.cpu.vectors import F32, I32, I64, Code, Routine, Value, filled

MOST_ROWS = 72
MOST_PANELS = 2  # with four, a lone row reads memory at little over half the speed
_PREFETCH_BYTES = 4096
_FLOAT = 4
_ONE = I64(1)


class _Run(NamedTuple):
    """The weights of a strip that share a scale, in registers."""

    quads: list[Value]
    scales: Value
    offsets: Value | None


@functools.cache
def integer_multiplier(packing: Packing, inputs: InputFormat, chip: Chip, *, lone_row: bool = False) -> int:
    return integer_tile(packing, inputs, chip, lone_row=lone_row).address()


def integer_tile(packing: Packing, inputs: InputFormat, chip: Chip, *, lone_row: bool = False) -> Routine:
    """Up to `MOST_ROWS` rows times up to `MOST_PANELS` panels. Its arguments are as below, with strides in bytes.

    The one for a `lone_row` does the same arithmetic. With no loop over rows, it uses each quad as it is unpacked.
    """

    def emit(
        code: Code,
        records: Value,
        rows: Value,
        unit_stride: Value,  # between a row's records
        panels: Value,
        count: Value,
        panel_stride: Value,
        units: Value,
        out: Value,
        row_stride: Value,
        column_stride: Value,  # between one panel's 16 results and the next one's
    ) -> None:
        tile = _Tile(code, dot_for(packing, chip), inputs, _ONE if lone_row else rows)
        columns = code.mul(count, I64(PANEL))

        def places(sweep: Value) -> list[tuple[Value, Value]]:
            """Each strip's panel, and its column in that. A sweep that runs past the last panel repeats it."""
            last = code.sub(count, I64(1))
            starts = [code.add(sweep, I64(strip * tile.lanes)) for strip in range(tile.strips)]
            return [(code.least(code.udiv(at, I64(PANEL)), last), code.urem(at, I64(PANEL))) for at in starts]

        with code.loop(columns, tile.width) as sweep, tile.each_row() as row:
            code.write(tile.sums(sweep, row), filled(F32, tile.width, 0))

        with code.loop(units) as unit, code.loop(columns, tile.width) as sweep:
            strips = [
                Strip(
                    code=code, packing=packing, panel=code.past(panels, panel, panel_stride), unit=unit, column=column
                )
                for panel, column in places(sweep)
            ]
            tile.add_unit(strips, code.past(records, unit, unit_stride), sweep)

        with code.loop(columns, tile.width) as sweep, tile.each_row() as row:
            for strip, (panel, column) in enumerate(places(sweep)):
                results = code.past(code.past(out, row, row_stride), panel, column_stride)
                sums = code.read(tile.sums(sweep, row, strip), F32, tile.lanes)
                code.write(code.past(results, column, _FLOAT), sums)

    return Routine(chip, "piipiiipii", emit)


class _Tile:
    """Emits a tile's arithmetic. A *sweep* takes every row past as many strips as the registers hold."""

    def __init__(self, code: Code, dot: Dot, inputs: InputFormat, rows: Value) -> None:
        self.lanes = code.chip.byte_lanes
        self.strips = 2 if code.chip.has("avx512bw") or code.chip.is_arm else 1  # eight registers each, of 32 or 16
        self.width = self.lanes * self.strips
        self._code = code
        self._dot = dot
        self._inputs = inputs
        self._rows = rows
        self._sums = code.scratch(_FLOAT * MOST_ROWS * MOST_PANELS * PANEL)

    def each_row(self) -> AbstractContextManager[Value]:
        return nullcontext(I64(0)) if self._rows is _ONE else self._code.loop(self._rows)

    def sums(self, sweep: Value, row: Value, strip: int = 0) -> Value:
        """The address of a row's float sums. A sweep goes by its first column."""
        code = self._code
        start = code.past(self._sums, code.mul(sweep, self._rows), _FLOAT)
        return code.past(code.past(start, row, _FLOAT * self.width), strip, _FLOAT * self.lanes)

    def add_unit(self, strips: list[Strip], records: Value, sweep: Value) -> None:
        code = self._code
        inputs = self._inputs
        for strip in strips:
            self._prefetch(strip)
        weights = [self._unpacked(strip) for strip in strips]
        with self.each_row() as row:
            record = code.past(records, row, inputs.record_bytes)
            products = self._products(weights, record)
            scale = self._broadcast(record, SCALE_OFFSET, F32)
            for index, product in enumerate(products):
                address = self.sums(sweep, row, index)
                code.write(address, code.multiply_add(product, scale, code.read(address, F32, self.lanes)))

    def _prefetch(self, strip: Strip) -> None:
        """The strips of a panel share the work, and spread its headers evenly over its units."""
        code = self._code
        packing = strip.packing
        units = packing.format.block // UNIT
        per_unit = packing.unit_bytes + (packing.header_bytes // units if units else 0)
        per_column = -(-per_unit // PANEL)
        here = code.past(code.past(strip.panel, strip.unit, per_unit), strip.column, per_column)
        code.prefetch(code.past(here, _PREFETCH_BYTES), per_column * self.lanes)

    def _unpacked(self, strip: Strip) -> list[_Run]:
        code = self._code
        packing = strip.packing
        quads = [self._dot.operand(code, quad) for quad in strip.quads()]
        each = packing.run // QUAD
        runs = []
        for run in range(self._inputs.runs):
            scales = strip.scales(run)
            offsets = strip.offsets(run) if packing.format.offsets else None
            if self._dot.centre != packing.zero:
                offsets = code.multiply_add(scales, filled(F32, self.lanes, packing.zero - self._dot.centre), offsets)
            runs.append(_Run(quads[run * each : (run + 1) * each], scales, offsets))
        return runs

    def _products(self, weights: list[list[_Run]], record: Value) -> list[Value]:
        """For each strip, its weights times a record's levels."""
        code = self._code
        products: list[Value] = [None] * self.strips
        for run in range(self._inputs.runs):
            own = [strip[run] for strip in weights]
            for strip, sums in enumerate(self._integer_sums(own, record, run)):
                product = products[strip]
                scales = own[strip].scales
                product = code.fmul(sums, scales) if product is None else code.multiply_add(sums, scales, product)
                if self._inputs.sums:
                    levels = self._broadcast(record, self._inputs.sum_offset(run), F32)
                    product = code.multiply_add(code.fneg(own[strip].offsets), levels, product)
                products[strip] = product
        return products

    def _integer_sums(self, weights: list[_Run], record: Value, run: int) -> list[Value]:
        """For each strip, as floats."""
        code = self._code
        inputs = self._inputs
        start = self._broadcast(record, inputs.start_offset(run), I32) if inputs.centre else filled(I32, self.lanes, 0)
        sums = [start] * self.strips
        for quad in range(inputs.run // QUAD):
            levels = self._broadcast(record, run * inputs.run + quad * QUAD, I32)
            for strip, own in enumerate(weights):
                sums[strip] = self._dot.add(code, sums[strip], own.quads[quad], levels)
        return [code.floats(self._dot.total(code, own)) for own in sums]

    def _broadcast(self, record: Value, offset: int, element: Value) -> Value:
        return self._code.splat(self._code.read(self._code.past(record, offset), element), self.lanes)
