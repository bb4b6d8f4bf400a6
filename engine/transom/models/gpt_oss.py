"""gpt-oss: attention with sinks, and experts in place of each MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.description.spec import ExpertSizes, ModelSpec
from transom.models.config import LOCAL, Config
from transom.models.decoder import Decoder, SequentialDecoder
from transom.models.family import ExpertLayout, Family, OwnChatFormat
from transom.models.interface import LayerBatch, Weights
from transom.models.layers import Attention, Experts, Linear
from transom.models.llama import LlamaDefaults, llama_spec
from transom_kernels.geometry import Activation

if TYPE_CHECKING:
    from torch import Tensor

_DEFAULTS = LlamaDefaults(
    vocab_size=201_088, trained_length=131_072, rope_theta=1.5e5, norm_eps=1e-5, attention_bias=True
)
_OTHER_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
}


class GptOssLayer:
    """`x += attention(norm(x))`, then `x += experts(norm(x))`."""

    def __init__(self, spec: ModelSpec, index: int, weights: Weights) -> None:
        self._ops = weights.backend
        self._eps = spec.norm_eps
        name = f"layers.{index}"
        hidden = spec.hidden_size
        sinks = weights.vector({f"{name}.self_attn.sinks": spec.layers[index].query_heads}, unit=1)
        self._attention = Attention(spec, index, weights, sinks=sinks)
        self._router = Linear(weights, {f"{name}.mlp.router": spec.experts.total}, hidden, bias=True, exact=True)
        self._experts = Experts(spec, f"{name}.mlp.experts", weights, bias=True)
        self.input_gain = weights.gain(f"{name}.input_layernorm", hidden)
        self._before_experts = weights.gain(f"{name}.post_attention_layernorm", hidden)

    def __call__(self, stream: Tensor, normed: Tensor, batch: LayerBatch, next_gain: Tensor) -> tuple[Tensor, Tensor]:
        update = self._attention(normed, batch)  # [rows, hidden] to [kept rows, hidden]
        stream = batch.keep_output_rows(stream)
        normed = self._ops.add_norm(stream, update, None, self._before_experts, self._eps)  # stream += update
        scores = self._router(normed)  # [kept rows, experts]
        update = self._experts(normed, scores)
        normed = self._ops.add_norm(stream, update, None, next_gain, self._eps)
        return stream, normed


def _build(spec: ModelSpec, weights: Weights) -> Decoder:
    return SequentialDecoder(spec, weights, [GptOssLayer(spec, index, weights) for index in range(len(spec.layers))])


def _describe(config: Config) -> ModelSpec:
    config = config.with_defaults(_OTHER_DEFAULTS)
    windows = [
        config.count("sliding_window", 128) if layer_type == LOCAL else None
        for layer_type in config.layer_types(period=2)
    ]
    spec = llama_spec(config, _DEFAULTS, family="gpt_oss", windows=windows)
    experts = ExpertSizes(
        total=config.count("num_local_experts"),
        chosen=config.count("num_experts_per_tok", 4),
        width=spec.mlp_sizes[0],
    )
    activation = Activation(
        linear=config.number("swiglu_alpha", 1.702), limit=config.number("swiglu_limit", 7), up_offset=1
    )
    return replace(spec, mlp_sizes=(0,) * len(spec.layers), experts=experts, activation=activation)


GPT_OSS = Family(
    name="gpt_oss",
    title="gpt-oss",
    describe=_describe,
    build=_build,
    stop_tokens=("<|return|>", "<|call|>", "<|endoftext|>"),
    chat_format=OwnChatFormat(
        template_sign="<|channel|>commentary", class_name="transom.frontend.formats.harmony:HarmonyFormat"
    ),
    expert_layout=ExpertLayout.INTERLEAVED,
)
