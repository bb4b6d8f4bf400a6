"""Emits the code that reads panels and unpacks them in registers."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from llvmlite import ir

from transom_kernels.cpu.panels import PANEL, QUAD, QUAD_BYTES, UNIT, Field, Packing
from transom_kernels.cpu.vectors import F32, I8, I16, I32, I64, Code, Value, like

_HALF_BIAS = 2.0**8  # a code's exponent bias is 7, and it is read as a float16, whose bias is 15
_BYTE_SHUFFLES = {64: "llvm.x86.avx512.pshuf.b.512", 32: "llvm.x86.avx2.pshuf.b"}  # by the bytes of a register

OnLayer = Callable[[int, Value, Value], None]  # which panel, the depth, and what lies there
OnBlock = Callable[[int, Value, Value, Value], None]  # which panel, and a block's first depth, length and scales


def walk_dense(
    code: Code, dtype: torch.dtype, panels: list[Value], depth: Value, ahead: Value, on: OnLayer, pairs: bool = False
) -> None:
    """Panels are walked abreast. `on` gets 16 floats, or with `pairs`, 16 pairs of bfloat16 as they lie."""
    size = PANEL * dtype.itemsize
    with code.loop(depth, 2) as k:
        for which, panel in enumerate(panels):
            address = code.past(panel, k, size)
            code.prefetch(code.past(address, ahead), 2 * size)
            if pairs:
                on(which, k, code.read(address, I32, PANEL))
                continue
            for i in range(2):
                if dtype == torch.bfloat16:
                    # Two loads and no mask leave the registers to the sums. The last reads two bytes past the panel.
                    layer = _from_bfloat16(code, code.read(code.past(address, 2 * i), I32, PANEL))
                else:
                    layer = _widened(code, dtype, code.past(address, i * size), PANEL)
                on(which, code.add(k, I64(i)), layer)


def walk_float8(
    code: Code, packing: Packing, panels: list[Value], depth: Value, ahead: Value, on: OnLayer, on_block: OnBlock
) -> None:
    """Panels of floating codes, abreast. `on` gets 16 levels, and `on_block` follows each block."""
    block = I64(packing.format.block) if packing.format.block else depth
    with code.loop(depth, block) as start:
        skipped = code.add(code.mul(code.udiv(start, block), I64(packing.header_bytes)), code.mul(start, I64(PANEL)))
        headers = [code.past(panel, skipped) for panel in panels]
        for header in headers:
            code.prefetch(code.past(header, ahead), packing.header_bytes)
        length = code.least(block, code.sub(depth, start))
        codes = [code.past(header, packing.header_bytes) for header in headers]
        walk_dense(code, torch.float8_e4m3fn, codes, length, ahead, lambda i, k, row: on(i, code.add(start, k), row))
        for which, header in enumerate(headers):
            on_block(which, start, length, _widened(code, packing.format.scale_dtype, header, PANEL))


@dataclass(frozen=True, kw_only=True)
class Strip:
    """One unit of a panel of integer codes, for as many columns as a register has lanes."""

    code: Code
    packing: Packing
    panel: Value
    unit: Value
    column: Value  # its first, in the panel

    def quads(self) -> list[Value]:
        """Eight vectors of unsigned bytes, four to a lane."""
        code = self.code
        packing = self.packing
        headers = code.past(self.panel, code.add(self._block(), I64(1)), packing.header_bytes)
        start = code.past(code.past(headers, self.unit, packing.unit_bytes), self.column, QUAD)
        lanes = code.chip.byte_lanes
        stored = [code.read(code.past(start, i, QUAD_BYTES), I32, lanes) for i in range(packing.format.bits)]
        quads = []
        for quad in range(UNIT // QUAD):
            pieces = [_piece(code, stored[field.vector], field) for field in packing.fields if field.quad == quad]
            quads.append(functools.reduce(code.or_, pieces))
        if not packing.format.levels:
            return quads
        table = [level + packing.zero for level in packing.format.levels]
        return [_looked_up(code, table, quad) for quad in quads]

    def scales(self, run: int) -> Value:
        return self._scaling("scales", "steps", run)

    def offsets(self, run: int) -> Value:
        return self._scaling("offsets", "offset_steps", run)

    def _block(self) -> Value:
        units = self.packing.format.block // UNIT
        return self.code.udiv(self.unit, I64(units)) if units else I64(0)

    def _scaling(self, per_block: str, per_group: str, run: int) -> Value:
        code = self.code
        packing = self.packing
        form = packing.format
        units = form.block // UNIT
        header = code.past(self.panel, self._block(), packing.header_bytes + units * packing.unit_bytes)

        def read(name: str, dtype: torch.dtype, vector: Value) -> Value:
            index = code.add(code.mul(vector, I64(PANEL)), self.column)
            address = code.past(code.past(header, packing.header[name].offset), index, dtype.itemsize)
            return _widened(code, dtype, address, code.chip.byte_lanes)

        values = read(per_block, form.scale_dtype, I64(0))
        if not form.group:
            return values
        first_group = code.mul(code.urem(self.unit, I64(units)), I64(UNIT // form.group))
        return code.fmul(values, read(per_group, torch.int8, code.add(first_group, I64(run))))


def _piece(code: Code, stored: Value, field: Field) -> Value:
    """A field's bits, moved to their place in the code. The mask drops what the shift brings from other bytes."""
    shift = field.position - field.low_bit
    moved = code.each("lshr" if shift > 0 else "shl", stored, abs(shift))
    mask = (1 << field.width) - 1 << field.low_bit
    return code.each("and_", moved, mask * 0x01010101)


def _looked_up(code: Code, table: list[int], quad: Value) -> Value:
    """Each byte's entry in a table of sixteen, by a byte shuffle where there is one."""
    indices = code.viewed(quad, I8)
    count = indices.type.count
    entries = indices.type(table * (count // len(table)))
    if code.chip.is_arm:
        found = code.named("llvm.aarch64.neon.tbl1.v16i8", indices.type, entries, indices)
    elif count in _BYTE_SHUFFLES:
        found = code.named(_BYTE_SHUFFLES[count], indices.type, entries, indices)
    else:
        found = indices
        for index, entry in enumerate(table):
            matches = code.icmp_unsigned("==", indices, indices.type([index] * count))
            found = code.select(matches, indices.type([entry] * count), found)
    return code.viewed(found, I32)


def _widened(code: Code, dtype: torch.dtype, address: Value, lanes: int) -> Value:
    """Plain values, as float32."""
    if dtype == torch.float32:
        return code.read(address, F32, lanes)
    stored = code.read(address, ir.IntType(8 * dtype.itemsize), lanes)
    if dtype == torch.bfloat16:
        return _from_bfloat16(code, code.zext(stored, like(stored, I32)))
    if dtype == torch.float8_e4m3fn:
        moved = code.each("shl", code.sext(stored, like(stored, I16)), 7)
        return code.each("fmul", code.from_halves(code.each("and_", moved, ~0x4000)), _HALF_BIAS)
    return code.from_halves(stored) if dtype == torch.float16 else code.floats(stored)


def _from_bfloat16(code: Code, words: Value) -> Value:
    """The low half of each word."""
    return code.bitcast(code.each("shl", words, 16), like(words, F32))
