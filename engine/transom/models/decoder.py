"""A whole model: embedding, layers and head."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from transom.description.spec import ModelSpec
from transom.models.interface import Batch, LayerBatch, Weights

if TYPE_CHECKING:
    from torch import Tensor


class Decoder(ABC):
    """A model's weights and its forward pass. It keeps nothing between steps, and writes only to a batch's pages."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self.ops = weights.backend
        self.spec = spec
        self.final_gain = weights.gain("norm", spec.hidden_size)
        self._embedding, self.output = weights.embedding_and_head(spec.hidden_size, spec.tied_head)
        self._embedding_scale = weights.rounded(spec.embedding_scale)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self._embedding.rows(tokens)  # [rows, hidden]
        return self.ops.plain(rows.mul_, self._embedding_scale)

    @abstractmethod
    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        """From embeddings, which it may overwrite, to the final hidden state of each row that needs logits."""


class DecoderLayer(Protocol):
    """One layer on a residual stream.

    Each add to the stream is one kernel with the norm that follows it. So a layer is given the stream and its norm
    under `input_gain`, and returns the stream and its norm under `next_gain`.
    """

    input_gain: Tensor

    def __call__(
        self, stream: Tensor, normed: Tensor, batch: LayerBatch, next_gain: Tensor
    ) -> tuple[Tensor, Tensor]: ...


class SequentialDecoder(Decoder):
    """Layers, one after another, on one residual stream."""

    def __init__(self, spec: ModelSpec, weights: Weights, layers: Sequence[DecoderLayer]) -> None:
        super().__init__(spec, weights)
        self._layers = layers
        self._next_gains = [layer.input_gain for layer in layers[1:]] + [self.final_gain]

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        normed = self.ops.norm(stream, self._layers[0].input_gain, self.spec.norm_eps)  # [rows, hidden]
        for layer, layer_batch, next_gain in zip(self._layers, batch.layers, self._next_gains, strict=True):
            stream, normed = layer(stream, normed, layer_batch, next_gain)
        return normed  # [output rows, hidden]


class Guess(NamedTuple):
    """A draft model's best token for each row."""

    tokens: Tensor  # [rows]
    logits: Tensor  # [rows], of those tokens
    hidden: Tensor  # [rows, target's hidden]: stands in for the target's final state in the next guess


class DraftModel(Protocol):
    """A small model that guesses its target's next token. It reads the target's cache and writes none."""

    def __call__(self, inputs: Tensor, batch: Batch) -> Guess:
        """`inputs` has the target's embedding of each newest token, and beside it the state that it came from."""
