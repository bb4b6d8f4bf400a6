"""Routines that copy a panel into another form."""

import functools

import torch
from llvmlite import ir

from transom_kernels.cpu.chip import HOST, Chip
from transom_kernels.cpu.decoding import Strip, walk_dense, walk_float8
from transom_kernels.cpu.panels import PANEL, QUAD, UNIT, Layout, Packing, panel_index
from transom_kernels.cpu.vectors import F32, I64, Code, Routine, Value

_AHEAD = I64(1024)
_LAYER_BYTES = 4 * PANEL


@functools.cache
def expander(layout: Layout, chip: Chip) -> int:
    """`(panel, depth, out)` writes a panel as float32 `[depth, 16]`."""

    def emit(code: Code, panel: Value, depth: Value, out: Value) -> None:
        def put(_which: int, k: Value, layer: Value) -> None:
            code.write(code.past(out, k, _LAYER_BYTES), layer)

        def scale(_which: int, start: Value, length: Value, scales: Value) -> None:
            with code.loop(length) as k:
                address = code.past(out, code.add(start, k), _LAYER_BYTES)
                code.write(address, code.fmul(code.read(address, F32, PANEL), scales))

        if not isinstance(layout, Packing):
            walk_dense(code, layout, [panel], depth, _AHEAD, put)
        elif layout.format.floating:
            walk_float8(code, layout, [panel], depth, _AHEAD, put, scale)
        else:
            with code.loop(code.udiv(depth, I64(UNIT))) as unit, code.loop(PANEL, chip.byte_lanes) as column:
                strip = Strip(code=code, packing=layout, panel=panel, unit=unit, column=column)
                _expand_strip(strip, code.past(code.past(out, unit, UNIT * _LAYER_BYTES), column, 4))

    return Routine(chip, "pip", emit).address()


def _expand_strip(strip: Strip, out: Value) -> None:
    code = strip.code
    packing = strip.packing
    quads = strip.quads()
    for run, start in enumerate(range(0, UNIT, packing.run)):
        scales = strip.scales(run)
        offsets = strip.offsets(run) if packing.format.offsets else scales.type(None)
        for k in range(start, start + packing.run):
            stored = code.each("and_", code.each("lshr", quads[k // QUAD], 8 * (k % QUAD)), 0xFF)
            levels = code.floats(code.each("sub", stored, packing.zero))
            code.write(code.past(out, k, _LAYER_BYTES), code.fsub(code.fmul(levels, scales), offsets))


@functools.cache
def transposer(dtype: torch.dtype) -> int:
    """`(source, squares, target)` transposes each of a run of dense panels that are 16 deep."""
    size = dtype.itemsize
    area = PANEL * PANEL
    sources = {panel_index(a, b, size): panel_index(b, a, size) for a in range(PANEL) for b in range(PANEL)}

    def emit(code: Code, source: Value, squares: Value, target: Value) -> None:
        with code.loop(squares) as square:
            whole = code.read(code.past(source, square, area * size), ir.IntType(8 * size), area)
            turned = code.lanes(whole, [sources[lane] for lane in range(area)])
            code.write(code.past(target, square, area * size), turned)

    return Routine(HOST, "pip", emit).address()
