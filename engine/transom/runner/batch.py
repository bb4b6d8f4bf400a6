"""A step's plan as tensors."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transom.cache.layout import CacheLayout
from transom.models.spec import LayerSpec, ModelSpec
from transom.scheduler import Plan
from transom_kernels.paging import LayerPages, PagedRows


@dataclass(frozen=True, slots=True)
class LayerBatch:
    pages: LayerPages
    rotation: Tensor
    written: PagedRows
    queries: PagedRows
    kept: Tensor | None  # the written rows that are queries, where not all are

    def continuing(self, x: Tensor) -> Tensor:
        """Rows that need no logits stop once the last layer has cached their keys and values."""
        return x if self.kept is None else x[self.kept]


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    layers: list[LayerBatch]
    decode_only: bool  # each sequence has one row, and needs its logits
    inputs: list[Tensor]  # all that differs between two such batches of one shape


class BatchBuilder:
    def __init__(self, spec: ModelSpec, layout: CacheLayout, arena: Tensor) -> None:
        self._device = arena.device
        self._distinct = list(dict.fromkeys(spec.layers))
        self._frequencies = [torch.tensor(layer.frequencies, device=arena.device) for layer in self._distinct]
        self._layers = [
            (
                self._distinct.index(layer),
                LayerPages(arena, place.offset // layout.itemsize, place.page_tokens, layer.kv),
            )
            for layer, place in zip(spec.layers, layout.layers, strict=True)
        ]

    def build(self, plan: Plan, logit_counts: list[int]) -> Batch:
        """`logit_counts` says how many rows, at the end of each sequence's chunk, need logits."""
        counts = list(plan.values())
        tokens = np.concatenate([s.tokens[s.computed : s.computed + count] for s, count in plan.items()])
        owner = np.repeat(np.arange(len(plan)), counts)
        rows_to_go = np.cumsum(counts)[owner] - np.arange(len(owner))
        position = np.array([s.computed + count for s, count in plan.items()])[owner] - rows_to_go

        tables = [self._table(plan, layer.kind) for layer in self._distinct]
        rows = [
            self._rows(layer, table, owner, position, counts)
            for layer, table in zip(self._distinct, tables, strict=True)
        ]
        angles = [rows[0].position[:, None] * frequencies for frequencies in self._frequencies]
        rotations = [torch.cat([angle.cos(), angle.sin()], dim=1) for angle in angles]
        layers = [LayerBatch(pages, rotations[i], rows[i], rows[i], None) for i, pages in self._layers]
        if logit_counts != counts:
            i, pages = self._layers[-1]
            kept = np.flatnonzero(rows_to_go <= np.array(logit_counts)[owner])
            queries = self._rows(self._distinct[i], tables[i], owner[kept], position[kept], logit_counts)
            layers[-1] = LayerBatch(pages, rotations[i], rows[i], queries, self._tensor(kept))
        ids = self._tensor(tokens)
        inputs = [ids, *rotations, *(tensor for own in rows for tensor in (own.table, own.position, own.first))]
        return Batch(ids, layers, len(ids) == len(plan) == sum(logit_counts), inputs)

    def _table(self, plan: Plan, kind: str) -> Tensor:
        entries = [sequence.pages.tables[kind].entries for sequence in plan]
        table = np.zeros((len(entries), max(map(len, entries))), np.int32)
        for row, pages in zip(table, entries, strict=True):
            row[: len(pages)] = pages
        return self._tensor(table)

    def _rows(
        self, layer: LayerSpec, table: Tensor, owner: NDArray[np.int64], position: NDArray[np.int64], counts: list[int]
    ) -> PagedRows:
        first = np.maximum(position - layer.window + 1, 0) if layer.window else np.zeros_like(position)
        own = self._tensor(position)
        return PagedRows(table, self._tensor(owner), own, self._tensor(first), own, counts)

    def _tensor(self, array: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(array.astype(np.int32, copy=False)).to(self._device)
