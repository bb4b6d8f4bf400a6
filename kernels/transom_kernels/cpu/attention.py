"""Paged attention, for prefill and decode alike.

Keys are taken in spans fixed by absolute position. Each span gets a softmax of its own, and spans are merged in
order. A row's result is therefore the same, bit for bit, however rows are tiled and spans are shared among threads.
"""

from typing import Any, NamedTuple

import numpy as np

from transom_kernels.cpu import team
from transom_kernels.cpu.blocks import block_start
from transom_kernels.cpu.compiling import in_order, serial
from transom_kernels.cpu.panels import PANEL
from transom_kernels.cpu.primitives import (
    Array,
    Pointer,
    at,
    call,
    exp,
    largest,
    narrowed,
    soft_cap,
    viewed,
)
from transom_kernels.cpu.tile import ONE_PIECE, multiply
from transom_kernels.geometry import BLOCK_TOKENS

TILE_QUERIES = 48  # query vectors (tokens times grouped heads) that share each block read
_SPAN = 128
_PEAK, _TOTAL = -2, -1  # a partial result is a row of weighted values that ends with these two
_UNITS_PER_THREAD = 4  # enough to keep threads level
_MOST_PARTIAL_BYTES = 8 << 20


class _Call(NamedTuple):
    """The arguments of `attend`. A *unit* of its work is one tile of rows for one key-value head."""

    q: Array
    arena: Array
    geometry: Array
    table: Array
    sequence: Array
    first: Array
    last: Array
    tiles: Array
    scale: float
    cap: float
    sinks: Array
    out: Array


@serial
def _softmax(scores: Pointer, start: int, stop: int, cap: float) -> tuple[Any, Any]:
    """Turn a span's scores into unnormalised weights, with zeros where unseen. Return their peak and total."""
    visible, count, peak, total = at(scores, start), stop - start, np.float32(0), np.float32(0)
    if count > 0:
        soft_cap(visible, count, cap)
        peak = largest(visible, count)
    for i in range(count):
        visible[i] = exp(visible[i] - peak)
        total += visible[i]
    if count < _SPAN:
        for i in range(_SPAN):
            scores[i] = scores[i] if start <= i < stop else np.float32(0)
    return peak, total


@serial
def _unscale(geometry: Array, block: Pointer, which: int, columns: Pointer, rows: int, stride: int) -> None:
    """Apply an 8-bit block's scales, the keys' or the values', to a column for each of its tokens."""
    if geometry[0].itemsize == 1:
        scales = at(viewed(at(block, geometry[0].scales_offset), np.float32), which * BLOCK_TOKENS)
        for row in range(rows):
            own = at(columns, row * stride)
            for token in range(BLOCK_TOKENS):
                own[token] *= scales[token]


