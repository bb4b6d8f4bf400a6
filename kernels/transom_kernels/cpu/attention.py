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
# A partial result is a row of weighted values that ends with these two.
_PEAK = -2
_TOTAL = -1
_KEYS, _VALUES = np.arange(2)  # the order of an 8-bit block's scales
_UNITS_PER_THREAD = 4  # enough to keep threads level
_RUNS_PER_THREAD = 16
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
    visible = at(scores, start)
    count = stop - start
    peak = np.float32(0)
    total = np.float32(0)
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
    g = geometry[0]
    one = np.int64(1)
    turned = np.empty(g.scales_offset - g.values_offset + 2, np.uint8)  # a tile reads two bytes past its panel
    call(g.transpose, (at(block, g.values_offset), -(-g.value_width // PANEL), at(turned, 0)))
    rest = np.empty((len(q), PANEL), np.float32)
    queries = (at(q, g.rotated // g.inputs_per_word), len(q), q.shape[1])
    panel = (at(turned, 0), at(ONE_PIECE, 0), one)
    whole = (at(ONE_PIECE, 0), one, g.value_width)
    multiply(g.multiplier, queries, panel, whole, (at(rest, 0), rest.shape[1], one))
    _unscale(geometry, block, _VALUES, at(rest, 0), len(q), rest.shape[1])
    for row in range(len(q)):
        for token in range(PANEL):
            out[row * stride + token] += rest[row, token]


@serial
def _group(c: _Call) -> int:
    """How many query heads share a key-value head."""
    return int(c.q.shape[1] // c.geometry[0].heads)


@serial
def _unit(c: _Call, unit: int) -> tuple[slice, int]:
    """Its rows, and its head."""
    tile, head = divmod(unit, c.geometry[0].heads)
    start, count = c.tiles[tile]
    return slice(start, start + count), head


@serial
def _score_keys(c: _Call, q: Array, starts: Array, scores: Array, column: int) -> None:
    """Fill `scores` from `column` on. `starts` has each block's offset, and then what to prefetch after the last."""
    g = c.geometry[0]
    blocks = len(starts) - 1
    stride = scores.shape[1]
    keys = (at(c.arena, 0), at(starts, 0), blocks)
    whole = (at(ONE_PIECE, 0), np.int64(1), g.cached_key_width)
    multiply(g.multiplier, (at(q, 0), len(q), q.shape[1]), keys, whole, (at(scores, column), stride, np.int64(PANEL)))
    for block in range(blocks):
        stored = at(c.arena, starts[block])
        own = at(scores, column + block * BLOCK_TOKENS)
        _unscale(c.geometry, stored, _KEYS, own, len(q), stride)
        if g.rotated:
            _add_value_scores(q, c.geometry, stored, own, stride)


@serial
def _sum_values(c: _Call, starts: Array, weights: Array, column: int, partials: Array) -> None:
    """Each query's weighted sum of the blocks' values. Its weights begin at `column`, and may be changed."""
    g = c.geometry[0]
    blocks = len(starts) - 1
    for block in range(blocks):
        own = at(weights, column + block * BLOCK_TOKENS)
        _unscale(c.geometry, at(c.arena, starts[block]), _VALUES, own, len(weights), weights.shape[1])
    rounded = narrowed(weights) if g.inputs_per_word == 2 else weights
    offsets = np.empty(-(-g.value_width // PANEL) + 1, np.int64)
    for panel in range(len(offsets)):
        offsets[panel] = g.values_offset + panel * PANEL * BLOCK_TOKENS * g.itemsize
    left = (at(rounded, column // g.inputs_per_word), len(rounded), rounded.shape[1])
    values = (at(c.arena, 0), at(offsets, 0), len(offsets) - 1)
    pieces = (at(starts, 0), blocks, np.int64(BLOCK_TOKENS))
    multiply(g.multiplier, left, values, pieces, (at(partials, 0), partials.shape[1], np.int64(PANEL)))


@serial
def _attend_span(c: _Call, unit: int, q: Array, span: int, partials: Array) -> None:
    """One span's partial results. `q` is the unit's scaled queries."""
    rows, head = _unit(c, unit)
    first = c.first[rows]
    last = c.last[rows]
    table = c.table[c.sequence[rows.start]]
    origin = span * _SPAN
    low = max(first.min(), origin) // BLOCK_TOKENS * BLOCK_TOKENS
    blocks = (min(last.max(), origin + _SPAN - 1) - low) // BLOCK_TOKENS + 1
    starts = np.empty(blocks + 1, np.int64)
    for block in range(blocks):
        starts[block] = block_start(c.geometry, table, low + block * BLOCK_TOKENS, head)
    starts[blocks] = starts[0] + c.geometry[0].values_offset

    scores = np.empty((len(q), _SPAN), np.float32)
    _score_keys(c, q, starts, scores, low - origin)
    group = _group(c)
    for token in range(len(first)):
        start = max(first[token] - origin, 0)
        stop = min(last[token] + 1 - origin, _SPAN)
        for query in range(token * group, (token + 1) * group):
            partials[query, _PEAK], partials[query, _TOTAL] = _softmax(at(scores, query * _SPAN), start, stop, c.cap)
    _sum_values(c, starts, scores, low - origin, partials)


@in_order
def _merge(merged: Array, partials: Array) -> None:
    width = merged.shape[1]
    for row in range(len(merged)):
        if partials[row, _TOTAL] == 0:
            continue
        old = at(merged, row * width)
        new = at(partials, row * width)
        peak = max(merged[row, _PEAK], partials[row, _PEAK])
        keep = exp(merged[row, _PEAK] - peak)
        add = exp(partials[row, _PEAK] - peak)
        for i in range(width):
            old[i] = old[i] * keep + new[i] * add
        merged[row, _PEAK] = peak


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
    rounded: Array = narrowed(scaled) if c.geometry[0].inputs_per_word == 2 else scaled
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
def _attend_run(item: int, c: _Call, first_unit: int, run_length: int, partials: Array) -> None:
    """A run of one unit's spans. `partials` is `[units, spans, queries, width]`, with room for the largest unit."""
    own, run = divmod(item, -(-partials.shape[1] // run_length))
    unit = first_unit + own
    low, count = _spans(c, unit)
    q = _scaled_queries(c, unit)
    for index in range(run * run_length, min((run + 1) * run_length, count)):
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
    """The first `units`, with their spans shared out."""
    spans = queries = 1
    for unit in range(units):
        rows, _ = _unit(c, unit)
        spans = max(spans, _spans(c, unit)[1])
        queries = max(queries, (rows.stop - rows.start) * _group(c))
    at_once = max(1, _MOST_PARTIAL_BYTES // (4 * spans * queries * _partial_width(c)))
    for first_unit in range(0, units, at_once):
        partials = np.empty((min(at_once, units - first_unit), spans, queries, _partial_width(c)), np.float32)
        run_length = max(1, len(partials) * spans // (_RUNS_PER_THREAD * team.size()))
        team.share(_attend_run, len(partials) * -(-spans // run_length), (c, first_unit, run_length, partials))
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
