"""The CPU's order inside a cache block, and the kernel that writes it.

Keys are one panel whose columns are the 16 tokens. Values are a panel for every 16 features, 16 tokens deep.
"""

import numpy as np
from numba import prange

from transom_kernels.cpu.compiling import parallel, serial
from transom_kernels.cpu.primitives import Array, Pointer, at, store
from transom_kernels.cpu.rowwise import copy, rms_norm
from transom_kernels.cpu.tile import PANEL, depth_group, panel_index
from transom_kernels.geometry import BLOCK_TOKENS
from transom_kernels.paging import LayerPages, PagedRows

# numba takes a record faster than a tuple or a dozen arguments.
_GEOMETRY = np.dtype(
    [(name, np.int64) for name in ("page", "layer_offset", "block", "head", "values_offset", "page_tokens")]
    + [(name, np.int64) for name in ("heads", "key_width", "value_width")]
)


def geometry_of(pages: LayerPages) -> Array:
    shape = pages.shape
    return np.array([(*pages.strides, shape.heads, shape.key_width, shape.value_width)], _GEOMETRY)


def arrays_of(rows: PagedRows) -> tuple[Array, ...]:
    return tuple(tensor.numpy() for tensor in (rows.table, rows.sequence, rows.position, rows.first, rows.last))


@serial
def block_start(geometry: Array, table: Array, position: int, head: int) -> int:
    """The arena index of one head's block, given its sequence's table."""
    g = geometry[0]
    page, within = divmod(position, g.page_tokens)
    return int(table[page % len(table)] * g.page + g.layer_offset + within // BLOCK_TOKENS * g.block + head * g.head)


@serial
def _norm_and_rotate(x: Pointer, gains: Array, which: int, eps: float, rotation: Array) -> None:
    half = len(rotation) // 2
    if len(gains):
        rms_norm(x, at(gains[which], 0), len(rotation), eps)
    cos, sin, high = at(rotation, 0), at(rotation, half), at(x, half)
    for i in range(half):
        x[i], high[i] = x[i] * cos[i] - high[i] * sin[i], high[i] * cos[i] + x[i] * sin[i]


@serial
def _store_row(
    qkv: Array,
    gains: Array,
    eps: float,
    rotation: Array,
    arena: Array,
    geometry: Array,
    table: Array,
    position: int,
    q: Array,
) -> None:
    g = geometry[0]
    copy(at(qkv, 0), at(q, 0), q.size)
    for head in range(len(q)):
        _norm_and_rotate(at(q[head], 0), gains, np.int64(0), eps, rotation)
    group, token = depth_group(arena.itemsize), position % BLOCK_TOKENS
    key = np.empty(g.key_width, np.float32)
    for head in range(g.heads):
        copy(at(qkv, q.size + head * g.key_width), at(key, 0), g.key_width)
        _norm_and_rotate(at(key, 0), gains, np.int64(1), eps, rotation)
        value = at(qkv, q.size + g.heads * g.key_width + head * g.value_width)
        block = at(arena, block_start(geometry, table, position, head))
        for i in range(g.key_width):
            store(block, panel_index(i, token, group), key[i])
        for i in range(g.value_width):
            panel = g.values_offset + i // PANEL * PANEL * BLOCK_TOKENS
            store(block, panel + panel_index(token, i % PANEL, group), value[i])


@serial
def _clear_new_blocks(arena: Array, geometry: Array, table: Array, sequence: Array, position: Array) -> None:
    """Attention multiplies whole blocks, and a zero weight would not hide a NaN left by the page's last owner."""
    for row in range(len(position)):
        if position[row] % BLOCK_TOKENS == 0:
            block = at(arena, block_start(geometry, table[sequence[row]], np.int64(position[row]), np.int64(0)))
            for i in range(geometry[0].block):
                block[i] = 0


@parallel
def rotate_and_store(
    qkv: Array,
    gains: Array,
    eps: float,
    rotation: Array,
    arena: Array,
    geometry: Array,
    table: Array,
    sequence: Array,
    position: Array,
    q: Array,
) -> None:
    _clear_new_blocks(arena, geometry, table, sequence, position)
    if len(qkv) == 1:
        _store_row(qkv[0], gains, eps, rotation[0], arena, geometry, table[sequence[0]], np.int64(position[0]), q[0])
        return
    for row in prange(len(qkv)):
        pages = table[sequence[row]]
        _store_row(qkv[row], gains, eps, rotation[row], arena, geometry, pages, np.int64(position[row]), q[row])
