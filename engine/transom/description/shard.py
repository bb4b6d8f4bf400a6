"""One rank's part of a model, in sizes. With one rank, that is all of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from transom.description.spec import LayerSpec
from transom.errors import StartupError

if TYPE_CHECKING:
    from torch import Tensor

    from transom_kernels.weights import Matrix


@dataclass
class Shard:
    rank: int = 0
    ranks: int = 1

    def span(self, size: int, unit: int) -> range:
        """This rank's run of whole units; with no unit, everything. Ranks share a unit where there are too few."""
        if not unit:
            return range(size)
        start = size // unit * self.rank // self.ranks
        return range(start * unit, max(start + 1, size // unit * (self.rank + 1) // self.ranks) * unit)

    def unit_for(self, width: int) -> int:
        """An MLP is cut between blocks of quantised weights where it can be."""
        return next((unit for unit in (256, 128, 32) if width % unit == 0 and width >= 4 * unit * self.ranks), 1)

    def layers(self, whole: Sequence[LayerSpec]) -> list[LayerSpec]:
        def own(layer: LayerSpec) -> LayerSpec:
            heads, kv = layer.query_heads, layer.kv
            if heads % self.ranks or (kv.heads % self.ranks and self.ranks % kv.heads):
                raise StartupError(
                    f"{heads} attention heads on {kv.heads} KV heads cannot be split {self.ranks} ways; "
                    "change --tensor-parallel-size."
                )
            return replace(layer, query_heads=heads // self.ranks, kv=replace(kv, heads=len(self.span(kv.heads, 1))))

        return list(map(own, whole))

    def sum(self, x: Tensor) -> Tensor:
        """Over ranks, in place."""
        return x

    def from_leader(self, x: Tensor) -> Tensor:
        """In place."""
        return x

    def whole_table(self, own: Matrix, rows: int) -> Matrix:
        """A table of this many rows, from each rank's span of them."""
        return own

    def order(self, method: str, *args: object) -> None:
        """Have the other ranks' models make the call that the leader's is making."""
