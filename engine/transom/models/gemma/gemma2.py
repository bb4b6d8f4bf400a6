"""Gemma 2: local and global layers in turn, with soft-caps on scores and logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transom.description.spec import ModelSpec
from transom.models.config import Config
from transom.models.decoder import Decoder, SequentialDecoder
from transom.models.family import Family
from transom.models.gemma.config import GemmaDefaults, gemma_layer, gemma_spec, query_scale
from transom.models.gemma.gguf_dialects import GEMMA2_GGUF
from transom.models.interface import LayerBatch, Weights
from transom.models.layers import Attention, GatedMLP
from transom.models.rope import Rope, read_rope

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = GemmaDefaults(vocab_size=256_000, trained_length=8192, period=2, window=4096, kv_heads=4, logit_softcap=30)


class GemmaLayer:
    """A layer of Gemma 2 or 3: `x += norm(attention(norm(x)))`, then `x += norm(mlp(norm(x)))`."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights, attention: Attention) -> None:
        self._ops = weights.backend
        self._eps = spec.norm_eps
        self._attention = attention
        self._mlp = GatedMLP(spec, index, weights)
        name = f"layers.{index}"
        self.input_gain = weights.gain(f"{name}.input_layernorm", spec.hidden_size)
        self._after_attention = weights.gain(f"{name}.post_attention_layernorm", spec.hidden_size)
        self._before_mlp = weights.gain(f"{name}.pre_feedforward_layernorm", spec.hidden_size)
        self._after_mlp = weights.gain(f"{name}.post_feedforward_layernorm", spec.hidden_size)

    def __call__(self, stream: Tensor, normed: Tensor, batch: LayerBatch, next_gain: Tensor) -> tuple[Tensor, Tensor]:
        ops = self._ops
        update = self._attention(normed, batch)  # [rows, hidden] to [kept rows, hidden]
        stream = batch.keep_output_rows(stream)
        normed = ops.add_norm(stream, update, self._after_attention, self._before_mlp, self._eps)  # += norm(update)
        update = self._mlp(normed)
        normed = ops.add_norm(stream, update, self._after_mlp, next_gain, self._eps)
        return stream, normed


def _build(spec: ModelSpec, weights: Weights) -> Decoder:
    layers = [GemmaLayer(spec, index, weights, Attention(spec, index, weights)) for index in range(len(spec.layers))]
    return SequentialDecoder(spec, weights, layers)


def _describe(config: Config) -> ModelSpec:
    layers = [gemma_layer(config, _DEFAULTS, layer_type, _rope) for layer_type in config.layer_types(_DEFAULTS.period)]
    return gemma_spec(
        config,
        _DEFAULTS,
        family="gemma2",
        layers=layers,
        attention_scale=query_scale(config),
        attention_softcap=config.softcap("attn_logit_softcapping", 50),
    )


def _rope(config: Config, layer_type: str, width: int) -> Rope:
    """Both types of layer have the same."""
    return read_rope(config, config.rope_table, width, default_theta=1e4)


GEMMA2 = Family(
    name="gemma2",
    title="Gemma 2",
    describe=_describe,
    build=_build,
    stop_tokens=("<eos>", "<end_of_turn>"),
    needs_bos=True,
    gain_offset=1.0,
    gguf=GEMMA2_GGUF,
)
