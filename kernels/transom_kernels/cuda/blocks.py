"""Addressing cache blocks, and the fused norm, rotation and cache write. Blocks are token-major."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from transom_kernels.cuda.launch import block_for, launch
from transom_kernels.cuda.rowwise import code_scale, rms_scale, to_code
from transom_kernels.geometry import BLOCK_TOKENS, HeadNorms, KVShape, ceil_div
from transom_kernels.paging import LayerPages, PagedRows, PageStrides

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)
_PROGRAM_ELEMENTS = 2048


class Geometry(NamedTuple):
    """A layer's pages, as constants of a kernel. Its offset is left out, so that layers share compiled kernels."""

    page: int
    page_tokens: int
    block: int
    head: int
    values_offset: int
    scales_offset: int
    heads: int
    rotated: int
    key_width: int
    query_width: int
    cached_key_width: int
    stored_key_width: int
    key_block: int
    value_width: int
    stored_value_width: int
    value_block: int


@functools.cache
def geometry(strides: PageStrides, shape: KVShape) -> Geometry:
    blocks = {"key_block": block_for(shape.stored_key_width), "value_block": block_for(shape.stored_value_width)}
    known = strides._asdict() | blocks
    return Geometry(*(known[name] if name in known else getattr(shape, name) for name in Geometry._fields))


