"""Gemma 4, in all its sizes. Its gains are plain, its scores are not scaled, and its values are normed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transom.description.spec import ExpertSizes, LayerSpec, ModelSpec
from transom.models.config import GLOBAL, LOCAL, Config
from transom.models.decoder import Decoder, DraftModel
from transom.models.family import DrafterSupport, Family, OwnChatFormat
from transom.models.gemma.config import (
    GemmaDefaults,
    gemma_layer,
    gemma_spec,
    local_or_global_rope,
    with_per_layer_embeddings,
    with_shared_caches,
)
from transom.models.gemma.drafter import Gemma4Drafter, match_layers
from transom.models.gemma.gguf_dialects import GEMMA4_GGUF
from transom.models.gemma.per_layer import PerLayerInputs, PerLayerUpdate
from transom.models.gemma.towers import AUDIO_MODULES, GEMMA4_TOWER, GEMMA4_UNIFIED_TOWER, VISION_MODULES
from transom.models.interface import Batch, LayerBatch, Weights
from transom.models.layers import Attention, Experts, GatedMLP, Linear, read_head_norms
from transom.models.rope import Rope, read_rope
from transom_kernels.geometry import HeadNorms

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = GemmaDefaults(
    vocab_size=262_144, trained_length=131_072, period=6, window=512, kv_heads=4, logit_softcap=None
)
# 12B has a model type of its own, with other defaults.
_UNIFIED_DEFAULTS = {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
}
_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
_DRAFTER_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")


class Gemma4Decoder(Decoder):
    """Layers on one residual stream. In E2B and E4B, each also takes an input of its own."""

    def __init__(self, spec: ModelSpec, weights: Weights, target_key_gains: Mapping[str, Tensor] | None = None) -> None:
        """A drafter reads its target's cache, so it needs the `key_gains` of the target's decoder."""
        norms = read_head_norms(spec, weights, values=True, key_gains=target_key_gains)
        self.key_gains = norms.key_gains
        self._layers = [Gemma4Layer(spec, index, weights, norms.layers[index]) for index in range(len(spec.layers))]
        super().__init__(spec, weights)
        self._next_gains = [layer.input_gain for layer in self._layers[1:]] + [self.final_gain]
        self._per_layer_inputs = PerLayerInputs(spec, weights) if spec.per_layer_width else None

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        own_inputs: Sequence[Tensor | None] = [None] * len(self._layers)
        if self._per_layer_inputs:
            own_inputs = self._per_layer_inputs(stream, batch)  # each [rows, per-layer width]
        normed = self.ops.norm(stream, self._layers[0].input_gain, self.spec.norm_eps)  # [rows, hidden]
        for index, layer in enumerate(self._layers):
            stream, normed = layer(stream, normed, own_inputs[index], batch.layers[index], self._next_gains[index])
        return normed  # [output rows, hidden]


class Gemma4Layer:
    """Attention, then an MLP with any experts beside it, then any per-layer update. Last, the stream is scaled.

    Each update is normed before it is added. As in any `DecoderLayer`, the stream travels with its norm.
    """

    def __init__(self, spec: ModelSpec, index: int, weights: Weights, norms: HeadNorms) -> None:
        self._ops = weights.backend
        self._eps = spec.norm_eps
        self._attention = Attention(spec, index, weights, norms=norms)
        self._mlp = GatedMLP(spec, index, weights)
        self._experts = _ExpertBranch(spec, index, weights) if spec.experts.total else None
        self._per_layer = PerLayerUpdate(spec, index, weights) if spec.per_layer_width else None
        name = f"layers.{index}"
        self.input_gain = weights.gain(f"{name}.input_layernorm", spec.hidden_size)
        self._after_attention = weights.gain(f"{name}.post_attention_layernorm", spec.hidden_size)
        self._before_mlp = weights.gain(f"{name}.pre_feedforward_layernorm", spec.hidden_size)
        self._after_mlp = weights.gain(f"{name}.post_feedforward_layernorm", spec.hidden_size)
        self._scale = weights.scalar(f"{name}.layer_scalar")

    def __call__(
        self, stream: Tensor, normed: Tensor, own_input: Tensor | None, batch: LayerBatch, next_gain: Tensor
    ) -> tuple[Tensor, Tensor]:
        ops = self._ops
        eps = self._eps
        update = self._attention(normed, batch)  # [rows, hidden] to [kept rows, hidden]
        stream = batch.keep_output_rows(stream)
        normed = ops.add_norm(stream, update, self._after_attention, self._before_mlp, eps)  # += norm(update)

        update = self._mlp(normed)
        if self._experts:
            update = self._experts(stream, dense=update)
        if self._per_layer is None or own_input is None:
            return stream, ops.add_norm(stream, update, self._after_mlp, next_gain, eps, self._scale)
        ops.add_norm(stream, update, self._after_mlp, next_gain, eps)

        update = self._per_layer(stream, own_input)
        return stream, ops.add_norm(stream, update, self._per_layer.gain, next_gain, eps, self._scale)


class _ExpertBranch:
    """The experts that run beside a layer's dense MLP. Each of the two has a norm of its own before they are summed."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self._ops = weights.backend
        self._eps = spec.norm_eps
        name = f"layers.{index}"
        hidden = spec.hidden_size
        self._router_gain = weights.tensor(f"{name}.router.scale", hidden) * hidden**-0.5
        self._router = Linear(weights, {f"{name}.router.proj": spec.experts.total}, hidden, exact=True)
        self._scales = weights.tensor(f"{name}.router.per_expert_scale", spec.experts.total)
        self._experts = Experts(spec, f"{name}.experts", weights, bias=False)
        self._before_experts = weights.gain(f"{name}.pre_feedforward_layernorm_2", hidden)
        self._after_experts = weights.gain(f"{name}.post_feedforward_layernorm_2", hidden)
        self._after_dense = weights.gain(f"{name}.post_feedforward_layernorm_1", hidden)

    def __call__(self, stream: Tensor, dense: Tensor) -> Tensor:
        ops = self._ops
        eps = self._eps
        scores = self._router(ops.norm(stream, self._router_gain, eps))  # [rows, experts]
        sparse = self._experts(ops.norm(stream, self._before_experts, eps), scores, self._scales)  # [rows, hidden]
        dense = ops.norm(dense, self._after_dense, eps)
        sparse = ops.norm(sparse, self._after_experts, eps)
        return ops.plain(dense.add_, sparse)


