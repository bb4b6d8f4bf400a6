"""Addressing cache blocks, and the fused norm, rotation and cache write. Blocks are token-major."""

import triton
import triton.language as tl
from torch import Tensor

from transom_kernels.cuda.launch import launch
from transom_kernels.cuda.rowwise import rms_scale
from transom_kernels.geometry import BLOCK_TOKENS
from transom_kernels.paging import LayerPages, PagedRows

_BLOCK_TOKENS = tl.constexpr(BLOCK_TOKENS)


def page_constants(pages: LayerPages) -> dict[str, object]:
    """What `token_addresses` needs. The layer's offset is left out, so that layers share compiled kernels."""
    strides, shape = pages.strides, pages.shape
    widths = (shape.stored_key_width, shape.stored_value_width)
    return {
        "STRIDES": (strides.page, strides.page_tokens, strides.block, strides.head, strides.values_offset, *widths),
        "KEY_WIDTH": shape.key_width,
        "VALUE_WIDTH": shape.value_width,
        "VALUE_BLOCK": triton.next_power_of_2(shape.stored_value_width),
    }


@triton.jit
def token_addresses(
    table: tl.tensor, slots: tl.tensor, position: tl.tensor, wanted: tl.tensor, head: tl.tensor, STRIDES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where one head's keys and values start, past the layer's offset. Arenas pass 2**31 elements."""
    page = tl.load(table + position // STRIDES[1] % slots, mask=wanted, other=0).to(tl.int64)
    block = page * STRIDES[0] + position % STRIDES[1] // _BLOCK_TOKENS * STRIDES[2] + head * STRIDES[3]
    token = position % _BLOCK_TOKENS
    return block + token * STRIDES[5], block + STRIDES[4] + token * STRIDES[6]


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    rotation: tl.tensor,
    targets: tl.tensor,
    live: tl.tensor,
    WIDTH: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
) -> None:
    """`source`, `targets` and `live` have a row for each head."""
    HALF: tl.constexpr = WIDTH // 2
    column = tl.arange(0, HALF_BLOCK)[None, :]
    inside = column < HALF
    low = tl.load(source + column, mask=live & inside, other=0).to(tl.float32)
    high = tl.load(source + HALF + column, mask=live & inside, other=0).to(tl.float32)
    if gain is not None:
        scale = rms_scale(low * low + high * high, WIDTH, eps)
        low *= scale * tl.load(gain + column, mask=inside, other=0)
        high *= scale * tl.load(gain + HALF + column, mask=inside, other=0)
    cos, sin = tl.load(rotation + column, mask=inside, other=0), tl.load(rotation + HALF + column, mask=inside, other=0)
    tl.store(targets + column, low * cos - high * sin, mask=live & inside)
    tl.store(targets + HALF + column, high * cos + low * sin, mask=live & inside)


@triton.jit(do_not_specialize=["slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    eps: tl.tensor,
    rotation: tl.tensor,
    layer: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    sequences: tl.tensor,
    positions: tl.tensor,
    q: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    QUERY_HEADS_BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_HEADS_BLOCK: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    STRIDES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    ROTATED: tl.constexpr = (QUERY_HEADS + KV_HEADS) * KEY_WIDTH
    source, turn = qkv + row * (ROTATED + KV_HEADS * VALUE_WIDTH), rotation + row * KEY_WIDTH
    query_head = tl.arange(0, QUERY_HEADS_BLOCK)[:, None]
    queries = q + (row * QUERY_HEADS + query_head) * KEY_WIDTH
    _rotate_heads(
        source + query_head * KEY_WIDTH, q_gain, eps, turn, queries, query_head < QUERY_HEADS, KEY_WIDTH, HALF_BLOCK
    )

    head = tl.arange(0, KV_HEADS_BLOCK)[:, None]
    own_table = table + tl.load(sequences + row) * slots
    keys, values = token_addresses(own_table, slots, tl.load(positions + row), True, head, STRIDES)
    _rotate_heads(
        source + (QUERY_HEADS + head) * KEY_WIDTH,
        k_gain,
        eps,
        turn,
        layer + keys,
        head < KV_HEADS,
        KEY_WIDTH,
        HALF_BLOCK,
    )
    column = tl.arange(0, VALUE_BLOCK)[None, :]
    wanted = (head < KV_HEADS) & (column < VALUE_WIDTH)
    tl.store(layer + values + column, tl.load(source + ROTATED + head * VALUE_WIDTH + column, mask=wanted), mask=wanted)


def rotate_and_store(
    qkv: Tensor, gains: Tensor | None, eps: float, rotation: Tensor, pages: LayerPages, rows: PagedRows
) -> Tensor:
    shape = pages.shape
    query_heads = shape.query_heads(qkv.shape[1])
    q = qkv.new_empty(len(qkv), query_heads, shape.key_width)
    launch(
        _rotate_and_store,
        (len(qkv),),
        *(qkv, *((None, None) if gains is None else gains), eps, rotation, pages.arena[0, pages.offset :]),
        *(rows.table, rows.table.shape[1], rows.sequence, rows.position, q),
        QUERY_HEADS=query_heads,
        QUERY_HEADS_BLOCK=triton.next_power_of_2(query_heads),
        KV_HEADS=shape.heads,
        KV_HEADS_BLOCK=triton.next_power_of_2(shape.heads),
        HALF_BLOCK=triton.next_power_of_2(shape.key_width // 2),
        num_warps=8,
        **page_constants(pages),
    )
    return q
