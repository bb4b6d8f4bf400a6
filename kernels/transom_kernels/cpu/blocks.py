"""The CPU's order inside a cache block, and the kernel that writes it.

Keys are one panel whose columns are the 16 tokens. Values are a panel for every 16 features, 16 tokens deep. An
8-bit block ends with the keys' 16 scales and the values'.
"""

import numpy as np
import torch

from transom_kernels.cpu import team
from transom_kernels.cpu.chip import HOST
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.copying import transposer
from transom_kernels.cpu.inputs import input_format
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

# numba takes a record faster than a tuple or a dozen arguments.
_GEOMETRY = np.dtype(
    [(name, np.int64) for name in ("page", "layer_offset", "block", "head", "values_offset", "scales_offset")]  # bytes
    + [(name, np.int64) for name in ("page_tokens", "heads", "key_width", "cached_key_width", "value_width", "rotated")]
    + [(name, np.int64) for name in ("itemsize", "highest", "pairs", "transpose")]
    + [MULTIPLIER]
)
_COST_PER_ELEMENT = 2  # of a rotation and a store, in those of a norm
_HIGHEST_INT8 = HIGHEST_CODE[torch.int8]


def arrays_of_pages(pages: LayerPages) -> tuple[Array, Array]:
    shape, dtype = pages.shape, pages.arena.dtype
    strides = (elements * dtype.itemsize for elements in pages.strides[:-1])
    widths = (shape.key_width, shape.cached_key_width, shape.value_width, shape.rotated)
    coding = (dtype.itemsize, HIGHEST_CODE.get(dtype, 0), input_format(dtype, HOST).dtype == torch.bfloat16)
    functions = (shape.rotated and transposer(dtype), multiplier(dtype, HOST))
    geometry = np.array([(*strides, pages.page_tokens, shape.heads, *widths, *coding, *functions)], _GEOMETRY)
    return pages.arena.view(torch.uint8).numpy(), geometry


def arrays_of_rows(rows: PagedRows) -> tuple[Array, ...]:
    return tuple(tensor.numpy() for tensor in (rows.table, rows.sequence, rows.position, rows.first, rows.last))


@serial
def block_start(geometry: Array, table: Array, position: int, head: int) -> int:
    """Where one head's block is in the arena, given its sequence's table."""
    g = geometry[0]
    page, within = divmod(position, g.page_tokens)
    return int(table[page % len(table)] * g.page + g.layer_offset + within // BLOCK_TOKENS * g.block + head * g.head)


@serial
def _norm_and_rotate(source: Pointer, gains: Array, which: int, eps: float, rotation: Array, x: Pointer) -> None:
    width, half = len(rotation), len(rotation) // 2
    copy(source, x, width)
    if len(gains):
        scale, gain = rms_scale(x, width, eps), at(gains[which], 0)
        for i in range(width):
            x[i] = x[i] * scale * gain[i]
    cos, sin, high = at(rotation, 0), at(rotation, half), at(x, half)
    for i in range(half):
        x[i], high[i] = x[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + x[i] * sin[i]


@serial
def _encode(x: Pointer, width: int, geometry: Array, scale: Pointer) -> None:
    """Replace each float by the bits that the cache holds for it, rounding to nearest even."""
    g, bits = geometry[0], viewed(x, np.int32)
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
        for start in range(0, width, PANEL):
            first = start * BLOCK_TOKENS + panel_index(token, np.int64(0), itemsize)
            for i in range(min(PANEL, width - start)):
                panel[first + (i << (itemsize == 2))] = bits[start + i]
    else:
        for i in range(width):
            panel[panel_index(i, token, itemsize)] = bits[i]


@serial
def _store(x: Pointer, geometry: Array, block: Pointer, token: int, as_values: bool) -> None:
    g = geometry[0]
    width, panel = (g.value_width, at(block, g.values_offset)) if as_values else (g.cached_key_width, block)
    _encode(x, width, geometry, at(viewed(at(block, g.scales_offset), np.float32), as_values * BLOCK_TOKENS + token))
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


@serial
def _rotate_row(
    qkv: Array,
    gains: Array,
    eps: float,
    norm_values: bool,
    rotation: Array,
    geometry: Array,
    blocks: Pointer,
    token: int,
    q: Array,
) -> None:
    g, turned = geometry[0], np.empty((2, max(geometry[0].key_width, geometry[0].value_width)), np.float32)
    whole, kept = at(turned[0], 0), at(turned[1], 0)
    for head in range(len(q)):
        _norm_and_rotate(at(qkv, head * g.key_width), gains, np.int64(0), eps, rotation, whole)
        _keep_rotated(whole, geometry, at(q[head], 0))
        if g.rotated:
            for i in range(g.key_width):
                q[head, g.rotated + i] = whole[i] * gains[1, i] if i % (g.key_width // 2) >= g.rotated // 2 else 0
    for head in range(g.heads if len(qkv) > len(q) * g.key_width else 0):
        _norm_and_rotate(at(qkv, (len(q) + head) * g.key_width), gains, np.int64(1), eps, rotation, whole)
        _keep_rotated(whole, geometry, kept)
        value = at(qkv, len(qkv) - (g.heads - head) * g.value_width)
        scale = rms_scale(value, g.value_width, eps) if norm_values else np.float32(1)
        for i in range(g.value_width):
            whole[i] = value[i] * scale
        for which in range(2):
            _store(whole if which else kept, geometry, at(blocks, head * g.head), token, which == 1)


@serial
def _rotate_rows(
    item: int,
    rows: int,
    qkv: Array,
    gains: Array,
    eps: float,
    norm_values: bool,
    rotation: Array,
    arena: Array,
    geometry: Array,
    starts: Array,
    tokens: Array,
    q: Array,
) -> None:
    for row in range(item * rows, min((item + 1) * rows, len(qkv))):
        blocks = at(arena, starts[row])
        _rotate_row(qkv[row], gains, eps, norm_values, rotation[row], geometry, blocks, tokens[row], q[row])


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
    geometry: Array,
    table: Array,
    sequence: Array,
    position: Array,
    q: Array,
) -> None:
    """With no positions, there are only queries."""
    starts, tokens = np.empty(len(qkv), np.int64), np.empty(len(qkv), np.int64)
    fresh, fresh_count = np.empty(len(position), np.int64), 0
    for row in range(len(position)):
        starts[row] = block_start(geometry, table[sequence[row]], np.int64(position[row]), np.int64(0))
        tokens[row] = position[row] % BLOCK_TOKENS
        if tokens[row] == 0:  # attention multiplies whole blocks, and a zero weight would not hide a stale NaN
            fresh[fresh_count] = starts[row]
            fresh_count += 1
    team.share(_clear_block, fresh_count, (arena, fresh, geometry[0].block))
    rows, items = cut_rows(len(qkv), _COST_PER_ELEMENT * qkv.shape[1])
    team.share(_rotate_rows, items, (rows, qkv, gains, eps, norm_values, rotation, arena, geometry, starts, tokens, q))