@triton.jit
def token_places(
    layer: tl.tensor, page: tl.tensor, position: tl.tensor, head: tl.tensor, G: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to one head's keys, its values and their two scales. Arenas pass 2**31 elements."""
    inside = position % G.page_tokens // _BLOCK_TOKENS * G.block + head * G.head
    block = layer + page.to(tl.int64) * G.page + inside
    token = position % _BLOCK_TOKENS
    scales = (block + G.scales_offset).to(tl.pointer_type(tl.float32), bitcast=True) + token
    keys = block + token * G.stored_key_width
    values = block + (G.values_offset + token * G.stored_value_width)
    return keys, values, scales, scales + _BLOCK_TOKENS


@triton.jit
def _turned(
    source: tl.tensor, gain: tl.tensor, eps: tl.tensor, rotation: tl.tensor, live: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two halves of each vector, normed and rotated. Pointers are to the first half's elements."""
    low = tl.load(source, live, other=0).to(tl.float32)
    high = tl.load(source + HALF, live, other=0).to(tl.float32)
    cos = tl.load(rotation, live, other=0)
    sin = tl.load(rotation + HALF, live, other=0)
    if gain is not None:
        scale = rms_scale(low * low + high * high, 2 * HALF, eps)
        low *= scale * tl.load(gain, live, other=0)
        high *= scale * tl.load(gain + HALF, live, other=0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit(do_not_specialize=["rows", "slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    gains: tl.tensor,
    eps: tl.tensor,
    rotation: tl.tensor,
    q: tl.tensor,
    rows: tl.tensor,
    arena: tl.tensor,
    layer_offset: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    G: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    VECTORS: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """A vector is one head of one row. The first programs take queries, and the rest take keys and values."""
    HALF: tl.constexpr = G.key_width // 2
    CACHED_HALF: tl.constexpr = G.cached_key_width // 2
    lane = tl.arange(0, VECTORS)[:, None]
    column = tl.arange(0, HALF_BLOCK)[None, :]
    query_gain = None
    key_gain = None
    if gains is not None:
        query_gain = tl.broadcast_to(gains + column, VECTORS, HALF_BLOCK)
        key_gain = query_gain + G.key_width
    query_programs = tl.cdiv(rows * QUERY_HEADS, VECTORS)
    if tl.program_id(0) < query_programs:
        vector = tl.program_id(0) * VECTORS + lane
        row = (vector // QUERY_HEADS).to(tl.int64)
        head = vector % QUERY_HEADS
        live = (row < rows) & (column < HALF)
        source = qkv + row * COLUMNS + head * G.key_width
        low, high = _turned(source + column, query_gain, eps, rotation + row * G.key_width + column, live, HALF)
        target = q + vector.to(tl.int64) * G.query_width + column
        tl.store(target, low, mask=live & (column < CACHED_HALF))
        tl.store(target + CACHED_HALF, high, mask=live & (column < CACHED_HALF))
        if G.rotated:
            unrotated = live & (column >= CACHED_HALF)
            tl.store(target + G.rotated, low * tl.load(key_gain, unrotated, other=0), mask=live)
            tl.store(target + G.rotated + HALF, high * tl.load(key_gain + HALF, unrotated, other=0), mask=live)
    elif table is not None:
        vector = (tl.program_id(0) - query_programs) * VECTORS + lane
        row = (vector // G.heads).to(tl.int64)
        head = vector % G.heads
        live = (row < rows) & (column < HALF)
        position = tl.load(positions + row, mask=row < rows, other=0)
        slot = tl.load(sequences + row, mask=row < rows, other=0) * slots + position // G.page_tokens % slots
        page = tl.load(table + slot, mask=row < rows, other=0)
        keys, values, key_scales, value_scales = token_places(arena + layer_offset, page, position, head, G)

        source = qkv + row * COLUMNS + (QUERY_HEADS + head) * G.key_width
        low, high = _turned(source + column, key_gain, eps, rotation + row * G.key_width + column, live, HALF)
        value_column = tl.arange(0, G.value_block)[None, :]
        value_live = (row < rows) & (value_column < G.value_width)
        source = qkv + (row + 1) * COLUMNS - (G.heads - head) * G.value_width
        value = tl.load(source + value_column, mask=value_live, other=0).to(tl.float32)
        if NORM_VALUES:
            value *= rms_scale(value * value, G.value_width, eps)
        CODE: tl.constexpr = arena.dtype.element_ty
        if CODE.primitive_bitwidth == 8:
            key_scale = code_scale(tl.where(column < CACHED_HALF, tl.maximum(tl.abs(low), tl.abs(high)), 0), CODE)
            value_scale = code_scale(tl.abs(value), CODE)
            tl.store(key_scales, key_scale, mask=row < rows)
            tl.store(value_scales, value_scale, mask=row < rows)
            low = to_code(low / key_scale, CODE)
            high = to_code(high / key_scale, CODE)
            value = to_code(value / value_scale, CODE)
        tl.store(keys + column, low, mask=live & (column < CACHED_HALF))
        tl.store(keys + CACHED_HALF + column, high, mask=live & (column < CACHED_HALF))
        tl.store(values + value_column, value, mask=value_live)


def rotate_and_store(
    qkv: Tensor, norms: HeadNorms | None, rotation: Tensor, pages: LayerPages, rows: PagedRows | None
) -> Tensor:
    shape = pages.shape
    count, columns = qkv.shape
    query_heads = (columns - (shape.projected_width if rows else 0)) // shape.key_width
    q = qkv.new_empty(count, query_heads, shape.query_width)
    half_block = block_for(shape.key_width // 2)
    vectors = _PROGRAM_ELEMENTS // max(2 * half_block, block_for(shape.value_width))
    query_programs = ceil_div(count * query_heads, vectors)
    store_programs = ceil_div(count * shape.heads, vectors) if rows else 0
    launch(
        _rotate_and_store,
        (query_programs + store_programs,),
        qkv,
        norms.gains if norms else None,
        float(norms.eps) if norms else 0.0,
        rotation,
        q,
        count,
        pages.arena,
        pages.offset,
        rows.table if rows else None,
        rows.table.shape[1] if rows else 0,
        rows.sequence if rows else None,
        rows.position if rows else None,
        G=geometry(pages.strides, shape),
        COLUMNS=columns,
        QUERY_HEADS=query_heads,
        NORM_VALUES=bool(norms and norms.values),
        VECTORS=vectors,
        HALF_BLOCK=half_block,
    )
    return q
