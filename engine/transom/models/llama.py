"""Llama, and the models that share its architecture, such as SmolLM2. Every layer is global."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transom.description.spec import ModelSpec
from transom.models.config import Config, attention_layer
from transom.models.decoder import Decoder, Stack
from transom.models.family import Family
from transom.models.layers import Attention, Block, GatedMLP
from transom.models.rope import read_rope

if TYPE_CHECKING:
    from transom.loading.weights import Weights


class Llama(Family):
    name = "llama"
    stop_tokens: tuple[str, ...] = ("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>")
    # What a config may leave out.
    _vocab_size, _trained_length, _theta, _eps, _attention_bias = 32_000, 2048, 1e4, 1e-6, False

    def describe(self, config: Config) -> ModelSpec:
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        width, kv_heads = config.count("head_dim", hidden // heads), config.count("num_key_value_heads", heads)
        rope = read_rope(config, config.rope_table, "rope_theta", self._theta, width, yarn=True)
        layers = tuple(attention_layer(w, heads, kv_heads, rope.frequencies, width) for w in self._windows(config))
        return ModelSpec(
            family=self.name,
            layers=layers,
            vocab_size=config.count("vocab_size", self._vocab_size),
            hidden_size=hidden,
            mlp_sizes=config.counts("intermediate_size", len(layers)),
            trained_length=config.count("max_position_embeddings", self._trained_length),
            activation=config.activation("hidden_act", "silu"),
            norm_eps=config.number("rms_norm_eps", self._eps),
            attention_scale=width**-0.5 * rope.score_scale,
            tied_head=config.flag("tie_word_embeddings", False),
            attention_bias=config.flag("attention_bias", self._attention_bias),
            mlp_bias=config.flag("mlp_bias", False),
        )

    def build(self, spec: ModelSpec, weights: Weights) -> Decoder:
        return Stack(spec, weights, self._block)

    def _block(self, spec: ModelSpec, index: int, weights: Weights) -> Block:
        return Block(spec, index, weights, Attention(spec, index, weights), GatedMLP(spec, index, weights))

    def _windows(self, config: Config) -> list[int | None]:
        return [None] * config.count("num_hidden_layers")
