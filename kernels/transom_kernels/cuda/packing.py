"""How quantised weights lie in memory, and how a kernel widens them.

A *strip* is 32 columns. The codes at one place of successive strips form a stream of bits, so a tile of bytes unpacks
into whole strips with shifts alone, at any bit width. Codes are `[bytes of a stream, rows, 32]`, and scales and steps
are `[blocks or groups, rows]`: a tile of rows is always one run of memory.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from transom_kernels.geometry import ceil_div, round_up
from transom_kernels.quantised import Quantised
from transom_kernels.weights import peek

STRIP = tl.constexpr(32)


class MatrixConstants(NamedTuple):
    """A matrix, as constants of a kernel. A dense one has 0 bits."""

    rows: int
    inputs: int
    bits: int = 0
    depth: int = 0  # bytes in a stream
    block: int = 0
    group: int = 0
    floating: bool = False
    zero: int = 0  # stored codes and levels are unsigned, and this one stands for 0
    low_levels: int = 0  # eight levels, a byte each
    high_levels: int = 0


class Parts(NamedTuple):
    """A matrix's tensors. A dense one has only `codes`, which are its weights."""

    codes: Tensor
    scales: Tensor | None = None
    offsets: Tensor | None = None
    steps: Tensor | None = None
    offset_steps: Tensor | None = None


def pack(outputs: int, inputs: int, slices: Iterable[Quantised], device: torch.device) -> tuple[MatrixConstants, Parts]:
    first, slices = peek(slices)
    form = first.format
    depth = ceil_div(ceil_div(inputs, STRIP.value) * form.bits, 8)
    zero = 2 ** (form.bits - 1) if first.codes.dtype == torch.int8 else 0
    wholes = {
        name: torch.empty(part.shape[1], round_up(outputs, 4), dtype=part.dtype, device=device)
        for name, part in first.parts.items()
        if name != "codes"
    }
    codes = torch.empty(depth, outputs, STRIP.value, dtype=torch.uint8, device=device)
    filled = 0
    for rows in slices:
        unsigned = rows.codes.to(device).view(torch.uint8)
        unsigned = unsigned >> (8 - form.bits) if form.floating else unsigned + zero
        codes[:, filled : filled + len(rows)] = _streams(unsigned, form.bits)[:depth]
        for name, whole in wholes.items():
            whole[:, filled : filled + len(rows)] = rows.parts[name].to(device).T
        filled += len(rows)
    constants = MatrixConstants(
        rows=outputs,
        inputs=inputs,
        bits=form.bits,
        depth=depth,
        block=form.block,
        group=form.group,
        floating=form.floating,
        zero=zero,
    )
    if form.levels:
        table = bytes(level + 128 for level in form.levels)
        low, high = (int.from_bytes(half, "little", signed=True) for half in (table[:8], table[8:]))
        constants = constants._replace(zero=128, low_levels=low, high_levels=high)
    return constants, Parts(codes, **wholes)


def _streams(codes: Tensor, bits: int) -> Tensor:
    """Eight strips fill `bits` bytes."""
    strips = functional.pad(codes, (0, -codes.shape[1] % (8 * STRIP.value))).unflatten(1, (-1, 8, STRIP.value))
    packed = torch.zeros_like(strips[:, :, :bits])
    for index, strip in enumerate(strips.unbind(2)):
        byte, shift = divmod(index * bits, 8)
        packed.select(2, byte).bitwise_or_(strip << shift)
        if shift + bits > 8:
            packed.select(2, byte + 1).bitwise_or_(strip >> (8 - shift))
    return packed.flatten(1, 2).transpose(0, 1)


