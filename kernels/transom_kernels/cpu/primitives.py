"""What the CPU kernels need beyond numba's own language. Nothing here is specific to one instruction set."""

import math
from typing import Any, TypeAlias

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

from transom_kernels.cpu import panels
from transom_kernels.cpu.compiling import in_order, inlined, serial

Array: TypeAlias = NDArray[Any]
Pointer: TypeAlias = Any  # from `at`; indexing one has no wrap-around check, so loops over it vectorise


def as_array(tensor: Tensor) -> Array:
    """A view for numba, which sees bfloat16 as its uint16 bits."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@intrinsic
def at(_typing: Any, array: Any, offset: Any) -> Any:
    """A pointer `offset` elements into a contiguous array, or past another pointer."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        base = context.make_array(array)(context, builder, args[0]).data if isinstance(array, types.Array) else args[0]
        return builder.gep(base, [args[1]])

    return types.CPointer(array.dtype)(array, types.int64), generate


@intrinsic
def viewed(_typing: Any, pointer: Any, element: Any) -> Any:
    """The same address, as a pointer to another type."""
    kind = types.CPointer(element.instance_type)
    return kind(pointer, element), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(kind)
    )


@intrinsic
def call(_typing: Any, _address: Any, arguments: Any) -> Any:
    """Call a `vectors.Routine` by its address, with a tuple of pointers and 64-bit integers. Tuples may nest."""

    def flat(builder: Any, value: Any) -> list[Any]:
        if not isinstance(value.type, ir.Aggregate):
            return [value]
        return [leaf for part in cgutils.unpack_tuple(builder, value) for leaf in flat(builder, part)]

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        values = flat(builder, args[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(types.int64, arguments), generate


@intrinsic
def _float_from_bits(_typing: Any, _bits: Any) -> Any:
    return types.float32(types.int32), lambda _context, builder, _sig, args: builder.bitcast(args[0], ir.FloatType())


@intrinsic
def bits_of_float(_typing: Any, _value: Any) -> Any:
    return types.int32(types.float32), lambda _context, builder, _sig, args: builder.bitcast(args[0], ir.IntType(32))


@intrinsic
def _larger(_typing: Any, _left: Any, _right: Any) -> Any:
    """A maximum that LLVM can vectorise. Callers find NaN by other means."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args, flags=["fast"]), *args, flags=["fast"])

    return types.float32(types.float32, types.float32), generate


panel_index = inlined(panels.panel_index)


@serial
def copy(source: Pointer, target: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@inlined
def bfloat16_bits(value: Any) -> Any:
    """Rounded to nearest even."""
    bits = bits_of_float(value)
    return np.int32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 if value == value else np.int32(0x7FC0)


@serial
def narrowed(x: Array) -> Array:
    """Rows as bfloat16, two to a word. The padding keeps them out of each other's cache sets."""
    out = np.empty((len(x), x.shape[1] // 2 + 16), np.float32)
    for row in range(len(x)):
        narrow(at(x, row * x.shape[1]), at(out, row * out.shape[1]), x.shape[1])
    return out


@serial
def narrow(source: Pointer, target: Pointer, count: int) -> None:
    halves = viewed(target, np.int16)
    for i in range(count):
        halves[i] = bfloat16_bits(source[i])


@serial
def magnitude(values: Pointer, count: int) -> Any:
    """The largest absolute value: never zero, and NaN if there is one. Such floats sort as their bits do."""
    bits = viewed(values, np.int32)
    peak = bits_of_float(np.float32(1e-30))
    for i in range(count):
        peak = max(peak, np.int32(bits[i] & 0x7FFFFFFF))
    return _float_from_bits(peak)


@serial
def largest(values: Pointer, count: int) -> Any:
    peak = values[0]
    for i in range(count):
        peak = _larger(values[i], peak)
    return peak


_EXP_RANGE = np.float32(60)  # keeps results, and their products, clear of slow subnormal numbers
_ROUNDER = np.float32(1.5 * 2**23)
_LN2_HIGH = np.float32(0.693359375)
_LN2_LOW = np.float32(math.log(2) - 0.693359375)
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


@inlined
def exp(x: Any) -> Any:
    """A float32 exponential that vectorises: 0 below -60, and flat above 60."""
    bounded = _EXP_RANGE if x > _EXP_RANGE else x
    shifted = bounded * np.float32(1 / math.log(2)) + _ROUNDER  # the low bits now hold the power of two
    power = shifted - _ROUNDER
    r = bounded - power * _LN2_HIGH - power * _LN2_LOW
    c7, c6, c5, c4, c3, c2, c1, c0 = _TAYLOR
    series = ((((((c7 * r + c6) * r + c5) * r + c4) * r + c3) * r + c2) * r + c1) * r + c0
    result = series * _float_from_bits((bits_of_float(shifted) + 127) << 23)
    return np.float32(0) if x < -_EXP_RANGE else result


@in_order
def soft_cap(values: Pointer, count: int, cap: float) -> None:
    """`cap * tanh(value / cap)` in place. A cap of 0 means none."""
    if cap:
        limit = np.float32(cap)
        slope = np.float32(2 / cap)
        for i in range(count):
            values[i] = limit - (limit + limit) / (exp(values[i] * slope) + np.float32(1))