def _build_drafter(spec: ModelSpec, config: Config, weights: Weights, target: Decoder) -> DraftModel:
    assert isinstance(target, Gemma4Decoder)
    decoder = Gemma4Decoder(spec, weights, target.key_gains)
    return Gemma4Drafter(decoder, config, weights, target.spec.hidden_size)


def _describe(config: Config) -> ModelSpec:
    if "unified" in config.model_type:
        config = config.with_defaults(_UNIFIED_DEFAULTS)
    layer_types = [*config.layer_types(_DEFAULTS.period)[:-1], GLOBAL]  # transformers forces the last too
    layers = [_layer(config, index, layer_type) for index, layer_type in enumerate(layer_types)]
    spec = gemma_spec(config, _DEFAULTS, family="gemma4", layers=layers, attention_scale=1.0)
    is_drafter = config.model_type in _DRAFTER_TYPES
    spec = with_shared_caches(spec, len(layers) if is_drafter else config.count_or_zero("num_kv_shared_layers", 0))
    spec = with_per_layer_embeddings(spec, config)
    if config.flag("use_double_wide_mlp", False):
        sized_layers = zip(spec.mlp_sizes, spec.layers, strict=True)
        spec = replace(spec, mlp_sizes=tuple(2 * size if layer.shares_cache else size for size, layer in sized_layers))
    if config.flag("enable_moe_block", False):
        experts = ExpertSizes(
            total=config.count("num_experts"),
            chosen=config.count("top_k_experts"),
            width=config.count("moe_intermediate_size"),
        )
        spec = replace(spec, experts=experts)
    return spec


def _layer(config: Config, index: int, layer_type: str) -> LayerSpec:
    keys_are_values = layer_type == GLOBAL and config.flag("attention_k_eq_v", False)
    config = config.changed(_own_keys(config, index, layer_type, keys_are_values))
    layer = gemma_layer(config, _DEFAULTS, layer_type, _rope)
    if keys_are_values:
        turning_pairs = sum(1 for frequency in layer.frequencies if frequency)
        layer = replace(layer, kv=replace(layer.kv, rotated=2 * max(1, turning_pairs)))
    if layer_type == LOCAL and config.values.get("use_bidirectional_attention") == "vision":
        layer = replace(layer, bidirectional_spans=True)
    return layer


def _own_keys(config: Config, index: int, layer_type: str, keys_are_values: bool) -> Mapping[str, Any]:
    """The keys in which one layer differs. Newer configs list them by layer, and older ones for all global layers."""
    if "per_layer_config" in config.values:
        listed = Config(config.table("per_layer_config"))
        for key in listed.values:
            if str(key).lstrip("0") == str(index).lstrip("0"):  # the numbers may be padded with zeros
                return listed.table(key)
        return {}
    if layer_type == LOCAL:
        return {}
    keys = {"head_dim": config.count("global_head_dim", 512)}
    if keys_are_values and (kv_heads := config.values.get("num_global_key_value_heads")):
        keys["num_key_value_heads"] = kv_heads
    return keys


def _rope(config: Config, layer_type: str, width: int) -> Rope:
    """Global layers turn only some of their columns."""
    if layer_type == LOCAL:
        return local_or_global_rope(config, layer_type, width)
    table = Config(config.table("rope_parameters")).table(GLOBAL)
    return read_rope(config, table or _GLOBAL_ROPE, width, default_theta=1e6)


GEMMA4 = Family(
    name="gemma4",
    title="Gemma 4",
    other_model_types=("gemma4_unified", *_DRAFTER_TYPES),
    describe=_describe,
    build=Gemma4Decoder,
    stop_tokens=("<eos>", "<turn|>", "<|tool_response>"),
    needs_bos=True,
    chat_format=OwnChatFormat(template_sign="<|tool_call>", class_name="transom.frontend.formats.gemma:GemmaFormat"),
    vision_modules=VISION_MODULES,
    skipped_modules=AUDIO_MODULES,
    gguf=GEMMA4_GGUF,
    towers={"gemma4": GEMMA4_TOWER, "gemma4_unified": GEMMA4_UNIFIED_TOWER},
    drafter=DrafterSupport(model_types=_DRAFTER_TYPES, match_layers=match_layers, build=_build_drafter),
)
