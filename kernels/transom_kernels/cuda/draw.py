"""Drawing tokens on the device, without sorting the vocabulary."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from transom_kernels.cuda.launch import launch
from transom_kernels.reference.sampling import edited
from transom_kernels.sampling import HASH_MULTIPLIERS, NOT_FINITE, Sampling

_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (tl.constexpr(multiplier) for multiplier in HASH_MULTIPLIERS)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 16)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit
def _mass_above(weights: tl.tensor, floor: tl.tensor, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    mass = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        token = start + tl.arange(0, BLOCK)
        weight = tl.load(weights + token, mask=token < VOCABULARY, other=0)
        mass += tl.where(weight > floor, weight, 0)
    return tl.sum(mass, axis=0)


@triton.jit
def _draw(
    all_weights: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    keys: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gumbel-max in its exponential form. A winner outside the nucleus rules out itself and all below it."""
    row = tl.program_id(0).to(tl.int64)
    weights = all_weights + row * VOCABULARY
    top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
    first_key, second_key = tl.load(keys + 2 * row).to(tl.uint32), tl.load(keys + 2 * row + 1).to(tl.uint32)
    floor = tl.zeros([], tl.float32)
    nucleus = top_p * _mass_above(weights, floor, VOCABULARY, BLOCK)
    winner = tl.zeros([], tl.int32)
    racing = nucleus > 0  # false for a row of NaN
    while racing:
        leads, leaders = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCABULARY, BLOCK):
            token = start + tl.arange(0, BLOCK)
            weight = tl.load(weights + token, mask=token < VOCABULARY, other=0)
            uniform = (_mix(_mix(token.to(tl.uint32) ^ first_key) + second_key).to(tl.float32) + 0.5) * 2.0**-32
            series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform / 4)))  # 1 - uniform would round
            noise = tl.where(uniform < 0.03, series, -tl.log(tl.maximum(1 - uniform, 2.0**-25)))
            pace = tl.where((weight > floor) & (weight >= min_p), weight / noise, 0)
            leaders = tl.where(pace > leads, token, leaders)
            leads = tl.maximum(pace, leads)
        winner = tl.max(tl.where(leads == tl.max(leads, axis=0), leaders, 0), axis=0)
        floor = tl.load(weights + winner)
        racing = (top_p < 1) & (floor < 1)
        if racing:
            racing = _mass_above(weights, floor, VOCABULARY, BLOCK) >= nucleus
    tl.store(out + row, winner)


def draw(logits: Tensor, sampling: Sampling) -> Tensor:
    vocabulary = logits.shape[1]
    host_top_k = np.where(sampling.top_k < vocabulary, sampling.top_k, 0)
    temperature, top_k, top_p, min_p, keys = (
        torch.from_numpy(array).to(logits.device)
        for array in (sampling.temperature, host_top_k, sampling.top_p, sampling.min_p, sampling.noise_key)
    )
    scores = edited(logits, sampling)
    peak, tokens = scores.max(dim=1)
    if sampling.temperature.any():
        weights = ((scores - peak[:, None]) / torch.where(temperature > 0, temperature, 1)[:, None]).exp_()
        if host_top_k.any():
            kth = scores.topk(int(host_top_k.max())).values.gather(1, (top_k[:, None] - 1).clamp(min=0))
            weights.masked_fill_((scores < kth) & (top_k[:, None] > 0), 0)
        drawn = torch.empty_like(tokens)
        launch(
            _draw, (len(logits),), weights, top_p, min_p, keys, drawn, VOCABULARY=vocabulary, BLOCK=4096, num_warps=8
        )
        tokens = torch.where(temperature > 0, drawn, tokens)
    return torch.where(logits.isfinite().all(dim=1) & peak.isfinite(), tokens, NOT_FINITE)
