"""Paged-window attention.

One program takes a tile of a sequence's rows and every query head of one KV head, so each K/V tile is read once.
It visits only the positions that its rows can see, or its share of them.
"""

import triton
import triton.language as tl

from transom_kernels.cuda.blocks import token_places
from transom_kernels.cuda.launch import locate
from transom_kernels.cuda.rowwise import capped

MAX_SPLIT_TILES = tl.constexpr(512)  # in one launch
MAX_PARTS = tl.constexpr(128)  # of one tile
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _share_out(
    tiles: tl.tensor, count: tl.tensor, firsts: tl.tensor, lasts: tl.tensor, programs: tl.tensor, LEAST: tl.constexpr
) -> tl.tensor:
    """Into how many parts each tile is split: by its length, so that one long context among short ones is spread."""
    tile = tl.arange(0, MAX_SPLIT_TILES)
    start = tl.load(tiles + 2 * tile, mask=tile < count, other=0)
    lengths = tl.where(tile < count, tl.maximum(tl.load(lasts + start) - tl.load(firsts + start) + 1, 1), 0)
    each = tl.maximum(tl.cdiv(tl.sum(lengths, axis=0), programs - count), LEAST)  # rounding up adds one to a tile
    return tl.minimum(tl.cdiv(lengths, each), MAX_PARTS)


