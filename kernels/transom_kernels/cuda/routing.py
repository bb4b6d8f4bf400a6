"""Choosing experts, gathering each one's rows, and summing their results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom_kernels.cuda.launch import block_for, element_tiles, launch, own_elements
from transom_kernels.geometry import ceil_div

_BLOCK = 1024  # choices in a turn of a loop


@triton.jit(do_not_specialize=["rows"])
def _route(
    all_scores: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (expert < EXPERTS)
    scores = tl.load(all_scores + row * EXPERTS + expert, mask=inside, other=-float("inf")).to(tl.float32)
    scores = tl.where(scores == scores, scores, float("inf"))  # NaN must still name experts that exist
    rank = tl.full([ROWS, BLOCK], CHOICES, tl.int32)
    for choice in tl.static_range(CHOICES):
        best = tl.max(tl.where(rank == CHOICES, scores, -float("inf")), axis=1, keep_dims=True)
        winner = tl.min(tl.where((rank == CHOICES) & (scores == best), expert, BLOCK), axis=1, keep_dims=True)
        rank = tl.where(expert == winner, choice, rank)
    weights = tl.where(rank < CHOICES, tl.exp(scores - tl.max(scores, axis=1, keep_dims=True)), 0)
    weights /= tl.sum(weights, axis=1, keep_dims=True)
    if scales is not None:
        weights *= tl.load(scales + expert, mask=expert < EXPERTS)
    tl.store(chosen + row * CHOICES + rank, expert, mask=inside & (rank < CHOICES))
    tl.store(shares + row * CHOICES + rank, weights, mask=inside & (rank < CHOICES))


def route(scores: Tensor, choices: int, scales: Tensor | None) -> tuple[Tensor, ...]:
    count, experts = scores.shape
    chosen = scores.new_empty(count, choices, dtype=torch.int32)
    shares = scores.new_empty(count, choices, dtype=torch.float32)
    block = block_for(experts)
    rows = max(1, 128 // block)  # one warp, whose reductions need no barrier
    launch(
        _route,
        (ceil_div(count, rows),),
        scores,
        scales,
        chosen,
        shares,
        count,
        EXPERTS=experts,
        CHOICES=choices,
        BLOCK=block,
        ROWS=rows,
        num_warps=1,
    )
    return chosen, shares


@triton.jit(do_not_specialize=["pairs"])
def _sort_by_expert(
    chosen: tl.tensor, pairs: tl.tensor, order: tl.tensor, spans: tl.tensor, BLOCK: tl.constexpr
) -> None:
    expert = tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    earlier = tl.zeros([BLOCK], tl.int32)
    for offset in range(0, pairs, BLOCK):
        earlier += (tl.load(chosen + offset + lane, mask=offset + lane < pairs, other=expert) < expert).to(tl.int32)
    start = tl.sum(earlier, axis=0)
    end = start
    for offset in range(0, pairs, BLOCK):
        own = (tl.load(chosen + offset + lane, mask=offset + lane < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, axis=0) - 1, offset + lane, mask=own > 0)
        end += tl.sum(own, axis=0)
    tl.store(spans + 2 * expert, start)
    tl.store(spans + 2 * expert + 1, end - start)


def sort_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Indices into the flattened `chosen`, expert by expert, and `[experts, 2]` of each one's (start, count) there."""
    order = chosen.new_empty(chosen.numel())
    spans = chosen.new_empty(experts, 2)
    launch(_sort_by_expert, (experts,), chosen, len(order), order, spans, BLOCK=_BLOCK)
    return order, spans


@triton.jit(do_not_specialize=["rows"])
def _mix(
    y: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = own_elements(BLOCK, ROWS)
    inside = (row < rows) & (column < WIDTH)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for term in tl.static_range(TERMS):
        x = tl.load(y + (row * TERMS + term) * WIDTH + column, mask=inside).to(tl.float32)
        total += x if shares is None else x * tl.load(shares + row * TERMS + term, mask=row < rows)
    tl.store(out + row * WIDTH + column, total, mask=inside)


def mix(y: Tensor, shares: Tensor | None, terms: int, dtype: torch.dtype) -> Tensor:
    """Sum each run of `terms` rows, weighted if there are `shares`."""
    count = len(y) // terms
    width = y.shape[1]
    out = y.new_empty(count, width, dtype=dtype)
    grid, tile = element_tiles(count, width)
    launch(_mix, grid, y, shares, out, count, TERMS=terms, **tile)
    return out