@triton.jit
def _load_bytes(codes: tl.tensor, byte: tl.tensor, row: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Strips that share a byte repeat this load, and the compiler keeps one."""
    first_row = codes + tl.minimum(byte, P.depth - 1).to(tl.int64) * (P.rows * STRIP)
    return tl.load(first_row + (row[:, None] * STRIP + tl.arange(0, STRIP)[None, :])).to(tl.int32)


@triton.jit
def _load_per_row(table: tl.tensor, index: tl.tensor, row: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Reads whole words, since Triton does not load anything narrower ahead of its use."""
    TYPE: tl.constexpr = table.dtype.element_ty
    IN_WORD: tl.constexpr = 32 // TYPE.primitive_bitwidth
    words = table.to(tl.pointer_type(tl.int32), bitcast=True) + index * ((P.rows + 3) // 4 * 4 // IN_WORD)
    word = tl.load(words + row // IN_WORD) >> (row % IN_WORD * TYPE.primitive_bitwidth)
    bits = word.to(tl.int8 if IN_WORD == 4 else tl.int16 if IN_WORD == 2 else tl.int32)
    return bits.to(TYPE, bitcast=True).to(tl.float32)[:, None]


@triton.jit
def _load_factors(
    per_block: tl.tensor, per_group: tl.tensor, strip: tl.tensor, row: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """Scales times steps, or offsets times theirs."""
    strip = tl.minimum(strip, (P.inputs - 1) // STRIP)
    factors = _load_per_row(per_block, strip // (P.block // STRIP) if P.block else 0, row, P)
    if P.group == STRIP:
        factors *= _load_per_row(per_group, strip, row, P)
    elif P.group:
        early = factors * _load_per_row(per_group, 2 * strip, row, P)
        late = factors * _load_per_row(per_group, tl.minimum(2 * strip + 1, (P.inputs - 1) // P.group), row, P)
        factors = tl.where(tl.arange(0, STRIP)[None, :] < P.group, early, late)
    return factors


@triton.jit
def load_strip(
    parts: tl.tensor, byte: tl.tensor, strip: tl.tensor, INDEX: tl.constexpr, row: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """The strip `INDEX` after one that begins at `byte`, in float32. What lies past the last column is finite junk."""
    SHIFT: tl.constexpr = INDEX * P.bits % 8
    code = _load_bytes(parts.codes, byte + INDEX * P.bits // 8, row, P) >> SHIFT
    if SHIFT + P.bits > 8:
        code |= _load_bytes(parts.codes, byte + (INDEX * P.bits // 8 + 1), row, P) << (8 - SHIFT)
    code &= 2**P.bits - 1
    scales = _load_factors(parts.scales, parts.steps, strip + INDEX, row, P)
    shifts = tl.zeros_like(scales)
    if parts.offsets is not None:
        shifts = -_load_factors(parts.offsets, parts.offset_steps, strip + INDEX, row, P)
    if P.floating:  # move the sign and the rest to a float32's places, then mend the exponent's bias
        levels = ((code << (32 - P.bits) >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    else:
        if P.low_levels != 0 or P.high_levels != 0:
            table = tl.where(code < 8, tl.full([], P.low_levels, tl.int64), tl.full([], P.high_levels, tl.int64))
            code = (table >> ((code & 7) * 8)).to(tl.int32) & 255
        levels = (code << 15 | 0x43800000).to(tl.float32, bitcast=True)  # 256 + code, faster than by a conversion
        shifts -= (256.0 + P.zero) * scales
    return levels * scales + shifts


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["ids"])
def unpack_rows(
    parts: tl.tensor, ids: tl.tensor, count: tl.tensor, out: tl.tensor, P: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Each program widens eight strips of its rows."""
    place = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * 8
    row = tl.load(ids + place, mask=place < count, other=0).to(tl.int32)
    for index in tl.static_range(8):
        column = (start + index) * STRIP + tl.arange(0, STRIP)[None, :]
        at = out + place[:, None].to(tl.int64) * P.inputs + column
        wanted = (place[:, None] < count) & (column < P.inputs)
        tl.store(at, load_strip(parts, tl.program_id(1) * P.bits, start, index, row, P), mask=wanted)
