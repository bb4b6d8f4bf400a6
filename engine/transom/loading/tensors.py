"""What each weight format provides."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from transom_kernels.quantised import Rows

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"


class TensorSource(Protocol):
    """Tensors of the text model, under transformers' names with no prefix, in their unpacked shapes.

    Experts are always `...experts.gate_up_proj` of `[experts, 2 * width, hidden]`, gate rows first, and
    `...experts.down_proj` of `[experts, hidden, width]`. Their biases, named `..._bias`, follow the same row order.
    """

    shapes: dict[str, tuple[int, ...]]
    whole_gains: bool  # whether norm weights already hold their family's offset

    def read(self, name: str, start: int, stop: int) -> Rows:
        """Elements of a vector, or rows of a matrix. A stack of matrices counts as one tall matrix."""

    def lookup(self, name: str) -> Callable[[Tensor], Tensor]:
        """From row numbers to those rows in float32, read from the file at each call."""

    def media_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Those of the vision tower and its projector, under their saved names."""
