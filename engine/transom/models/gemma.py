"""Gemma 2 and Gemma 3."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.description.spec import LayerSpec, ModelSpec
from transom.errors import StartupError
from transom.models.config import GLOBAL, LOCAL, Config, attention_layer
from transom.models.decoder import Decoder, Stack
from transom.models.family import Family
from transom.models.layers import Attention, Block, GatedMLP, head_norms
from transom.models.rope import Rope, read_rope

if TYPE_CHECKING:
    from transom.loading.weights import Weights


class Gemma2(Family):
    name = "gemma2"
    stop_tokens: tuple[str, ...] = ("<eos>", "<end_of_turn>")
    needs_bos = True
    gain_offset = 1.0
    # What a config may leave out.
    _vocab_size, _trained_length, _period, _window, _kv_heads = 256_000, 8192, 2, 4096, 4

    def describe(self, config: Config) -> ModelSpec:
        if config.values.get("use_bidirectional_attention") not in (None, False, "vision"):
            raise StartupError("This Gemma attends both ways, so it embeds text and cannot generate; choose another.")
        layers = tuple(self._layer(config, index, kind) for index, kind in enumerate(self._layer_types(config)))
        attention_softcap, logit_softcap = self._softcaps(config)
        return ModelSpec(
            family=self.name,
            layers=layers,
            vocab_size=config.count("vocab_size", self._vocab_size),
            hidden_size=config.count("hidden_size"),
            mlp_sizes=config.counts("intermediate_size", len(layers)),
            trained_length=config.count("max_position_embeddings", self._trained_length),
            activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
            norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_scale=self._attention_scale(config),
            tied_head=config.flag("tie_word_embeddings", True),
            attention_bias=config.flag("attention_bias", False),
            embedding_scale=config.count("hidden_size") ** 0.5,
            attention_softcap=attention_softcap,
            logit_softcap=logit_softcap,
        )

    def build(self, spec: ModelSpec, weights: Weights) -> Decoder:
        return Stack(spec, weights, self._block)

    def _block(self, spec: ModelSpec, index: int, weights: Weights) -> Block:
        attention = self._attention(spec, index, weights)
        return Block(spec, index, weights, attention, GatedMLP(spec, index, weights), norms_updates=True)

    def _attention(self, spec: ModelSpec, index: int, weights: Weights) -> Attention:
        return Attention(spec, index, weights)

    def _layer_types(self, config: Config) -> list[str]:
        return config.layer_types(self._period)

    def _layer(self, config: Config, index: int, kind: str) -> LayerSpec:
        heads, kv_heads = config.count("num_attention_heads", 8), config.count("num_key_value_heads", self._kv_heads)
        window = config.count("sliding_window", self._window) if kind == LOCAL else None
        width = config.count("head_dim", 256)
        return attention_layer(window, heads, kv_heads, self._rope(config, kind, width).frequencies, width)

    def _rope(self, config: Config, kind: str, width: int) -> Rope:
        return read_rope(config, config.rope_table, "rope_theta", 1e4, width)

    def _attention_scale(self, config: Config) -> float:
        return float(config.number("query_pre_attn_scalar", 256) ** -0.5)

    def _softcaps(self, config: Config) -> tuple[float | None, float | None]:
        return config.softcap("attn_logit_softcapping", 50), config.softcap("final_logit_softcapping", 30)


class Gemma3(Gemma2):
    """Norms on queries and keys replace the cap on scores, and each kind of layer has its own RoPE."""

    name = "gemma3"
    _vocab_size, _trained_length, _period = 262_208, 131_072, 6

    def _attention(self, spec: ModelSpec, index: int, weights: Weights) -> Attention:
        return Attention(spec, index, weights, head_norms(spec, index, weights, values=False))

    def _layer(self, config: Config, index: int, kind: str) -> LayerSpec:
        return replace(super()._layer(config, index, kind), bidirectional_spans=True)

    def _rope(self, config: Config, kind: str, width: int) -> Rope:
        table = Config(config.table("rope_parameters")).table(kind)
        if kind == GLOBAL:
            return read_rope(config, {**table, **config.table("rope_scaling")}, "rope_theta", 1e6, width)
        return read_rope(config, table, "rope_local_base_freq", 1e4, width)

    def _softcaps(self, config: Config) -> tuple[float | None, float | None]:
        return None, config.softcap("final_logit_softcapping", None)
