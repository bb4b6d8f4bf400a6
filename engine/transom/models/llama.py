"""Llama, and the models that share its architecture, such as SmolLM2. Every layer is global."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transom.models.config import Config, attention_layer
from transom.models.family import Family
from transom.models.layers import Attention, Block, GatedMLP
from transom.models.spec import ModelSpec

if TYPE_CHECKING:
    from transom.loading.weights import Weights


class Llama(Family):
    name = "llama"
    stop_tokens = ("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>")

    def describe(self, config: Config) -> ModelSpec:
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        width = config.count("head_dim", hidden // heads)
        rope = config.table("rope_scaling") or config.table("rope_parameters")
        frequencies = config.frequencies(rope, "rope_theta", 1e4, width)
        layer = attention_layer(None, heads, config.count("num_key_value_heads", heads), frequencies, width)
        return ModelSpec(
            family=self.name,
            layers=(layer,) * config.count("num_hidden_layers"),
            vocab_size=config.count("vocab_size", 32_000),
            hidden_size=hidden,
            mlp_size=config.count("intermediate_size"),
            trained_length=config.count("max_position_embeddings", 2048),
            activation=config.activation("hidden_act", "silu"),
            norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_scale=width**-0.5,
            tied_head=config.flag("tie_word_embeddings", False),
            attention_bias=config.flag("attention_bias", False),
            mlp_bias=config.flag("mlp_bias", False),
        )

    def block(self, spec: ModelSpec, index: int, weights: Weights) -> Block:
        return Block(
            weights.backend,
            index,
            spec.norm_eps,
            Attention(spec, index, weights),
            GatedMLP(spec, index, weights),
            before_attention=self.gain(spec, weights, f"layers.{index}.input_layernorm"),
            before_mlp=self.gain(spec, weights, f"layers.{index}.post_attention_layernorm"),
        )
