"""A step's inputs as tensors, the way each layer takes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.description.cache_kinds import CacheKind
from transom.description.spec import LayerSpec
from transom.runner.inputs import Ints, StepInputs
from transom_kernels.backend import Backend
from transom_kernels.geometry import round_up
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.transfer import upload

# Each row's integers travel in one array. Its vectors are these three, and then the two ends of each view.
TOKENS, SEQUENCE, POSITION, _FIRST_VIEW = range(4)
_ALIGNMENT = 4  # in integers: kernels like 16 bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerBatch:
    """What one attention layer needs of a step.

    Rows that need no logits stop once the last layer that owns a cache has written their keys and values. So on that
    layer, only the `kept` rows are queries.
    """

    pages: LayerPages
    rotation: Tensor  # [rows, head width]: cosines, then sines
    written: PagedRows | None  # None on a layer that reads another's cache
    queries: PagedRows
    kept: Tensor | None = None
    not_finite: Tensor | None = None  # where that layer flags rows, since those that stop reach no logits to show it
    on_attention: Callable[[], None]  # shows that a slow step is advancing

    def keep_output_rows(self, x: Tensor, dim: int = 0) -> Tensor:
        return x if self.kept is None else x.index_select(dim, self.kept)

    def attending(self, q: Tensor) -> Tensor:
        """From every row's queries, `[rows, heads, width]`, to those of the rows that attend."""
        self.on_attention()
        if self.not_finite is not None:
            self.not_finite.copy_(~q.isfinite().flatten(1).all(dim=1))
        return self.keep_output_rows(q)


class Batch(NamedTuple):
    """What a model needs of a step."""

    tokens: Tensor
    layers: list[LayerBatch]

    def per_layer_rows(self, per_layer: Tensor) -> list[Tensor]:
        """Each layer's slice of `[layers, rows, width]`, for the rows that pass through all of that layer."""
        cut = next((index for index, layer in enumerate(self.layers) if layer.kept is not None), len(self.layers) - 1)
        return [*per_layer[:cut], *self.layers[cut].keep_output_rows(per_layer[cut:], dim=1)]


class DeviceInputs(NamedTuple):
    """A step's inputs on the device. There is a `PagedRows` for each view."""

    tokens: Tensor
    rows: list[PagedRows]
    kept: Tensor | None = None
    kept_rows: Sequence[PagedRows] = ()
    not_finite: Tensor | None = None


class _View(NamedTuple):
    """All that decides which keys a layer's rows see, and how they are rotated."""

    cache: CacheKind
    bidirectional_spans: bool
    frequencies: tuple[float, ...]


class BatchBuilder:
    """Takes a step's arrays to the device. Layers that see alike share one set of tensors."""

    def __init__(self, layers: Sequence[LayerSpec], pages: Sequence[LayerPages], backend: Backend) -> None:
        views = [_View(layer.cache, layer.bidirectional_spans, layer.frequencies) for layer in layers]
        self.layers_run = 0
        self._backend = backend
        self._views = list(dict.fromkeys(views))
        self._layers = list(zip(map(self._views.index, views), pages, strict=True))
        self._owners = sum(1 for layer in layers if not layer.shares_cache)
        assert not any(layer.shares_cache for layer in layers[: self._owners]), "layers that share a cache come last"
        self._frequencies = [upload(np.array(view.frequencies, np.float32), backend.device) for view in self._views]

    def empty_vectors(self, rows: int) -> Ints:
        return np.zeros((_FIRST_VIEW + 2 * len(self._views), round_up(rows, _ALIGNMENT)), np.int32)

    def vectors(self, inputs: StepInputs, rows: int) -> Ints:
        """Each row's integers, padded with zeros to at least `rows`, so that one copy takes them to the device."""
        vectors = self.empty_vectors(rows)
        own = vectors[:, : len(inputs.tokens)]
        own[TOKENS] = inputs.tokens
        own[SEQUENCE] = inputs.sequence
        own[POSITION] = inputs.position
        for index, view in enumerate(self._views):
            first, last = _ends_of_view(index)
            own[first] = np.maximum(view.cache.first_visible(inputs.newest), 0)
            own[last] = inputs.span_end if view.bidirectional_spans else inputs.newest
        return vectors

    def paged_rows(self, vectors: Tensor, tables: dict[str, Tensor], run_lengths: list[int]) -> list[PagedRows]:
        own = vectors[:, : sum(run_lengths)].unbind()
        paged = []
        for index, view in enumerate(self._views):
            first, last = _ends_of_view(index)
            table = tables[view.cache.name]
            paged.append(PagedRows(table, own[SEQUENCE], own[POSITION], own[first], own[last], run_lengths))
        return paged

    def upload(self, inputs: StepInputs) -> DeviceInputs:
        device = self._backend.device
        count = len(inputs.tokens)
        on_host = self.vectors(inputs, count)
        vectors = upload(on_host, device)
        tables = {name: upload(table, device) for name, table in inputs.tables.items()}
        uploaded = DeviceInputs(
            tokens=vectors[TOKENS, :count],
            rows=self.paged_rows(vectors, tables, inputs.run_lengths),
            not_finite=None if inputs.replayable else torch.empty(count, dtype=torch.bool, device=device),
        )
        if inputs.output_counts == inputs.run_lengths:
            return uploaded
        rows_to_go = np.cumsum(inputs.run_lengths)[inputs.sequence] - np.arange(count)
        kept = np.flatnonzero(rows_to_go <= np.array(inputs.output_counts)[inputs.sequence])
        kept_vectors = upload(on_host.take(np.pad(kept, (0, -len(kept) % _ALIGNMENT)), axis=1), device)
        kept_rows = self.paged_rows(kept_vectors, tables, inputs.output_counts)
        return uploaded._replace(kept=upload(kept, device), kept_rows=kept_rows)

    def batch(self, inputs: DeviceInputs) -> Batch:
        """This computes on the device, so a recording must include it."""
        rotations = [self._backend.plain(_rotation, inputs.rows[0].position, each) for each in self._frequencies]
        kept_rows = inputs.kept_rows or inputs.rows
        kept_rotations = rotations
        if inputs.kept is not None and self._owners < len(self._layers):
            kept_rotations = [rotation[inputs.kept] for rotation in rotations]
        last_owner = self._owners - 1
        layers = [
            LayerBatch(
                pages=pages,
                rotation=rotations[view] if index <= last_owner else kept_rotations[view],
                written=inputs.rows[view] if index <= last_owner else None,
                queries=inputs.rows[view] if index < last_owner else kept_rows[view],
                kept=inputs.kept if index == last_owner else None,
                not_finite=inputs.not_finite if index == last_owner else None,
                on_attention=self._count_layer,
            )
            for index, (view, pages) in enumerate(self._layers)
        ]
        return Batch(inputs.tokens, layers)

    def _count_layer(self) -> None:
        self.layers_run += 1


def _ends_of_view(index: int) -> tuple[int, int]:
    """Which vectors hold the first and the last position that each row sees."""
    first = _FIRST_VIEW + 2 * index
    return first, first + 1


def _rotation(position: Tensor, frequencies: Tensor) -> Tensor:
    angles = position[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=1)
