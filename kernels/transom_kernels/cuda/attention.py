"""Paged-window attention.

One program takes a tile of a sequence's rows and every query head of one KV head, so each K/V tile is read once.
It visits only the positions that its rows can see. Decode also splits that range across programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from transom_kernels.cuda.blocks import page_constants, token_addresses
from transom_kernels.cuda.launch import launch
from transom_kernels.paging import LayerPages, PagedRows

_MAX_SPLITS = 32
_PROGRAMS_WANTED = 512  # a few for each multiprocessor of the largest chips
_TILE_BYTES = 16 << 10  # of one K or V tile; with the queries, this fits the 99 KiB of the smallest chips


@triton.jit(do_not_specialize=["slots"])
def _attend(
    q: tl.tensor,
    layer: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    tiles: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    SOFTCAP: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    STRIDES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """With `log_totals`, tiles have one row and `out` takes `[tiles, query heads, splits, width]` partial results."""
    tile, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    query_heads, splits = tl.num_programs(1) * GROUP, tl.num_programs(2)
    start = tl.load(tiles + 2 * tile)
    lane = tl.arange(0, QUERIES)
    live = lane // GROUP < tl.load(tiles + 2 * tile + 1)
    row = tl.where(live, start + lane // GROUP, start)
    query_head = head * GROUP + lane % GROUP
    first, last = tl.load(firsts + row), tl.load(lasts + row)
    key_column, value_column = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    vector = row.to(tl.int64) * query_heads + query_head
    queries = tl.load(q + vector[:, None] * KEY_WIDTH + key_column, mask=key_column < KEY_WIDTH, other=0)

    lowest, end = tl.min(first, axis=0), tl.max(last, axis=0) + 1
    share = tl.cdiv(end - lowest, splits * KEYS) * KEYS
    low = lowest + split * share
    high = tl.minimum(low + share, end)
    own_table = table + tl.load(sequences + start) * slots
    peak = tl.full([QUERIES], -1e30, tl.float32)  # finite, so that a row with nothing visible yet stays at zero
    total = tl.zeros([QUERIES], tl.float32)
    result = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
    for offset in range(low, high, KEYS):
        position = offset + tl.arange(0, KEYS)
        written = position < high  # a recycled page may hold NaN, so loads are masked as well as scores
        keys_at, values_at = token_addresses(own_table, slots, position, written, head, STRIDES)
        keys = tl.load(layer + keys_at[:, None] + key_column, mask=written[:, None] & (key_column < KEY_WIDTH), other=0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = 2 * SOFTCAP * tl.sigmoid(scores * (2 / SOFTCAP)) - SOFTCAP
        visible = written[None, :] & (position[None, :] >= first[:, None]) & (position[None, :] <= last[:, None])
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        wanted = written[:, None] & (value_column < VALUE_WIDTH)
        values = tl.load(layer + values_at[:, None] + value_column, mask=wanted, other=0)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")
        peak, total = new_peak, total * decay + tl.sum(weights, axis=1)

    total = tl.maximum(total, 1e-30)  # a split may have had no keys
    if log_totals is not None:
        vector = (tile.to(tl.int64) * query_heads + query_head) * splits + split
        tl.store(log_totals + vector, peak + tl.log(total), mask=live)
    wanted = live[:, None] & (value_column < VALUE_WIDTH)
    tl.store(out + vector[:, None] * VALUE_WIDTH + value_column, result / total[:, None], mask=wanted)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    MAX_SPLITS: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    tile, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    split, column = tl.arange(0, MAX_SPLITS), tl.arange(0, VALUE_BLOCK)
    vector = (tile * heads + head) * splits + split
    log_total = tl.load(log_totals + vector, mask=split < splits, other=-float("inf"))
    weight = tl.exp(log_total - tl.max(log_total, axis=0))
    wanted = (split < splits)[:, None] & (column < VALUE_WIDTH)[None, :]
    partial = tl.load(partials + vector[:, None] * VALUE_WIDTH + column[None, :], mask=wanted, other=0)
    merged = tl.sum(partial * weight[:, None], axis=0) / tl.sum(weight, axis=0)
    row = tl.load(tiles + 2 * tile).to(tl.int64)
    tl.store(out + (row * heads + head) * VALUE_WIDTH + column, merged, mask=column < VALUE_WIDTH)


def attend(q: Tensor, pages: LayerPages, rows: PagedRows, scale: float, softcap: float | None) -> Tensor:
    shape, query_heads = pages.shape, q.shape[1]
    group = query_heads // shape.heads
    key_block, value_block = (triton.next_power_of_2(n) for n in (shape.stored_key_width, shape.stored_value_width))
    vector_bytes = max(key_block, value_block) * q.itemsize
    keys = min(64, max(16, _TILE_BYTES // vector_bytes))
    fewest_queries = max(16, triton.next_power_of_2(group))

    def run(tiles: Tensor, splits: int, queries: int, target: Tensor, log_totals: Tensor | None) -> None:
        launch(
            _attend,
            (len(tiles), shape.heads, splits),
            *(q, pages.arena[0, pages.offset :], rows.table, rows.table.shape[1]),
            *(rows.sequence, rows.first, rows.last, tiles, scale, target, log_totals),
            SOFTCAP=float(softcap or 0),
            GROUP=group,
            QUERIES=queries,
            KEYS=keys,
            KEY_BLOCK=key_block,
            num_warps=8 if queries * value_block > 8192 else 4,
            num_stages=2 if keys * vector_bytes <= _TILE_BYTES else 1,
            **page_constants(pages),
        )

    out = q.new_empty(len(q), query_heads * shape.value_width)
    prefill_queries = max(fewest_queries, min(64, 2 * _TILE_BYTES // vector_bytes))
    run(rows.tiles(prefill_queries // group, single=False), 1, prefill_queries, out, None)

    decodes = rows.tiles(1, single=True)
    if len(decodes):
        # Splits follow the batch and never the lengths, which the host need not know.
        splits = min(_MAX_SPLITS, triton.cdiv(_PROGRAMS_WANTED, len(decodes) * shape.heads))
        log_totals = q.new_empty(len(decodes), query_heads, splits, dtype=torch.float32)
        partials = log_totals.new_empty(*log_totals.shape, shape.value_width)
        run(decodes, splits, fewest_queries, partials, log_totals)
        launch(
            _merge_splits,
            (len(decodes), query_heads),
            *(partials, log_totals, splits, decodes, out),
            MAX_SPLITS=_MAX_SPLITS,
            VALUE_WIDTH=shape.value_width,
            VALUE_BLOCK=value_block,
        )
    return out
