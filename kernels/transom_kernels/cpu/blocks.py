"""The CPU's order inside a cache block, and the kernel that writes it.

Keys are one panel whose columns are the 16 tokens. Values are a panel for every 16 features, 16 tokens deep. An
8-bit block ends with the keys' 16 scales and the values'.
"""

from typing import NamedTuple

import numpy as np
import torch

from transom_kernels.cpu import team
from transom_kernels.cpu.chip import HOST
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.copying import transposer
from transom_kernels.cpu.inputs import input_format
from transom_kernels.cpu.memory import make_resident
from transom_kernels.cpu.panels import PANEL
from transom_kernels.cpu.primitives import (
    Array,
    Pointer,
    at,
    bfloat16_bits,
    bits_of_float,
    copy,
    magnitude,
    panel_index,
    viewed,
)
from transom_kernels.cpu.rowwise import cut_rows, rms_scale
from transom_kernels.cpu.tile import MULTIPLIER, multiplier
from transom_kernels.geometry import BLOCK_TOKENS
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.reference.attention import HIGHEST_CODE

_BYTE_STRIDES = ("page", "layer_offset", "block", "head", "values_offset", "scales_offset")
_SHAPE = ("heads", "key_width", "cached_key_width", "value_width", "rotated")
# numba takes a record faster than a tuple or a dozen arguments.
_GEOMETRY = np.dtype(
    [(name, np.int64) for name in _BYTE_STRIDES + _SHAPE]
    + [
        ("page_tokens", np.int64),
        ("itemsize", np.int64),
        ("highest", np.int64),  # an 8-bit cache's highest code
        ("inputs_per_word", np.int64),  # 2 where queries and weights are rounded to bfloat16
        ("transpose", np.int64),  # a routine, in a K=V layer
        MULTIPLIER,
    ]
)
_COST_PER_ELEMENT = 4  # of a rotation and a store to a cold block, in those of a norm
_HIGHEST_INT8 = HIGHEST_CODE[torch.int8]
_QUERY_GAIN, _KEY_GAIN = np.arange(2)


class PageArrays(NamedTuple):
    """A `LayerPages`, for numba."""

    arena: Array  # bytes
    geometry: Array


class RowArrays(NamedTuple):
    """A `PagedRows`, for numba."""

    table: Array
    sequence: Array
    position: Array
    first: Array
    last: Array


def arrays_of_pages(pages: LayerPages) -> PageArrays:
    shape = pages.shape
    dtype = pages.arena.dtype
    geometry = np.zeros(1, _GEOMETRY)
    for name in _BYTE_STRIDES:
        geometry[name] = getattr(pages.strides, name) * dtype.itemsize
    for name in _SHAPE:
        geometry[name] = getattr(shape, name)
    geometry["page_tokens"] = pages.page_tokens
    geometry["itemsize"] = dtype.itemsize
    geometry["highest"] = HIGHEST_CODE.get(dtype, 0)
    geometry["inputs_per_word"] = 4 // input_format(dtype, HOST).dtype.itemsize
    geometry["transpose"] = transposer(dtype) if shape.rotated else 0
    geometry["multiplier"] = multiplier(dtype, HOST)
    return PageArrays(pages.arena.view(torch.uint8).numpy(), geometry)


def arrays_of_rows(rows: PagedRows) -> RowArrays:
    return RowArrays(*(getattr(rows, name).numpy() for name in RowArrays._fields))


