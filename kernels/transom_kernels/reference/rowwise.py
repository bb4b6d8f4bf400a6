"""The definitions of the operations that treat each row alone."""

import torch
from torch import Tensor

from transom_kernels.geometry import Activation


def rms_norm(x: Tensor, gain: Tensor | float, eps: float) -> Tensor:
    """In float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * gain


def norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return rms_norm(x, gain, eps).to(x.dtype)


def add_norm(
    stream: Tensor, update: Tensor, update_gain: Tensor | None, gain: Tensor, eps: float, scale: float = 1.0
) -> Tensor:
    update = update.float() if update_gain is None else rms_norm(update, update_gain, eps)
    stream.copy_((stream + update) * scale)
    return norm(stream, gain, eps)


def gated(x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
    gate, up = x.chunk(2, dim=-1) if up is None else (x, up)
    gate = gate.float().clamp(max=activation.limit)
    up = up.float().clamp(-activation.limit, activation.limit)
    opening = torch.sigmoid(activation.linear * gate + activation.cubic * gate**3)
    return (gate * opening * (up + activation.up_offset)).to(x.dtype)


def route(scores: Tensor, choices: int, scales: Tensor | None) -> tuple[Tensor, ...]:
    best, experts = scores.float().topk(choices)
    shares = best.softmax(dim=1)
    return experts.int(), shares if scales is None else shares * scales[experts]


def mix(y: Tensor, shares: Tensor) -> Tensor:
    rows, choices = shares.shape
    return (y.view(rows, choices, y.shape[1]) * shares[:, :, None]).sum(dim=1).to(y.dtype)
