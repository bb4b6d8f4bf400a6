"""The operations that models are written in. Tuned back ends subclass this one and are tested against it."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from transom_kernels.geometry import BLOCK_TOKENS, Activation
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.reference.sampling import sample
from transom_kernels.weights import Head, Matrix


class DenseMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self.nbytes = weight.nbytes

    def linear(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight)

    def rows(self, ids: Tensor) -> Tensor:
        return self._weight[ids]


class Backend:
    """Tensors are contiguous and have one row for each token. Gains and rotations are float32."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights and cache
        self.activation_dtype = dtype

    def arena(self, pages: int, page_elements: int) -> Tensor:
        """Uninitialised cache memory."""
        return torch.empty(pages, page_elements, dtype=self.dtype, device=self.device)

    def matrix(self, outputs: int, inputs: int, slices: Iterable[Tensor]) -> Matrix:
        """Build a weight from consecutive slices of its rows, so that it is never held twice."""
        weight = torch.empty(outputs, inputs, dtype=self.dtype, device=self.device)
        filled = 0
        for rows in slices:
            weight[filled : filled + len(rows)] = rows
            filled += len(rows)
        return DenseMatrix(weight)

    def head(self, matrix: Matrix, softcap: float | None) -> Head:
        return Head(matrix, softcap, sample)

    def record(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None] | None]:
        """Run `forward`. A back end that can also returns a call that repeats its operations on the same tensors."""
        return forward(), None

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """In place."""
        return x.mul_(factor)

    def shift(self, x: Tensor, bias: Tensor) -> Tensor:
        """In place."""
        return x.add_(bias)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """RMS norm over the last dimension."""
        return _rms_norm(x, gain, eps).to(x.dtype)

    def add_norm(self, stream: Tensor, update: Tensor, update_gain: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        """Add `update`, normed first if it has a gain, to `stream` in place. Return the norm of the sum."""
        stream += _rms_norm(update, update_gain, eps)
        return self.norm(stream, gain, eps)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        """The activation of each row's first half, times its second half."""
        gate, up = x.float().chunk(2, dim=-1)
        gate = functional.silu(gate) if activation is Activation.SILU else functional.gelu(gate, approximate="tanh")
        return (gate * up).to(x.dtype)

    def rotate_and_store(
        self, qkv: Tensor, gains: Tensor | None, eps: float, rotation: Tensor, pages: LayerPages, rows: PagedRows
    ) -> Tensor:
        """Norm and rotate queries and keys, write keys and values, and return the queries.

        `gains` is `[2, key width]`: the queries', then the keys'. `rotation` is `[rows, key width]`: cosines, then
        sines. The result is `[rows, query heads, key width]`. A block is always written from its first token on.
        """
        shape = pages.shape
        key_columns, value_columns = shape.heads * shape.key_width, shape.heads * shape.value_width
        q, k, v = qkv.split([qkv.shape[1] - key_columns - value_columns, key_columns, value_columns], dim=1)
        q_gain, k_gain = (None, None) if gains is None else gains
        q = _rotate(_rms_norm(q.unflatten(1, (-1, shape.key_width)), q_gain, eps), rotation)
        k = _rotate(_rms_norm(k.unflatten(1, (-1, shape.key_width)), k_gain, eps), rotation)
        key_at, value_at = _addresses(pages, rows.table, rows.sequence, rows.position)
        pages.arena.view(-1)[key_at] = k.to(self.dtype)
        pages.arena.view(-1)[value_at] = v.unflatten(1, (shape.heads, -1)).to(self.dtype)
        return q.to(qkv.dtype)

    def attend(self, q: Tensor, pages: LayerPages, rows: PagedRows, scale: float, softcap: float | None) -> Tensor:
        """Attention over pages alone: `[rows, query heads, key width]` to `[rows, query heads * value width]`."""
        out = q.new_empty(len(q), q.shape[1] * pages.shape.value_width)
        for start, count in rows.tiles(256).tolist():
            tile = slice(start, start + count)
            first, last = rows.first[tile, None], rows.last[tile, None]
            seen = torch.arange(int(first.min()), int(last.max()) + 1, device=q.device)
            k, v = (
                pages.arena.view(-1)[at].float() for at in _addresses(pages, rows.table, rows.sequence[start], seen)
            )
            grouped = q[tile].float().unflatten(1, (pages.shape.heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", grouped, k) * scale
            if softcap:
                scores = torch.tanh(scores / softcap) * softcap
            weights = scores.masked_fill((seen < first) | (seen > last), -torch.inf).softmax(dim=-1)
            out[tile] = torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1)
        return out


def _rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    x = x.float()
    return x if gain is None else x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * gain


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _addresses(pages: LayerPages, table: Tensor, sequence: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
    """Arena indices of keys and of values, each `[tokens, heads, width]`. Blocks are token-major here."""
    strides, shape, device = pages.strides, pages.shape, table.device
    position = position.long()
    page = table[sequence, position // pages.page_tokens % table.shape[1]].long()
    block = page * strides.page + strides.layer_offset + position % pages.page_tokens // BLOCK_TOKENS * strides.block
    head = block[:, None, None] + torch.arange(shape.heads, device=device)[:, None] * strides.head
    token = position[:, None, None] % BLOCK_TOKENS
    return (
        head + token * shape.stored_key_width + torch.arange(shape.key_width, device=device),
        head
        + strides.values_offset
        + token * shape.stored_value_width
        + torch.arange(shape.value_width, device=device),
    )
