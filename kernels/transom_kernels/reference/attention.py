"""The definitions of a cache write and of attention. Blocks are token-major here."""

from typing import NamedTuple

import torch
from torch import Tensor

from transom_kernels.geometry import BLOCK_TOKENS, HeadNorms
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.reference.rowwise import rms_norm

HIGHEST_CODE = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


def rotate_and_store(
    qkv: Tensor, norms: HeadNorms | None, rotation: Tensor, pages: LayerPages, rows: PagedRows | None
) -> Tensor:
    shape = pages.shape
    query_gain, key_gain = norms.gains if norms else (None, None)

    def turned(x: Tensor, gain: Tensor | None) -> Tensor:
        x = x.unflatten(1, (-1, shape.key_width))
        normed = rms_norm(x, gain, norms.eps) if norms and gain is not None else x.float()
        low, high = normed.chunk(2, dim=-1)
        cos, sin = rotation[:, None].chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)

    half = shape.key_width // 2
    cached = torch.arange(shape.key_width, device=qkv.device) % half < shape.cached_key_width // 2
    query_columns = qkv.shape[1] - (shape.projected_width if rows else 0)
    if rows:
        keys = turned(qkv[:, query_columns : query_columns + shape.heads * shape.key_width], key_gain)[:, :, cached]
        values = qkv[:, -shape.heads * shape.value_width :].unflatten(1, (shape.heads, -1)).float()
        values = rms_norm(values, 1, norms.eps) if norms and norms.values else values
        key_place, value_place = _places(pages, rows.table, rows.sequence, rows.position)
        _write(pages.arena, key_place, keys)
        _write(pages.arena, value_place, values)
    q = turned(qkv[:, :query_columns], query_gain)
    if shape.rotated:
        assert key_gain is not None
        q = torch.cat([q[:, :, cached], (q * key_gain).masked_fill(cached, 0)], dim=-1)
    return q.to(qkv.dtype)


def attend(
    q: Tensor, pages: LayerPages, rows: PagedRows, scale: float, softcap: float | None, sinks: Tensor | None = None
) -> Tensor:
    shape = pages.shape
    out = q.new_empty(len(q), q.shape[1] * shape.value_width)
    for start, count in rows.tiles(256).tolist():
        tile = slice(start, start + count)
        first = rows.first[tile, None]
        last = rows.last[tile, None]
        seen = torch.arange(int(first.min()), int(last.max()) + 1, device=q.device)
        k, v = (_read(pages.arena, place) for place in _places(pages, rows.table, rows.sequence[start], seen))
        grouped = q[tile].float().unflatten(1, (shape.heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, torch.cat([k, v], dim=-1) if shape.rotated else k) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.masked_fill((seen < first) | (seen > last), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(shape.heads, -1, 1, 1).expand(-1, -1, count, -1)], dim=-1)
        out[tile] = torch.einsum("hgqk,khd->qhgd", scores.softmax(dim=-1)[..., : len(seen)], v).flatten(1)
    return out


class _Place(NamedTuple):
    elements: Tensor  # [tokens, heads, width], in the arena
    scales: Tensor  # [tokens, heads, 1], in an 8-bit arena seen as float32


def _write(arena: Tensor, place: _Place, x: Tensor) -> None:
    if highest := HIGHEST_CODE.get(arena.dtype):
        scale = (x.abs().amax(dim=-1, keepdim=True) / highest).clamp(min=1e-30)
        arena.view(-1).view(torch.float32)[place.scales] = scale
        x = (x / scale).round() if arena.dtype == torch.int8 else x / scale
    arena.view(-1)[place.elements] = x.to(arena.dtype)


def _read(arena: Tensor, place: _Place) -> Tensor:
    x = arena.view(-1)[place.elements].float()
    return x * arena.view(-1).view(torch.float32)[place.scales] if arena.dtype in HIGHEST_CODE else x


def _places(pages: LayerPages, table: Tensor, sequence: Tensor, position: Tensor) -> tuple[_Place, _Place]:
    """Where these tokens' keys lie, and where their values do."""
    strides = pages.strides
    shape = pages.shape
    device = table.device
    position = position.long()
    page = table[sequence, position // pages.page_tokens % table.shape[1]].long()
    block = page * strides.page + strides.layer_offset + position % pages.page_tokens // BLOCK_TOKENS * strides.block
    head = block[:, None, None] + torch.arange(shape.heads, device=device)[:, None] * strides.head
    token = position[:, None, None] % BLOCK_TOKENS
    keys = head + token * shape.stored_key_width + torch.arange(shape.cached_key_width, device=device)
    values = head + token * shape.stored_value_width + torch.arange(shape.value_width, device=device)
    scales = (head + strides.scales_offset) // 4 + token
    return _Place(keys, scales), _Place(values + strides.values_offset, scales + BLOCK_TOKENS)
