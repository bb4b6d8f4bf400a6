"""The per-layer embeddings of Gemma 3n and Gemma 4."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transom.description.spec import ModelSpec
from transom.models.interface import Batch, Weights
from transom.models.layers import Linear

if TYPE_CHECKING:
    from torch import Tensor


class PerLayerInputs:
    """A vector for each layer, from the token's own row of a table and from its embedding."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self._ops = weights.backend
        self._spec = spec
        all_layers = spec.per_layer_width * len(spec.layers)
        self._look_up = weights.lookup("embed_tokens_per_layer.weight", spec.per_layer_vocab_size, all_layers)
        self._project = Linear(weights, {"per_layer_model_projection": all_layers}, spec.hidden_size)
        self._gain = weights.gain("per_layer_projection_norm", spec.per_layer_width)
        self._table_scale = weights.rounded(spec.per_layer_width**0.5)

    def __call__(self, stream: Tensor, batch: Batch) -> list[Tensor]:
        ops = self._ops
        spec = self._spec
        tokens = batch.tokens
        ids = ops.plain(lambda: tokens.masked_fill(tokens >= spec.per_layer_vocab_size, 0))  # the table may be shorter
        looked_up = self._look_up(ids)  # [rows, layers * width]
        projected = self._project(stream).view(-1, spec.per_layer_width)  # [rows * layers, width]
        # Dividing by the root of the hidden size before a norm only changes its epsilon.
        normed = ops.norm(projected, self._gain, spec.norm_eps * spec.hidden_size)
        inputs = ops.plain(self._combine, normed, looked_up)  # [layers, rows, width]
        return batch.per_layer_rows(inputs)

    def _combine(self, normed: Tensor, looked_up: Tensor) -> Tensor:
        shape = (len(looked_up), len(self._spec.layers), self._spec.per_layer_width)
        total = normed.view(shape).add(looked_up.view(shape), alpha=self._table_scale)
        return total.mul_(0.5**0.5).transpose(0, 1).contiguous()


class PerLayerUpdate:
    """What a layer adds to the stream from its own input, which the stream gates. The caller norms it by `gain`."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self._ops = weights.backend
        self._activation = spec.activation
        name = f"layers.{index}"
        self._gate = Linear(weights, {f"{name}.per_layer_input_gate": spec.per_layer_width}, spec.hidden_size)
        self._project = Linear(weights, {f"{name}.per_layer_projection": spec.hidden_size}, spec.per_layer_width)
        self.gain = weights.gain(f"{name}.post_per_layer_input_norm", spec.hidden_size)

    def __call__(self, stream: Tensor, own_input: Tensor) -> Tensor:
        gated = self._ops.gated(self._gate(stream), self._activation, own_input)  # [rows, width]
        return self._project(gated)  # [rows, hidden]
