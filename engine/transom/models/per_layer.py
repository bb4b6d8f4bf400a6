"""What Gemma 3n and Gemma 4 share: per-layer embeddings, and layers that read another's cache."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.description.spec import ModelSpec
from transom.errors import StartupError
from transom.models.config import Config
from transom.models.gemma import Gemma3
from transom.models.layers import Attention, Linear, head_norms

if TYPE_CHECKING:
    from torch import Tensor

    from transom.loading.weights import Weights
    from transom.runner.batch import Batch


class PerLayerGemma(Gemma3):
    """Gains are plain, scores are not scaled, and values are normed."""

    gain_offset = 0.0
    _window = 512

    def _with_sharing(self, config: Config, shared: int, per_layer_width: int) -> ModelSpec:
        """The arguments are defaults."""
        spec = Gemma3.describe(self, config)
        owners = len(spec.layers) - config.amount("num_kv_shared_layers", shared)
        last_of_kind = {layer.cache.name: layer.kv for layer in spec.layers[: max(0, owners)]}
        if owners and any(last_of_kind.get(layer.cache.name) != layer.kv for layer in spec.layers[owners:]):
            raise StartupError("The model's num_kv_shared_layers leaves a layer with no cache of its kind to read.")
        width = config.amount("hidden_size_per_layer_input", per_layer_width)
        return replace(
            spec,
            layers=tuple(replace(layer, shares_cache=index >= owners) for index, layer in enumerate(spec.layers)),
            per_layer_width=width,
            per_layer_vocab_size=width and config.count("vocab_size_per_layer_input", 262_144),
        )

    def _attention(self, spec: ModelSpec, index: int, weights: Weights) -> Attention:
        return Attention(spec, index, weights, head_norms(spec, index, weights, values=True))

    def _attention_scale(self, config: Config) -> float:
        return 1.0


class PerLayerInputs:
    """A vector for each layer, from the token's own row of a table and from its embedding."""

    def __init__(self, spec: ModelSpec, weights: Weights) -> None:
        self._ops, self._spec, width = weights.backend, spec, spec.per_layer_width * len(spec.layers)
        self._look_up = weights.lookup("embed_tokens_per_layer.weight", spec.per_layer_vocab_size, width)
        self._project = Linear(weights, {"per_layer_model_projection": width}, spec.hidden_size)
        self._gain = weights.gain("per_layer_projection_norm", spec.per_layer_width)
        self._table_scale = weights.rounded(spec.per_layer_width**0.5)

    def __call__(self, stream: Tensor, batch: Batch) -> list[Tensor]:
        ops, spec, tokens = self._ops, self._spec, batch.tokens
        shape = (len(tokens), len(spec.layers), spec.per_layer_width)
        rows = self._look_up(ops.plain(lambda: tokens * (tokens < spec.per_layer_vocab_size)))
        # Dividing by the root of the hidden size before a norm only changes its epsilon.
        normed = ops.norm(self._project(stream).view(-1, shape[2]), self._gain, spec.norm_eps * spec.hidden_size)

        def combine() -> Tensor:
            return (
                normed.view(shape)
                .add(rows.view(shape), alpha=self._table_scale)
                .mul_(0.5**0.5)
                .transpose(0, 1)
                .contiguous()
            )

        return batch.per_layer_rows(ops.plain(combine))


class PerLayerUpdate:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self._ops, self._activation = weights.backend, spec.activation
        name, hidden, width = f"layers.{index}", spec.hidden_size, spec.per_layer_width
        self._gate = Linear(weights, {f"{name}.per_layer_input_gate": width}, hidden)
        self._project = Linear(weights, {f"{name}.per_layer_projection": hidden}, width)
        self.gain = weights.gain(f"{name}.post_per_layer_input_norm", hidden)

    def __call__(self, x: Tensor, own_input: Tensor) -> Tensor:
        """Before its norm."""
        return self._project(self._ops.gated(self._gate(x), self._activation, own_input))
