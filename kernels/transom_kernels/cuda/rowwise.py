"""Norms, gated activations, the output's soft-cap and rounding to 8 bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom_kernels.cuda.launch import block_for, element_tiles, launch, own_elements
from transom_kernels.geometry import Activation, ceil_div

_BLOCK = 1024  # elements for one program


@triton.jit
def rms_scale(squares: tl.tensor, WIDTH: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, axis=-1, keep_dims=True) / WIDTH + eps)


@triton.jit
def capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(x / CAP)`."""
    return 2 * CAP / (1 + tl.exp(x * (-2 / CAP))) - CAP


@triton.jit
def code_scale(magnitudes: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """What takes each row's largest magnitude to the highest 8-bit code. A sum, unlike a maximum, keeps NaN."""
    scale = tl.maximum(tl.max(magnitudes, axis=-1, keep_dims=True) / (127.0 if CODE.is_int() else 448.0), 1e-30)
    return scale + tl.sum(magnitudes * 0, axis=-1, keep_dims=True)


@triton.jit
def to_code(x: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Round to the nearest 8-bit code, and ties to even, by adding a number whose last bit is worth one step."""
    if CODE.is_int():
        bias = 1.5 * 2.0**23
    else:  # the chip's own conversion would do, but the interpreter's rounds wrongly
        power_of_two = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        bias = tl.maximum(power_of_two, 2.0**-6) * (1.5 * 2.0**20)
    return x + bias - bias


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    update_gain: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at = row.to(tl.int64) * WIDTH + column
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(stream + at, mask=inside, other=0)
    gains = tl.load(gain + column, mask=column < WIDTH)
    if update is not None:
        change = tl.load(update + at, mask=inside, other=0).to(tl.float32)
        if update_gain is not None:
            update_gains = tl.load(update_gain + column, mask=column < WIDTH, other=0)
            change *= rms_scale(change * change, WIDTH, eps) * update_gains
        x = ((x + change) * scale).to(x.dtype)
        tl.store(stream + at, x, mask=inside)
    wide = x.to(tl.float32)
    tl.store(out + at, wide * rms_scale(wide * wide, WIDTH, eps) * gains, mask=inside)


def add_norm(
    stream: Tensor, update: Tensor | None, update_gain: Tensor | None, gain: Tensor, eps: float, scale: float = 1.0
) -> Tensor:
    out = torch.empty_like(stream)
    block = block_for(len(gain))
    rows = max(1, _BLOCK // block)
    launch(
        _add_norm,
        (ceil_div(len(stream), rows),),
        stream,
        update,
        update_gain,
        gain,
        float(eps),
        float(scale),
        out,
        len(stream),
        WIDTH=len(gain),
        BLOCK=block,
        ROWS=rows,
        num_warps=min(16, max(4, block // 512)),
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated(
    gates: tl.tensor,
    ups: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = own_elements(BLOCK, ROWS)
    at = row * WIDTH + column
    inside = (row < rows) & (column < WIDTH)
    if ups is None:
        gate = tl.load(gates + at + row * WIDTH, inside)
        up = tl.load(gates + at + (row + 1) * WIDTH, inside)
    else:
        gate = tl.load(gates + at, inside)
        up = tl.load(ups + at, inside)
    gate = gate.to(tl.float32)
    up = up.to(tl.float32)
    LIMIT: tl.constexpr = ACTIVATION[2]
    if LIMIT < 1e30:  # unlike a minimum, these keep NaN
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    opened = gate / (1 + tl.exp(-gate * (ACTIVATION[0] + ACTIVATION[1] * gate * gate)))
    tl.store(out + at, opened * (up + ACTIVATION[3]), mask=inside)


def gated(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    width = x.shape[1] // (2 if up is None else 1)
    out = x.new_empty(len(x), width)
    grid, tile = element_tiles(len(x), width)
    launch(_gated, grid, x, up, out, len(x), ACTIVATION=tuple(activation), **tile)
    return out


@triton.jit
def _soft_cap(x: tl.tensor, out: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    tl.store(out + at, capped(tl.load(x + at, mask=column < WIDTH).to(tl.float32), CAP), mask=column < WIDTH)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """In float32."""
    out = torch.empty_like(x, dtype=torch.float32)
    width = x.shape[1]
    launch(_soft_cap, (len(x), ceil_div(width, _BLOCK)), x, out, CAP=float(cap), WIDTH=width, BLOCK=_BLOCK)
    return out
