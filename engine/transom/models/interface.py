"""What a model is given: `Weights` while it is built, and a `Batch` at each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from transom.description.shard import Shard

if TYPE_CHECKING:
    from torch import Tensor

    from transom_kernels.backend import Backend
    from transom_kernels.paging import LayerPages, PagedRows
    from transom_kernels.weights import Matrix, SideBySide


class Weights(Protocol):
    """Gives a model its rank's part of each tensor that it asks for, by transformers' name.

    The loader answers with values. `plan` answers with placeholders and counts the bytes, so a model must not
    branch on an answer while it is built.
    """

    backend: Backend
    shard: Shard

    def matrix(
        self, parts: dict[str, int], inputs: int, *, output_unit: int = 0, input_unit: int = 0, exact: bool = False
    ) -> Matrix | SideBySide:
        """Named matrices of the given heights, as one. An `exact` one is too small and sensitive to quantise."""

    def expert_matrices(
        self, name: str, shape: tuple[int, int, int], *, rows: Sequence[range] = (), columns: range | None = None
    ) -> Matrix:
        """A stack of matrices, for `Matrix.grouped`. `rows` or `columns` choose this rank's part."""

    def embedding_and_head(self, width: int, tied: bool) -> tuple[Matrix, Matrix]:
        """The tables at the two ends of the model, which may be one object."""

    def reordered(self, table: Matrix, order: Tensor, shape: tuple[int, int]) -> Matrix:
        """An unquantised copy of a table, with its rows in this order."""

    def lookup(self, name: str, rows: int, width: int) -> Callable[[Tensor], Tensor]:
        """A table that is only ever indexed."""

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small tensor, whole and in float32."""

    def vector(self, parts: dict[str, int], unit: int = 0) -> Tensor:
        """Named vectors of the given lengths, end to end. Ranks share each out in runs of `unit`."""

    def gain(self, norm: str, width: int) -> Tensor:
        """What a norm multiplies by, with any offset of the family's added."""

    def scalar(self, name: str) -> float:
        """The value of a tensor with one element."""

    def rounded(self, constant: float) -> float:
        """A constant at the precision of the weights, which is how Gemma was trained with its scales."""

    def discard(self, *prefixes: str) -> None:
        """Let these tensors go unread, if the checkpoint has them."""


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
        """`x` without the rows that stop at this layer."""
        return x if self.kept is None else x.index_select(dim, self.kept)

    def report(self, q: Tensor) -> None:
        """Tell the engine that this layer was reached, and which rows of `[rows, heads, width]` are not finite."""
        self.on_attention()
        if self.not_finite is not None:
            self.not_finite.copy_(~q.isfinite().flatten(1).all(dim=1))


class Batch(NamedTuple):
    """What a model needs of a step."""

    tokens: Tensor
    layers: list[LayerBatch]

    def per_layer_rows(self, per_layer: Tensor) -> list[Tensor]:
        """Each layer's slice of `[layers, rows, width]`, for the rows that pass through all of that layer."""
        cut = next((index for index, layer in enumerate(self.layers) if layer.kept is not None), len(self.layers) - 1)
        return [*per_layer[:cut], *self.layers[cut].keep_output_rows(per_layer[cut:], dim=1)]
