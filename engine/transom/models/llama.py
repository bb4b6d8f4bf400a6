"""Llama, and the models that share its architecture, such as SmolLM2. Every layer is global."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from transom.description.spec import ModelSpec
from transom.models.config import Config, attention_layer
from transom.models.decoder import Decoder, SequentialDecoder
from transom.models.family import Family
from transom.models.gguf_dialect import GgufDialect, rope_scaling
from transom.models.interface import LayerBatch, Weights
from transom.models.layers import Attention, GatedMLP
from transom.models.rope import read_rope

if TYPE_CHECKING:
    from torch import Tensor


class LlamaLayer:
    """`x += attention(norm(x))`, then `x += mlp(norm(x))`."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights, attention: Attention) -> None:
        self._ops = weights.backend
        self._eps = spec.norm_eps
        self._attention = attention
        self._mlp = GatedMLP(spec, index, weights)
        self.input_gain = weights.gain(f"layers.{index}.input_layernorm", spec.hidden_size)
        self._before_mlp = weights.gain(f"layers.{index}.post_attention_layernorm", spec.hidden_size)

    def __call__(self, stream: Tensor, normed: Tensor, batch: LayerBatch, next_gain: Tensor) -> tuple[Tensor, Tensor]:
        update = self._attention(normed, batch)  # [rows, hidden] to [kept rows, hidden]
        stream = batch.keep_output_rows(stream)
        normed = self._ops.add_norm(stream, update, None, self._before_mlp, self._eps)  # stream += update
        update = self._mlp(normed)
        normed = self._ops.add_norm(stream, update, None, next_gain, self._eps)
        return stream, normed


def build_llama(spec: ModelSpec, weights: Weights) -> Decoder:
    layers = [LlamaLayer(spec, index, weights, Attention(spec, index, weights)) for index in range(len(spec.layers))]
    return SequentialDecoder(spec, weights, layers)


@dataclass(frozen=True, kw_only=True)
class LlamaDefaults:
    """What a config in Llama's spelling may leave out."""

    vocab_size: int = 32_000
    trained_length: int = 2048
    rope_theta: float = 1e4
    norm_eps: float = 1e-6
    attention_bias: bool = False


def llama_spec(
    config: Config, defaults: LlamaDefaults, *, family: str, windows: Sequence[int | None] | None = None
) -> ModelSpec:
    """Reads a config in Llama's spelling. `windows` has one for each layer; without it, all are global."""
    hidden = config.count("hidden_size")
    heads = config.count("num_attention_heads")
    width = config.count("head_dim", hidden // heads)
    kv_heads = config.count("num_key_value_heads", heads)
    rope = read_rope(config, config.rope_table, width, default_theta=defaults.rope_theta, yarn=True)
    layers = tuple(
        attention_layer(window=window, heads=heads, kv_heads=kv_heads, width=width, frequencies=rope.frequencies)
        for window in windows or [None] * config.count("num_hidden_layers")
    )
    return ModelSpec(
        family=family,
        layers=layers,
        vocab_size=config.count("vocab_size", defaults.vocab_size),
        hidden_size=hidden,
        mlp_sizes=config.counts("intermediate_size", len(layers)),
        trained_length=config.count("max_position_embeddings", defaults.trained_length),
        activation=config.activation("hidden_act", "silu"),
        norm_eps=config.number("rms_norm_eps", defaults.norm_eps),
        attention_scale=width**-0.5 * rope.score_scale,
        tied_head=config.flag("tie_word_embeddings", False),
        attention_bias=config.flag("attention_bias", defaults.attention_bias),
        mlp_bias=config.flag("mlp_bias", False),
    )


def _describe(config: Config) -> ModelSpec:
    return llama_spec(config, LlamaDefaults(), family="llama")


LLAMA = Family(
    name="llama",
    title="Llama",
    describe=_describe,
    build=build_llama,
    stop_tokens=("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
    gguf=GgufDialect(
        restate=rope_scaling,
        tensor_names={"ffn_norm": "post_attention_layernorm"},
        interleaves_rope_pairs=True,
        adds_space_prefix=True,
    ),
)
