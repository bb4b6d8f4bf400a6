"""Sizes from any config, so that a model can be planned even if it cannot be served."""

from collections.abc import Mapping
from typing import Any

from transom.description.spec import LayerSpec, ModelSizes
from transom.errors import StartupError
from transom.loading.safetensors.quantisation import read_quantisation
from transom.models.config import GLOBAL, LOCAL, Config
from transom.models.registry import describe, find_family
from transom_kernels.geometry import KVShape

_SPELLINGS = {
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_positions": "max_position_embeddings",
    "num_experts": "num_local_experts",
    "n_routed_experts": "num_local_experts",
    "linear_num_value_heads": "linear_num_heads",
    "linear_value_head_dim": "linear_head_dim",
}
_CHUNKED = "chunked_attention"
_LINEAR = "linear_attention"


def sizes_and_obstacle(values: Mapping[str, Any]) -> tuple[ModelSizes, str | None]:
    """A model's sizes, and the reason that it cannot be served, if there is one."""
    try:
        read_quantisation(values)
        return describe(values), None
    except StartupError as error:
        obstacle = str(error).partition(";")[0].rstrip(".") + "."
    # A family knows defaults that its configs leave out, such as which layers are local.
    return describe(_without_extras(values)) if find_family(values.get("model_type")) else _outline(values), obstacle


def _without_extras(values: Mapping[str, Any]) -> dict[str, Any]:
    """Drop what can stop a model from being served but changes no size."""
    kept = {key: value for key, value in values.items() if not key.startswith(("rope_", "partial_rotary"))}
    return kept | {"text_config": _without_extras(kept["text_config"])} if kept.get("text_config") else kept


def _outline(values: Mapping[str, Any]) -> ModelSizes:
    text = Config(values).table("text_config") or values
    config = Config({_SPELLINGS.get(key, key): value for key, value in text.items() if value is not None})
    layer_types = _layer_types(config)
    hidden = config.count("hidden_size")
    layers = tuple(_layer(config, layer_type) for layer_type in layer_types if layer_type != _LINEAR)
    if not layers:
        raise StartupError("This model has no attention layers, and so no cache to plan.")
    mlp_size, mlp_parameters = _mlps(config, len(layer_types))
    idle_mlp_parameters = mlp_parameters - 3 * hidden * mlp_size * len(layers)
    linear_parameters = 0
    state_bytes = 0
    if linear_layers := layer_types.count(_LINEAR):
        linear_heads = linear_layers * config.count("linear_num_heads")
        linear_width = config.count("linear_head_dim")
        linear_parameters = 4 * hidden * linear_heads * linear_width
        state_bytes = 4 * linear_heads * linear_width**2
    return ModelSizes(
        layers=layers,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_sizes=(mlp_size,) * len(layers),
        trained_length=config.count("max_position_embeddings"),
        tied_head=config.flag("tie_word_embeddings", Config(values).flag("tie_word_embeddings", True)),
        other_parameters=idle_mlp_parameters + linear_parameters,
        state_bytes=state_bytes,
    )


def _layer_types(config: Config) -> list[str]:
    values = config.values
    count = config.count("num_hidden_layers")
    if listed := values.get("layer_types"):
        if unknown := set(map(str, listed)) - {LOCAL, GLOBAL, _CHUNKED, _LINEAR}:
            raise StartupError(f"Layers of type {min(unknown)!r} cannot be planned.")
        return list(listed)
    if hybrid := [key for key in values if "mamba" in key or "linear_attn" in key or "hybrid" in key]:
        raise StartupError(f"This config has {hybrid[0]} but no layer_types, so its layers cannot be planned.")

    def between_global_layers(layer_type: str, period: int) -> list[str]:
        return [layer_type if (index + 1) % period else GLOBAL for index in range(count)]

    if "full_attention_interval" in values:
        return between_global_layers(_LINEAR, config.count("full_attention_interval"))
    if "attention_chunk_size" in values:
        return between_global_layers(_CHUNKED, config.count("no_rope_layer_interval", 4))
    if "sliding_window" in values and config.flag("use_sliding_window", True):
        return between_global_layers(LOCAL, config.count("sliding_window_pattern", count + 1))
    return [GLOBAL] * count


def _layer(config: Config, layer_type: str) -> LayerSpec:
    heads = config.count("num_attention_heads")
    width = config.count("head_dim", config.count("hidden_size") // heads)
    if "kv_lora_rank" in config.values:  # latent attention caches one narrow vector for all heads
        return LayerSpec(None, heads, KVShape(1, config.count("qk_rope_head_dim"), config.count("kv_lora_rank")))
    kv = KVShape(1 if config.flag("multi_query", False) else config.count("num_key_value_heads", heads), width, width)
    if layer_type == GLOBAL:
        return LayerSpec(None, heads, kv)
    # A chunk is planned as a window, which is what it holds at its fullest.
    return LayerSpec(config.count("sliding_window" if layer_type == LOCAL else "attention_chunk_size"), heads, kv)


def _mlps(config: Config, layers: int) -> tuple[int, int]:
    """The width that one token passes through, and the parameters of all MLPs and experts."""
    values = config.values
    hidden = config.count("hidden_size")
    widths = values.get("intermediate_size")
    # With no width given, it is GPT-2's two matrices of four times the hidden size, restated as three.
    dense = max(widths) if isinstance(widths, list) else config.count("intermediate_size", 8 * hidden // 3)
    if not (experts := values.get("num_local_experts")):
        return dense, 3 * hidden * dense * layers
    expert = config.count("moe_intermediate_size", dense)
    beside = dense if "intermediate_size_mlp" in values else 0
    beside += expert * values.get("n_shared_experts", 0)
    plain = values.get("mlp_layer_types", []).count("dense") or values.get("first_k_dense_replace", 0)
    active = beside + expert * values.get("num_experts_per_tok", 1)
    return active, 3 * hidden * (plain * dense + (layers - plain) * (beside + experts * expert))