@serial
def block_start(geometry: Array, table: Array, position: int, head: int) -> int:
    """Where one head's block is in the arena, given its sequence's table."""
    g = geometry[0]
    page, within = divmod(position, g.page_tokens)
    return int(table[page % len(table)] * g.page + g.layer_offset + within // BLOCK_TOKENS * g.block + head * g.head)


@serial
def _norm_and_rotate(source: Pointer, gains: Array, which: int, eps: float, rotation: Array, x: Pointer) -> None:
    width = len(rotation)
    half = len(rotation) // 2
    copy(source, x, width)
    if len(gains):
        scale = rms_scale(x, width, eps)
        gain = at(gains[which], 0)
        for i in range(width):
            x[i] = x[i] * scale * gain[i]
    cos = at(rotation, 0)
    sin = at(rotation, half)
    high = at(x, half)
    for i in range(half):
        x[i], high[i] = x[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + x[i] * sin[i]


@serial
def _encode(x: Pointer, width: int, geometry: Array, scale: Pointer) -> None:
    """Replace each float by the bits that the cache holds for it, rounding to nearest even."""
    g = geometry[0]
    bits = viewed(x, np.int32)
    if g.itemsize == 2:
        for i in range(width):
            bits[i] = bfloat16_bits(x[i])
    elif g.itemsize == 1:
        step = scale[0] = magnitude(x, width) / np.float32(g.highest)
        for i in range(width):
            level = x[i] / step
            size = bits_of_float(abs(level))
            normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (120 << 3)
            fp8 = (normal if abs(level) >= 2.0**-6 else np.int32(np.rint(abs(level) * 512))) | (level < 0) << 7
            bits[i] = np.int32(np.rint(level)) if g.highest == _HIGHEST_INT8 else fp8


@serial
def _scatter(bits: Pointer, width: int, panel: Pointer, token: int, as_values: bool, itemsize: int) -> None:
    if as_values:
        step = 2 if itemsize == 2 else 1  # bfloat16 comes in pairs of tokens
        for start in range(0, width, PANEL):
            first = start * BLOCK_TOKENS + panel_index(token, np.int64(0), itemsize)
            for i in range(min(PANEL, width - start)):
                panel[first + i * step] = bits[start + i]
    else:
        for i in range(width):
            panel[panel_index(i, token, itemsize)] = bits[i]


@serial
def _store(x: Pointer, geometry: Array, block: Pointer, token: int, as_values: bool) -> None:
    g = geometry[0]
    width = g.value_width if as_values else g.cached_key_width
    panel = at(block, g.values_offset) if as_values else block
    scales = viewed(at(block, g.scales_offset), np.float32)
    _encode(x, width, geometry, at(scales, BLOCK_TOKENS + token if as_values else token))
    if g.itemsize == 4:
        _scatter(viewed(x, np.int32), width, viewed(panel, np.int32), token, as_values, g.itemsize)
    elif g.itemsize == 2:
        _scatter(viewed(x, np.int32), width, viewed(panel, np.int16), token, as_values, g.itemsize)
    else:
        _scatter(viewed(x, np.int32), width, panel, token, as_values, g.itemsize)


@serial
def _keep_rotated(x: Pointer, geometry: Array, out: Pointer) -> None:
    pairs = geometry[0].cached_key_width // 2
    copy(x, out, pairs)
    copy(at(x, geometry[0].key_width // 2), at(out, pairs), pairs)


class _Write(NamedTuple):
    """What the items of `rotate_and_store` share."""

    qkv: Array
    gains: Array  # empty where nothing is normed
    eps: float
    norm_values: bool
    rotation: Array
    arena: Array
    geometry: Array
    starts: Array  # of each row's block; empty where the layer writes nothing
    position: Array
    q: Array


@serial
def _rotate_query(w: _Write, row: int, head: int, turned: Pointer) -> None:
    g = w.geometry[0]
    query = w.q[row, head]
    _norm_and_rotate(at(w.qkv[row], head * g.key_width), w.gains, _QUERY_GAIN, w.eps, w.rotation[row], turned)
    _keep_rotated(turned, w.geometry, at(query, 0))
    if g.rotated:
        for i in range(g.key_width):
            unrotated = i % (g.key_width // 2) >= g.rotated // 2
            query[g.rotated + i] = turned[i] * w.gains[_KEY_GAIN, i] if unrotated else 0


@serial
def _write_key_and_value(w: _Write, row: int, head: int, turned: Pointer, staged: Pointer) -> None:
    g = w.geometry[0]
    fused = w.qkv[row]
    block = at(w.arena, w.starts[row] + head * g.head)
    token = w.position[row] % BLOCK_TOKENS
    key = at(fused, (w.q.shape[1] + head) * g.key_width)
    _norm_and_rotate(key, w.gains, _KEY_GAIN, w.eps, w.rotation[row], turned)
    _keep_rotated(turned, w.geometry, staged)
    _store(staged, w.geometry, block, token, np.bool_(False))

    value = at(fused, len(fused) - (g.heads - head) * g.value_width)
    scale = rms_scale(value, g.value_width, w.eps) if w.norm_values else np.float32(1)
    for i in range(g.value_width):
        staged[i] = value[i] * scale
    _store(staged, w.geometry, block, token, np.bool_(True))


@serial
def _rotate_part(item: int, w: _Write, rows: int) -> None:
    """Some rows of one key-value head, with the query heads that read it."""
    g = w.geometry[0]
    band, head = divmod(item, g.heads)
    group = w.q.shape[1] // g.heads
    scratch = np.empty((2, max(g.key_width, g.value_width)), np.float32)
    for row in range(band * rows, min((band + 1) * rows, len(w.q))):
        for query_head in range(head * group, (head + 1) * group):
            _rotate_query(w, row, query_head, at(scratch[0], 0))
        if len(w.starts):
            _write_key_and_value(w, row, head, at(scratch[0], 0), at(scratch[1], 0))


@serial
def _clear_block(item: int, arena: Array, starts: Array, nbytes: int) -> None:
    block = at(arena, starts[item])
    for i in range(nbytes):
        block[i] = 0


@serial
def rotate_and_store(
    qkv: Array,
    gains: Array,
    eps: float,
    norm_values: bool,
    rotation: Array,
    arena: Array,
    resident: Array,
    geometry: Array,
    table: Array,
    sequence: Array,
    position: Array,
    q: Array,
) -> None:
    """With no positions, there are only queries. `resident` is the arena's `residency_flags`."""
    g = geometry[0]
    starts = np.empty(len(position), np.int64)
    fresh = np.empty(len(position), np.int64)
    fresh_count = 0
    for row in range(len(position)):
        starts[row] = block_start(geometry, table[sequence[row]], np.int64(position[row]), np.int64(0))
        if position[row] % BLOCK_TOKENS == 0:
            fresh[fresh_count] = starts[row]
            fresh_count += 1
    if fresh_count:
        make_resident(arena, resident, fresh[:fresh_count])
        # Attention multiplies whole blocks, and a zero weight would not hide a stale NaN.
        team.share(_clear_block, fresh_count, (arena, fresh, g.block))
    rows, bands = cut_rows(len(qkv), _COST_PER_ELEMENT * qkv.shape[1] // g.heads)
    write = _Write(qkv, gains, eps, norm_values, rotation, arena, geometry, starts, position, q)
    team.share(_rotate_part, bands * g.heads, (write, rows))
