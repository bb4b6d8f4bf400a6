"""Gemma 4, in all its sizes. Its drafters are described here too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from transom.description.spec import ExpertSizes, LayerSpec, ModelSpec
from transom.models.config import GLOBAL, LOCAL, Config
from transom.models.decoder import BlockMaker, Decoder, Stack
from transom.models.layers import Attention, Block, Experts, GatedMLP, Linear
from transom.models.per_layer import PerLayerGemma, PerLayerInputs, PerLayerUpdate
from transom.models.rope import Rope, read_rope

if TYPE_CHECKING:
    from torch import Tensor

    from transom.loading.weights import Weights
    from transom.runner.batch import Batch

_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
# 12B has a model type of its own, with other defaults.
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
}


class Gemma4(PerLayerGemma):
    name = "gemma4"
    other_model_types = ("gemma4_unified", "gemma4_assistant", "gemma4_unified_assistant")
    stop_tokens = ("<eos>", "<turn|>", "<|tool_response>")
    _vocab_size = 262_144

    def describe(self, config: Config) -> ModelSpec:
        if "unified" in config.model_type:
            config = config.changed({**_UNIFIED_DEFAULTS, **config.values})
        if "assistant" in config.model_type:
            config = config.changed({"num_kv_shared_layers": config.count("num_hidden_layers")})
        spec = self._with_sharing(config, shared=0, per_layer_width=256)
        if config.flag("use_double_wide_mlp", False):
            widths = (size * (1 + layer.shares_cache) for size, layer in zip(spec.mlp_sizes, spec.layers, strict=True))
            spec = replace(spec, mlp_sizes=tuple(widths))
        if config.flag("enable_moe_block", False):
            sizes = (config.count(key) for key in ("num_experts", "top_k_experts", "moe_intermediate_size"))
            spec = replace(spec, experts=ExpertSizes(*sizes))
        return spec

    def build(self, spec: ModelSpec, weights: Weights) -> Decoder:
        return (_PerLayerStack if spec.per_layer_width else Stack)(spec, weights, self._block)

    def _block(self, spec: ModelSpec, index: int, weights: Weights) -> Block:
        return _Block(spec, index, weights, self._attention(spec, index, weights))

    def _layer_types(self, config: Config) -> list[str]:
        return [*super()._layer_types(config)[:-1], GLOBAL]  # transformers forces this too

    def _layer(self, config: Config, index: int, kind: str) -> LayerSpec:
        keys_are_values = kind == GLOBAL and config.flag("attention_k_eq_v", False)
        if "per_layer_config" in config.values:
            listed = config.table("per_layer_config")
            own = next((Config(listed).table(key) for key in listed if str(key).lstrip("0") == f"{index or ''}"), {})
            config = config.changed(own)
        elif kind == GLOBAL:
            config = config.changed({"head_dim": config.count("global_head_dim", 512)})
            if keys_are_values and (heads := config.values.get("num_global_key_value_heads")):
                config = config.changed({"num_key_value_heads": heads})
        layer = super()._layer(config, index, kind)
        rotated = 2 * max(1, sum(map(bool, layer.frequencies))) if keys_are_values else 0
        two_way = kind == LOCAL and config.values.get("use_bidirectional_attention") == "vision"
        return replace(layer, kv=replace(layer.kv, rotated=rotated), bidirectional_spans=two_way)

    def _rope(self, config: Config, kind: str, width: int) -> Rope:
        table = Config(config.table("rope_parameters")).table(kind)
        if kind == GLOBAL:
            return read_rope(config, table or _GLOBAL_ROPE, "rope_theta", 1e6, width)
        return read_rope(config, table, "rope_local_base_freq", 1e4, width)


class _PerLayerStack(Stack):
    def __init__(self, spec: ModelSpec, weights: Weights, block: BlockMaker) -> None:
        super().__init__(spec, weights, block)
        self._inputs = PerLayerInputs(spec, weights)

    def layer_inputs(self, stream: Tensor, batch: Batch) -> Sequence[Tensor]:
        return self._inputs(stream, batch)


class _Block(Block):
    """Experts may run beside the MLP, a per-layer update may follow, and then the whole stream is scaled."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights, attention: Attention) -> None:
        super().__init__(spec, index, weights, attention, GatedMLP(spec, index, weights), norms_updates=True)
        self._experts = _ExpertBranch(spec, index, weights) if spec.experts.total else None
        self._per_layer = PerLayerUpdate(spec, index, weights) if spec.per_layer_width else None
        self._scale = weights.scalar(f"layers.{index}.layer_scalar")

    def feed_forward(self, stream: Tensor, normed: Tensor, own_input: Tensor | None, next_gain: Tensor) -> Tensor:
        update, gain = self.mlp(normed), self.after_mlp
        if self._experts:
            update = self._experts(stream, update)
        if self._per_layer and own_input is not None:
            self.ops.add_norm(stream, update, gain, next_gain, self.eps)
            update, gain = self._per_layer(stream, own_input), self._per_layer.gain
        return self.ops.add_norm(stream, update, gain, next_gain, self.eps, self._scale)


class _ExpertBranch:
    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self._ops, self._eps, name, hidden = weights.backend, spec.norm_eps, f"layers.{index}", spec.hidden_size
        self._router_gain = weights.tensor(f"{name}.router.scale", hidden) * hidden**-0.5
        self._router = Linear(weights, {f"{name}.router.proj": spec.experts.total}, hidden, exact=True)
        self._scales = weights.tensor(f"{name}.router.per_expert_scale", spec.experts.total)
        self._experts = Experts(spec, f"{name}.experts", weights, bias=False)
        norms = ("pre_feedforward_layernorm_2", "post_feedforward_layernorm_2", "post_feedforward_layernorm_1")
        self._before, self._after, self._after_dense = (weights.gain(f"{name}.{norm}", hidden) for norm in norms)

    def __call__(self, stream: Tensor, dense: Tensor) -> Tensor:
        """The sum of both branches."""
        ops, eps = self._ops, self._eps
        scores = self._router(ops.norm(stream, self._router_gain, eps))
        sparse = self._experts(ops.norm(stream, self._before, eps), scores, self._scales)
        return ops.plain(ops.norm(dense, self._after_dense, eps).add_, ops.norm(sparse, self._after, eps))
