"""A whole model: embedding, blocks and head."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from transom.description.spec import ModelSpec
    from transom.loading.weights import Weights
    from transom.models.layers import Block
    from transom.runner.batch import Batch


BlockMaker: TypeAlias = Callable[["ModelSpec", int, "Weights"], "Block"]


class Decoder(ABC):
    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.ops, self.spec = weights.backend, spec
        self.final_gain = weights.gain("norm", spec.hidden_size)
        self._embedding, self.output = weights.embedding_and_head(spec.hidden_size, spec.tied_head)
        self._embedding_scale = weights.rounded(spec.embedding_scale)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self._embedding.rows(tokens)
        return self.ops.plain(rows.mul_, self._embedding_scale)

    @abstractmethod
    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        """From embeddings, which it may overwrite, to the final hidden state of each row that needs logits."""


class Stack(Decoder):
    """Blocks, one after another, on one residual stream."""

    def __init__(self, spec: ModelSpec, weights: Weights, block: BlockMaker) -> None:
        self.blocks = [block(spec, index, weights) for index in range(len(spec.layers))]
        super().__init__(spec, weights)
        self._gains = [block.before_attention for block in self.blocks] + [self.final_gain]

    def layer_inputs(self, stream: Tensor, batch: Batch) -> Sequence[Tensor | None]:
        """What each block takes beside the stream."""
        return [None] * len(self.blocks)

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        inputs = self.layer_inputs(stream, batch)
        normed = self.ops.norm(stream, self._gains[0], self.spec.norm_eps)
        for block, layer, own, next_gain in zip(self.blocks, batch.layers, inputs, self._gains[1:], strict=True):
            stream, normed = block.attend(stream, normed, layer)
            normed = block.feed_forward(stream, normed, own, next_gain)
        return normed
