"""Norms and gated activations."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom_kernels.cuda.launch import launch
from transom_kernels.geometry import Activation

_GATED_BLOCK = 1024


@triton.jit
def rms_scale(squares: tl.tensor, WIDTH: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(squares, axis=-1, keep_dims=True) / WIDTH + eps)


@triton.jit
def _add_norm(
    stream: tl.tensor,
    update: tl.tensor,
    update_gain: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(stream + at, mask=inside, other=0)
    if update is not None:
        change = tl.load(update + at, mask=inside, other=0).to(tl.float32)
        if update_gain is not None:
            change *= rms_scale(change * change, WIDTH, eps) * tl.load(update_gain + column, mask=inside, other=0)
        x = (x + change).to(x.dtype)
        tl.store(stream + at, x, mask=inside)
    wide = x.to(tl.float32)
    wide *= rms_scale(wide * wide, WIDTH, eps) * tl.load(gain + column, mask=inside, other=0)
    tl.store(out + at, wide, mask=inside)


def add_norm(stream: Tensor, update: Tensor | None, update_gain: Tensor | None, gain: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(stream)
    block = triton.next_power_of_2(len(gain))
    args = (stream, update, update_gain, gain, eps, out)
    launch(_add_norm, (len(stream),), *args, WIDTH=len(gain), BLOCK=block, num_warps=8 if block > 2048 else 4)
    return out


@triton.jit
def _gated(
    x: tl.tensor, linear: tl.tensor, cubic: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    gate = tl.load(x + 2 * row * WIDTH + column, mask=inside, other=0).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + column, mask=inside, other=0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate * (linear + cubic * gate * gate)) * up, mask=inside)


def gated(x: Tensor, activation: Activation) -> Tensor:
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    launch(
        _gated, (len(x), triton.cdiv(width, _GATED_BLOCK)), x, *activation.value, out, WIDTH=width, BLOCK=_GATED_BLOCK
    )
    return out