@triton.jit
def _load_vectors(starts: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + column, mask=wanted[:, None] & (column < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["slots", "tile_count"], do_not_specialize_on_alignment=["sinks"])
def attend_tiles(
    q: tl.tensor,
    arena: tl.tensor,
    layer_offset: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    spans: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """With `spans`, tiles are split. Each part leaves its result in `partials`, unless it is the only one."""
    program = tl.program_id(0) // G.heads
    head = tl.program_id(0) % G.heads
    if spans is None:
        tile = tile_count - 1 - program  # the longest first
        part = 0
        parts = 1
    else:
        shares = _share_out(tiles, tile_count, firsts, lasts, tl.num_programs(0) // G.heads, 2 * KEYS)
        tile, part = locate(shares, program)
        if tile >= tile_count:
            return
        parts = tl.sum(tl.where(tl.arange(0, MAX_SPLIT_TILES) == tile, shares, 0), axis=0)
        if (part == 0) & (head == 0):
            tl.store(spans + 2 * tile, program)
            tl.store(spans + 2 * tile + 1, parts)

    start = tl.load(tiles + 2 * tile)
    lane = tl.arange(0, QUERIES)
    live = lane // GROUP < tl.load(tiles + 2 * tile + 1)
    row = tl.where(live, start + lane // GROUP, start)
    query_head = head * GROUP + lane % GROUP
    first = tl.load(firsts + row)
    last = tl.load(lasts + row)
    vector = row.to(tl.int64) * (G.heads * GROUP) + query_head
    queries = _load_vectors(q + vector * G.query_width, live, G.cached_key_width, G.key_block)
    if G.rotated:
        value_queries = _load_vectors(q + vector * G.query_width + G.rotated, live, G.value_width, G.value_block)

    lowest = tl.min(first, axis=0)
    end = tl.max(last, axis=0) + 1
    share = tl.cdiv(end - lowest, parts * KEYS) * KEYS
    low = lowest + part * share
    high = tl.minimum(low + share, end)
    own_table = table + tl.load(sequences + start) * slots
    lap = low // G.page_tokens // slots * slots  # what a tile sees wraps the ring at most once

    # Scores are in base 2. The peak starts finite, so that a row with nothing visible yet stays at zero.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    if sinks is not None:
        peak = tl.where(part == 0, tl.maximum(tl.load(sinks + query_head) * _LOG2_E, peak), peak)
        total = tl.where(part == 0, total + 1, total)
    VALUE_BLOCK: tl.constexpr = G.value_block
    result = tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
    SCALED: tl.constexpr = arena.dtype.element_ty.primitive_bitwidth == 8
    for offset in range(low, high, KEYS):
        position = offset + tl.arange(0, KEYS)
        written = position < high  # a recycled page may hold NaN, so loads are masked as well as scores
        unsigned = position.to(tl.uint32)  # which divides faster
        slot = (unsigned // G.page_tokens).to(tl.int32) - lap
        page = tl.load(own_table + tl.where(slot < slots, slot, slot - slots), mask=written, other=0)
        keys_at, values_at, key_scales_at, value_scales_at = token_places(arena + layer_offset, page, unsigned, head, G)
        keys = _load_vectors(keys_at, written, G.cached_key_width, G.key_block).to(queries.dtype)
        values = _load_vectors(values_at, written, G.value_width, G.value_block).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if SCALED:
            scores *= tl.load(key_scales_at, mask=written, other=0)[None, :]
            value_scales = tl.load(value_scales_at, mask=written, other=0)[None, :]
            if G.rotated:
                scores += tl.dot(value_queries, tl.trans(values), input_precision="ieee") * value_scales
        elif G.rotated:
            scores = tl.dot(value_queries, tl.trans(values), scores, input_precision="ieee")
        scores = capped(scores * scale, SOFTCAP) * _LOG2_E if SOFTCAP > 0 else scores * (scale * _LOG2_E)
        visible = (position[None, :] - first[:, None]).to(tl.uint32) <= (last - first).to(tl.uint32)[:, None]
        scores = tl.where(visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, axis=1)
        if SCALED:
            weights *= value_scales
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)  # a part may have had no keys
    result /= total[:, None]
    column = tl.arange(0, VALUE_BLOCK)[None, :]
    wanted = live[:, None] & (column < G.value_width)
    if parts == 1:
        tl.store(out + vector[:, None] * G.value_width + column, result, mask=wanted)
    elif spans is not None:
        place = tl.program_id(0) * QUERIES + lane
        tl.store(log_totals + place, peak + tl.log2(total), mask=live)
        tl.store(partials + place[:, None] * G.value_width + column, result, mask=wanted)


@triton.jit
def merge_parts(
    out: tl.tensor,
    tiles: tl.tensor,
    spans: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    G: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """One program for each tile, KV head and query."""
    AT_ONCE: tl.constexpr = 16
    VALUE_BLOCK: tl.constexpr = G.value_block
    tile = tl.program_id(0)
    head = tl.program_id(1)
    lane = tl.program_id(2)
    program = tl.load(spans + 2 * tile)
    parts = tl.load(spans + 2 * tile + 1)
    start = tl.load(tiles + 2 * tile)
    rows = tl.load(tiles + 2 * tile + 1)
    if (parts > 1) & (lane // GROUP < rows):
        base = (program * G.heads + head) * QUERIES + lane
        every = tl.arange(0, MAX_PARTS)
        all_totals = tl.load(log_totals + base + every * (G.heads * QUERIES), mask=every < parts, other=-float("inf"))
        peak = tl.max(all_totals, axis=0)
        column = tl.arange(0, VALUE_BLOCK)
        merged = tl.zeros([AT_ONCE, VALUE_BLOCK], tl.float32)
        for done in range(0, parts, AT_ONCE):
            part = done + tl.arange(0, AT_ONCE)
            place = base + part * (G.heads * QUERIES)
            weight = tl.exp2(tl.load(log_totals + place, mask=part < parts, other=-float("inf")) - peak)
            partial = _load_vectors(partials + place * G.value_width, part < parts, G.value_width, G.value_block)
            merged += partial * weight[:, None]
        vector = ((start + lane // GROUP).to(tl.int64) * G.heads + head) * GROUP + lane % GROUP
        result = tl.sum(merged, axis=0) / tl.sum(tl.exp2(all_totals - peak), axis=0)
        tl.store(out + vector * G.value_width + column, result, mask=column < G.value_width)
