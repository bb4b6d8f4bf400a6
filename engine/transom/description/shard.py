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
    """Which part of each tensor one rank holds. This class talks to no other rank; `LinkedShard` does."""

    rank: int = 0
    ranks: int = 1

    def part(self, size: int, unit: int) -> range:
        """This rank's run of whole units; with no unit, everything. Ranks share a unit where there are too few."""
        if not unit:
            return range(size)
        units = size // unit
        start = units * self.rank // self.ranks
        stop = max(start + 1, units * (self.rank + 1) // self.ranks)
        return range(start * unit, stop * unit)

    def unit_for(self, width: int) -> int:
        """An MLP is cut between blocks of quantised weights where it can be."""
        return next((unit for unit in (256, 128, 32) if width % unit == 0 and width >= 4 * unit * self.ranks), 1)

    def layers(self, whole: Sequence[LayerSpec]) -> list[LayerSpec]:
        def own(layer: LayerSpec) -> LayerSpec:
            heads = layer.query_heads
            kv = layer.kv
            if heads % self.ranks or (kv.heads % self.ranks and self.ranks % kv.heads):
                raise StartupError(
                    f"{heads} attention heads on {kv.heads} KV heads cannot be split {self.ranks} ways; "
                    "change --tensor-parallel-size."
                )
            return replace(layer, query_heads=heads // self.ranks, kv=replace(kv, heads=len(self.part(kv.heads, 1))))

        return list(map(own, whole))

    def sum(self, x: Tensor) -> Tensor:
        """Replace `x` by its sum over all ranks."""
        return x

    def from_leader(self, x: Tensor) -> Tensor:
        """Overwrite `x` with the leader's."""
        return x

    def whole_table(self, own: Matrix, rows: int) -> Matrix:
        """A table of this many rows, from each rank's part of them."""
        return own

    def repeat_on_followers(self, method: str, *args: object) -> None:
        """Have the other ranks' models make the call that the leader's is making."""
