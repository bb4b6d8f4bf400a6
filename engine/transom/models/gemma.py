"""Gemma 2 and Gemma 3."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transom.errors import StartupError
from transom.models.config import Config, attention_layer
from transom.models.family import Family
from transom.models.layers import Attention, Block, GatedMLP
from transom.models.spec import ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

    from transom.loading.weights import Weights

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"


class Gemma2(Family):
    name = "gemma2"
    stop_tokens = ("<eos>", "<end_of_turn>")
    needs_bos = True
    gain_offset = 1.0
    _vocab_size, _trained_length, _period = 256_000, 8192, 2

    def describe(self, config: Config) -> ModelSpec:
        if config.values.get("use_bidirectional_attention"):
            raise StartupError("This Gemma attends both ways, so it embeds text and cannot generate; choose another.")
        heads, kv_heads = config.count("num_attention_heads", 8), config.count("num_key_value_heads", 4)
        width, hidden = config.count("head_dim", 256), config.count("hidden_size")
        windows = {_LOCAL: config.count("sliding_window", 4096), _GLOBAL: None}
        layers = {
            kind: attention_layer(window, heads, kv_heads, self._frequencies(config, kind, width), width)
            for kind, window in windows.items()
        }
        attention_softcap, logit_softcap = self._softcaps(config)
        return ModelSpec(
            family=self.name,
            layers=tuple(layers[kind] for kind in self._layer_types(config)),
            vocab_size=config.count("vocab_size", self._vocab_size),
            hidden_size=hidden,
            mlp_size=config.count("intermediate_size"),
            trained_length=config.count("max_position_embeddings", self._trained_length),
            activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
            norm_eps=config.number("rms_norm_eps", 1e-6),
            attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            tied_head=config.flag("tie_word_embeddings", True),
            attention_bias=config.flag("attention_bias", False),
            embedding_scale=hidden**0.5,
            attention_softcap=attention_softcap,
            logit_softcap=logit_softcap,
        )

    def block(self, spec: ModelSpec, index: int, weights: Weights) -> Block:
        return Block(
            weights.backend,
            index,
            spec.norm_eps,
            Attention(spec, index, weights, self._qk_gains(spec, index, weights)),
            GatedMLP(spec, index, weights),
            before_attention=self.gain(spec, weights, f"layers.{index}.input_layernorm"),
            after_attention=self.gain(spec, weights, f"layers.{index}.post_attention_layernorm"),
            before_mlp=self.gain(spec, weights, f"layers.{index}.pre_feedforward_layernorm"),
            after_mlp=self.gain(spec, weights, f"layers.{index}.post_feedforward_layernorm"),
        )

    def _layer_types(self, config: Config) -> list[str]:
        count, types = config.count("num_hidden_layers"), config.values.get("layer_types")
        if types is None:
            period = config.count("sliding_window_pattern", self._period)
            return [_LOCAL if (index + 1) % period else _GLOBAL for index in range(count)]
        if not isinstance(types, list) or len(types) != count or any(kind not in (_LOCAL, _GLOBAL) for kind in types):
            raise StartupError(f"The model's layer_types must list {_LOCAL} or {_GLOBAL} for each of {count} layers.")
        return types

    def _frequencies(self, config: Config, kind: str, width: int) -> tuple[float, ...]:
        return config.frequencies(
            config.table("rope_scaling") or config.table("rope_parameters"), "rope_theta", 1e4, width
        )

    def _softcaps(self, config: Config) -> tuple[float | None, float | None]:
        return config.softcap("attn_logit_softcapping", 50), config.softcap("final_logit_softcapping", 30)

    def _qk_gains(self, spec: ModelSpec, index: int, weights: Weights) -> Tensor | None:
        return None


class Gemma3(Gemma2):
    """Norms on queries and keys replace the cap on scores, and each kind of layer has its own RoPE."""

    name = "gemma3"
    _vocab_size, _trained_length, _period = 262_208, 131_072, 6

    def _frequencies(self, config: Config, kind: str, width: int) -> tuple[float, ...]:
        rope = Config(config.table("rope_parameters")).table(kind)
        if kind == _LOCAL:
            return config.frequencies(rope, "rope_local_base_freq", 1e4, width)
        return config.frequencies({**rope, **config.table("rope_scaling")}, "rope_theta", 1e6, width)

    def _softcaps(self, config: Config) -> tuple[float | None, float | None]:
        return None, config.softcap("final_logit_softcapping", None)

    def _qk_gains(self, spec: ModelSpec, index: int, weights: Weights) -> Tensor | None:
        names = [f"layers.{index}.self_attn.{norm}" for norm in ("q_norm", "k_norm")]
        return weights.gains(names, spec.layers[index].kv.key_width, self.gain_offset)
