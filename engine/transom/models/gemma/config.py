"""Reading the configs of Gemma, whose generations spell most keys alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from transom.description.spec import LayerSpec, ModelSpec
from transom.errors import StartupError
from transom.models.config import GLOBAL, LOCAL, Config, attention_layer
from transom.models.rope import Rope, read_rope


@dataclass(frozen=True, kw_only=True)
class GemmaDefaults:
    """What a Gemma's config may leave out."""

    vocab_size: int
    trained_length: int
    period: int  # the last layer of each is global
    window: int
    kv_heads: int
    logit_softcap: float | None


def gemma_layer(
    config: Config, defaults: GemmaDefaults, layer_type: str, rope: Callable[[Config, str, int], Rope]
) -> LayerSpec:
    """One layer's attention. `rope` is called with the config, the layer's type and the width of its heads."""
    width = config.count("head_dim", 256)
    return attention_layer(
        window=config.count("sliding_window", defaults.window) if layer_type == LOCAL else None,
        heads=config.count("num_attention_heads", 8),
        kv_heads=config.count("num_key_value_heads", defaults.kv_heads),
        width=width,
        frequencies=rope(config, layer_type, width).frequencies,
    )


def gemma_spec(
    config: Config,
    defaults: GemmaDefaults,
    *,
    family: str,
    layers: Sequence[LayerSpec],
    attention_scale: float,
    attention_softcap: float | None = None,
) -> ModelSpec:
    if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise StartupError("This Gemma attends both ways, so it embeds text and cannot generate; choose another.")
    hidden = config.count("hidden_size")
    return ModelSpec(
        family=family,
        layers=tuple(layers),
        vocab_size=config.count("vocab_size", defaults.vocab_size),
        hidden_size=hidden,
        mlp_sizes=config.counts("intermediate_size", len(layers)),
        trained_length=config.count("max_position_embeddings", defaults.trained_length),
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        attention_scale=attention_scale,
        tied_head=config.flag("tie_word_embeddings", True),
        attention_bias=config.flag("attention_bias", False),
        embedding_scale=hidden**0.5,
        attention_softcap=attention_softcap,
        logit_softcap=config.softcap("final_logit_softcapping", defaults.logit_softcap),
    )


def query_scale(config: Config) -> float:
    """What Gemma 2 and 3 multiply their scores by."""
    return float(config.number("query_pre_attn_scalar", 256) ** -0.5)


def local_or_global_rope(config: Config, layer_type: str, width: int) -> Rope:
    """From Gemma 3 on, each type of layer has its own RoPE. An older config's `rope_scaling` is the global layers'."""
    table = Config(config.table("rope_parameters")).table(layer_type)
    if layer_type == GLOBAL:
        return read_rope(config, {**table, **config.table("rope_scaling")}, width, default_theta=1e6)
    return read_rope(config, table, width, default_theta=1e4, theta_key="rope_local_base_freq")


def with_shared_caches(spec: ModelSpec, shared: int) -> ModelSpec:
    """The last `shared` layers read the cache of the last layer of their kind that owns one."""
    owners = len(spec.layers) - shared
    last_of_kind = {layer.cache.name: layer.kv for layer in spec.layers[: max(0, owners)]}
    # A drafter has no owners at all: they are its target's.
    if owners and any(last_of_kind.get(layer.cache.name) != layer.kv for layer in spec.layers[owners:]):
        raise StartupError("The model's num_kv_shared_layers leaves a layer with no cache of its kind to read.")
    layers = tuple(replace(layer, shares_cache=index >= owners) for index, layer in enumerate(spec.layers))
    return replace(spec, layers=layers)


def with_per_layer_embeddings(spec: ModelSpec, config: Config) -> ModelSpec:
    width = config.count_or_zero("hidden_size_per_layer_input", 256)
    if not width:
        return spec
    vocab_size = config.count("vocab_size_per_layer_input", 262_144)
    return replace(spec, per_layer_width=width, per_layer_vocab_size=vocab_size)
