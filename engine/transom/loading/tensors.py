"""What each weight format provides."""

from typing import Protocol

from torch import Tensor

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"


class TensorSource(Protocol):
    """Tensors of the text model, under transformers' names with no prefix."""

    shapes: dict[str, tuple[int, ...]]
    whole_gains: bool  # whether norm weights already hold their family's offset

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """A slice of the first dimension."""
