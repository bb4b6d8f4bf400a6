"""A step's inputs as tensors, the way each layer takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.description.cache_kinds import CacheKind
from transom.description.spec import LayerSpec, count_cache_owners
from transom.models.interface import Batch, LayerBatch
from transom.runner.inputs import Ints, StepInputs
from transom_kernels.backend import Backend
from transom_kernels.geometry import round_up
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.transfer import upload

# Each row's integers travel in one array. Its vectors are these three, and then the two ends of each view.
TOKENS, SEQUENCE, POSITION, _FIRST_VIEW = range(4)
_ALIGNMENT = 4  # in integers: kernels like 16 bytes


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

    def __init__(self, layers: Sequence[LayerSpec], backend: Backend) -> None:
        views = [_View(layer.cache, layer.bidirectional_spans, layer.frequencies) for layer in layers]
        self.layers_run = 0
        self._backend = backend
        self._views = list(dict.fromkeys(views))
        self._layer_views = [self._views.index(view) for view in views]
        self._owners = count_cache_owners(layers)  # they come first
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

    def batch(self, inputs: DeviceInputs, layer_pages: Sequence[LayerPages]) -> Batch:
        """What the model takes. This computes on the device, so a recording must include it."""
        rotations = [self._backend.plain(_rotation, inputs.rows[0].position, each) for each in self._frequencies]
        kept_rows = inputs.kept_rows or inputs.rows
        kept_rotations = rotations
        if inputs.kept is not None and self._owners < len(self._layer_views):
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
            for index, (view, pages) in enumerate(zip(self._layer_views, layer_pages, strict=True))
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
