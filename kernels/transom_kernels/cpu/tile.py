"""The one inner product of the CPU back end: a few rows times a panel of 16 columns, summed in registers.

A panel stores its columns side by side, `depth_group` values of each at a time: `[depth / group, 16, group]`.
Weights, cached keys and cached values are all panels. Each sum runs in depth order whatever the number of rows,
so a row's result does not depend on its batch.
"""

from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.primitives import Pointer, at

PANEL = 16
_FEATURES = llvmlite.binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
_TILE_ROWS = 8 if "+avx512f" in _FEATURES else 6  # six rows of sums fill AVX2's registers

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), PANEL), ir.VectorType(_I32, PANEL)


@serial
def depth_group(itemsize: int) -> int:
    """Narrow types come in pairs: one shift or mask widens a bfloat16, and one instruction multiplies two int16."""
    return 1 if itemsize == 4 else 2


@serial
def panel_index(depth: int, column: int, group: int) -> int:
    within = depth & (group - 1)
    return (depth - within) * PANEL + column * group + within


def _load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_I32, len(lanes))(lanes))


def _splat(builder: Any, value: Any) -> Any:
    return _shuffle(builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, _I32(0)), [0] * PANEL)


def _call(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _float_step(builder: Any, weights: Any, inputs: list[Any], sums: list[Any], stored: Any) -> None:
    if stored == types.float32:
        layers = [_load(builder, weights, _FLOATS)]
    else:
        pairs = _load(builder, weights, _WORDS)
        halves = builder.shl(pairs, _WORDS([16] * PANEL)), builder.and_(pairs, _WORDS([-(1 << 16)] * PANEL))
        layers = [builder.bitcast(half, _FLOATS) for half in halves]
    for depth, columns in enumerate(layers):
        for row, total in zip(inputs, sums, strict=True):
            x = _splat(builder, builder.load(builder.gep(row, [_I64(depth)])))
            builder.store(_call(builder, "llvm.fmuladd.v16f32", _FLOATS, [x, columns, builder.load(total)]), total)


def _integer_step(builder: Any, weights: Any, inputs: list[Any], sums: list[Any], _stored: Any) -> None:
    """int8 weights times int16 inputs, in the shape that LLVM turns into a multiply-add of pairs."""
    wide = ir.VectorType(_I32, 2 * PANEL)
    columns = builder.sext(_load(builder, weights, ir.VectorType(ir.IntType(8), 2 * PANEL)), wide)
    for row, total in zip(inputs, sums, strict=True):
        x = builder.bitcast(_splat(builder, _load(builder, row, _I32)), ir.VectorType(_I16, 2 * PANEL))
        products = builder.mul(builder.sext(x, wide), columns)
        even, odd = (_shuffle(builder, products, list(range(start, 2 * PANEL, 2))) for start in (0, 1))
        builder.store(builder.add(builder.load(total), builder.add(even, odd)), total)


def _emit_tile(builder: Any, height: int, stored: Any, args: Any) -> None:
    _rows, x, x_stride, base, starts, segments, depth, ahead, out, out_stride = args
    integer = stored == types.int8
    kind, step = (_WORDS, _integer_step) if integer else (_FLOATS, _float_step)
    group = _I64(depth_group.py_func(stored.bitwidth // 8))
    sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in range(height)]
    with cgutils.for_range(builder, segments) as segment:
        panel = builder.gep(base, [builder.load(builder.gep(starts, [segment.index]))])
        left = builder.gep(x, [builder.mul(segment.index, depth)])
        rows = [builder.gep(left, [builder.mul(x_stride, _I64(row))]) for row in range(height)]
        with cgutils.for_range_slice(builder, _I64(0), depth, group) as (k, _):
            weights = builder.gep(panel, [builder.mul(k, _I64(PANEL))])
            upcoming = builder.bitcast(builder.gep(weights, [ahead]), cgutils.voidptr_t)
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), [upcoming, _I32(0), _I32(3), _I32(1)])
            step(builder, weights, [builder.gep(row, [k]) for row in rows], sums, stored)
    for row, total in enumerate(sums):
        result = builder.sitofp(builder.load(total), _FLOATS) if integer else builder.load(total)
        target = builder.gep(out, [builder.mul(out_stride, _I64(row))])
        builder.store(result, builder.bitcast(target, _FLOATS.as_pointer()), align=4)


@intrinsic
def _tile(_typing: Any, operands: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, packed: Any) -> None:
        args = cgutils.unpack_tuple(builder, packed[0])
        for height in range(1, _TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], _I64(height))):
                _emit_tile(builder, height, operands[3].dtype, args)

    return types.void(operands), generate


@serial
def multiply(
    rows: int,
    x: Pointer,
    x_stride: int,
    base: Pointer,
    starts: Pointer,
    segments: int,
    depth: int,
    ahead: int,
    out: Pointer,
    out_stride: int,
) -> None:
    """`out[rows, 16] = x[rows, segments * depth] @ panel`.

    The panel lies in `segments` pieces, each `depth` deep, at `base + starts[i]`. Memory `ahead` elements past
    what is being read is prefetched.
    """
    done = 0
    for tiles_left in range((rows + _TILE_ROWS - 1) // _TILE_ROWS, 0, -1):
        height = (rows - done + tiles_left - 1) // tiles_left  # even heights: a thin tile waits on its own sums
        left, result = at(x, done * x_stride), at(out, done * out_stride)
        _tile((height, left, x_stride, base, starts, segments, depth, ahead, result, out_stride))
        done += height