@serial
def _add_value_scores(q: Array, geometry: Array, block: Pointer, out: Pointer, stride: int) -> None:
    """Where K=V, the rest of each key is its value."""
    g, one, lone = geometry[0], np.int64(1), at(ONE_PIECE, 0)
    turned, rest = np.empty(g.scales_offset - g.values_offset + 2, np.uint8), np.empty((len(q), PANEL), np.float32)
    call(g.transpose, (at(block, g.values_offset), -(-g.value_width // PANEL), at(turned, 0)))
    left, result = (at(q, g.rotated >> g.pairs), len(q), q.shape[1]), (at(rest, 0), rest.shape[1], one)
    multiply(g.multiplier, left, (at(turned, 0), lone, one), (lone, one, g.value_width), result)
    _unscale(geometry, block, one, at(rest, 0), len(q), rest.shape[1])
    for row in range(len(q)):
        for token in range(PANEL):
            out[row * stride + token] += rest[row, token]


@serial
def _unit(c: _Call, unit: int) -> tuple[slice, int]:
    """Its rows, and its head."""
    tile, head = divmod(unit, c.geometry[0].heads)
    start, count = c.tiles[tile]
    return slice(start, start + count), head


@serial
def _attend_span(c: _Call, unit: int, q: Array, span: int, partials: Array) -> None:
    """`q` is the unit's scaled queries."""
    rows, head = _unit(c, unit)
    first = c.first[rows]
    last = c.last[rows]
    table = c.table[c.sequence[rows.start]]
    geometry = c.geometry
    g = geometry[0]
    origin = span * _SPAN
    low = max(first.min(), origin) // BLOCK_TOKENS * BLOCK_TOKENS
    blocks = (min(last.max(), origin + _SPAN - 1) - low) // BLOCK_TOKENS + 1
    starts = np.empty(blocks + 1, np.int64)
    for block in range(blocks):
        starts[block] = block_start(geometry, table, low + block * BLOCK_TOKENS, head)
    starts[blocks] = starts[0] + g.values_offset

    scores = np.empty((len(q), _SPAN), np.float32)
    base, stride, columns, width = at(c.arena, 0), scores.shape[1], at(scores, low - origin), np.int64(PANEL)
    keys, whole = (base, at(starts, 0), blocks), (at(ONE_PIECE, 0), np.int64(1), g.cached_key_width)
    multiply(g.multiplier, (at(q, 0), len(q), q.shape[1]), keys, whole, (columns, stride, width))
    for block in range(blocks):
        stored, own = at(base, starts[block]), at(columns, block * BLOCK_TOKENS)
        _unscale(geometry, stored, np.int64(0), own, len(q), stride)
        if g.rotated:
            _add_value_scores(q, geometry, stored, own, stride)

    group = len(q) // len(first)
    for token in range(len(first)):
        start, stop = max(first[token] - origin, 0), min(last[token] + 1 - origin, _SPAN)
        for row in range(token * group, (token + 1) * group):
            partials[row, _PEAK], partials[row, _TOTAL] = _softmax(at(scores, row * _SPAN), start, stop, c.cap)

    for block in range(blocks):
        _unscale(geometry, at(base, starts[block]), np.int64(1), at(columns, block * BLOCK_TOKENS), len(q), stride)
    weights = narrowed(scores) if g.pairs else scores
    offsets = np.empty(-(-g.value_width // PANEL) + 1, np.int64)
    for panel in range(len(offsets)):
        offsets[panel] = g.values_offset + panel * PANEL * BLOCK_TOKENS * g.itemsize
    left = (at(weights, low - origin >> g.pairs), len(q), weights.shape[1])
    values = (base, at(offsets, 0), len(offsets) - 1)
    pieces = (at(starts, 0), blocks, np.int64(BLOCK_TOKENS))
    multiply(g.multiplier, left, values, pieces, (at(partials, 0), partials.shape[1], width))


@in_order
def _merge(merged: Array, partials: Array) -> None:
    width = merged.shape[1]
    for row in range(len(merged)):
        if partials[row, _TOTAL] == 0:
            continue
        old, new = at(merged, row * width), at(partials, row * width)
        peak = max(merged[row, _PEAK], partials[row, _PEAK])
        keep, add = exp(merged[row, _PEAK] - peak), exp(partials[row, _PEAK] - peak)
        for i in range(width):
            old[i] = old[i] * keep + new[i] * add
        merged[row, _PEAK] = peak


@serial
def _group(c: _Call) -> int:
    """How many query heads share a key-value head."""
    return int(c.q.shape[1] // c.geometry[0].heads)


@serial
def _partial_width(c: _Call) -> int:
    return int((-(-c.out.shape[2] // PANEL) + 1) * PANEL)


@serial
def _before_any_span(c: _Call, unit: int) -> Array:
    """The partial result of no keys at all: empty, or the sink alone."""
    rows, head = _unit(c, unit)
    group = _group(c)
    merged = np.zeros(((rows.stop - rows.start) * group, _partial_width(c)), np.float32)
    for query in range(len(merged)):
        if len(c.sinks):
            merged[query, _PEAK] = c.sinks[head * group + query % group]
            merged[query, _TOTAL] = 1
        else:
            merged[query, _PEAK] = -np.inf
    return merged


@serial
def _scaled_queries(c: _Call, unit: int) -> Array:
    rows, head = _unit(c, unit)
    group = _group(c)
    q = c.q[rows]
    scale = np.float32(c.scale)
    scaled = np.empty((len(q) * group, q.shape[2]), np.float32)
    for query in range(len(scaled)):
        source = at(q[query // group, head * group + query % group], 0)
        target = at(scaled[query], 0)
        for i in range(scaled.shape[1]):
            target[i] = source[i] * scale
    rounded: Array = narrowed(scaled) if c.geometry[0].pairs else scaled
    return rounded


@in_order
def _finish(c: _Call, unit: int, merged: Array) -> None:
    rows, head = _unit(c, unit)
    group = _group(c)
    out = c.out[rows]
    for query in range(len(merged)):
        source = at(merged[query], 0)
        target = at(out[query // group, head * group + query % group], 0)
        scale = np.float32(1) / merged[query, _TOTAL]
        for i in range(out.shape[2]):
            target[i] = source[i] * scale


@serial
def _spans(c: _Call, unit: int) -> tuple[int, int]:
    """The first span that a unit sees, and how many."""
    rows, _ = _unit(c, unit)
    low = c.first[rows].min() // _SPAN
    return low, c.last[rows].max() // _SPAN + 1 - low


@serial
def _attend_whole(item: int, c: _Call, first_unit: int) -> None:
    unit = first_unit + item
    q = _scaled_queries(c, unit)
    merged = _before_any_span(c, unit)
    partials = np.zeros_like(merged)
    low, count = _spans(c, unit)
    for span in range(low, low + count):
        _attend_span(c, unit, q, span, partials)
        _merge(merged, partials)
    _finish(c, unit, merged)


@serial
def _attend_one_span(item: int, c: _Call, first_unit: int, partials: Array) -> None:
    """`partials` is `[units, spans, queries, width]`, with room for the unit that has most of each."""
    own, index = divmod(item, partials.shape[1])
    unit = first_unit + own
    low, count = _spans(c, unit)
    if index < count:
        q = _scaled_queries(c, unit)
        partials[own, index, :, -PANEL:] = 0  # merged with the rest, where a stray subnormal would be slow
        _attend_span(c, unit, q, low + index, partials[own, index])


@serial
def _merge_spans(item: int, c: _Call, first_unit: int, partials: Array) -> None:
    unit = first_unit + item
    merged = _before_any_span(c, unit)
    _, count = _spans(c, unit)
    for index in range(count):
        _merge(merged, partials[item, index])
    _finish(c, unit, merged)


@serial
def _attend_split(c: _Call, units: int) -> None:
    """The first `units`, with an item for each span."""
    spans = queries = 1
    for unit in range(units):
        rows, _ = _unit(c, unit)
        spans = max(spans, _spans(c, unit)[1])
        queries = max(queries, (rows.stop - rows.start) * _group(c))
    at_once = max(1, _MOST_PARTIAL_BYTES // (4 * spans * queries * _partial_width(c)))
    for first_unit in range(0, units, at_once):
        partials = np.empty((min(at_once, units - first_unit), spans, queries, _partial_width(c)), np.float32)
        team.share(_attend_one_span, len(partials) * spans, (c, first_unit, partials))
        team.share(_merge_spans, len(partials), (c, first_unit, partials))


@serial
def attend(
    q: Array,
    arena: Array,
    geometry: Array,
    table: Array,
    sequence: Array,
    first: Array,
    last: Array,
    tiles: Array,
    scale: float,
    cap: float,
    sinks: Array,
    out: Array,
) -> None:
    c = _Call(q, arena, geometry, table, sequence, first, last, tiles, scale, cap, sinks, out)
    threads = team.size()
    units = len(tiles) * geometry[0].heads
    split = units % threads if units < _UNITS_PER_THREAD * threads else 0  # those that would leave threads idle
    team.share(_attend_whole, units - split, (c, split))
    _attend_split(c, split)
