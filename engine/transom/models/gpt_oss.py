"""gpt-oss: attention with sinks, and experts in place of each MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from transom.description.spec import ExpertSizes, ModelSpec
from transom.models.config import LOCAL, Config
from transom.models.layers import Attention, Block, Experts, Linear
from transom.models.llama import Llama
from transom_kernels.geometry import Activation

if TYPE_CHECKING:
    from transom.loading.weights import Weights

_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    name = "gpt_oss"
    stop_tokens = ("<|return|>", "<|call|>", "<|endoftext|>")
    _vocab_size, _trained_length, _theta, _eps, _attention_bias = 201_088, 131_072, 1.5e5, 1e-5, True

    def describe(self, config: Config) -> ModelSpec:
        defaults = {"head_dim": 64, "num_key_value_heads": 8, "rope_parameters": _ROPE}
        spec = super().describe(config.changed({**defaults, **config.values}))
        limit = config.number("swiglu_limit", 7)
        return replace(
            spec,
            mlp_sizes=(0,) * len(spec.layers),
            experts=ExpertSizes(
                config.count("num_local_experts"), config.count("num_experts_per_tok", 4), spec.mlp_sizes[0]
            ),
            activation=Activation(config.number("swiglu_alpha", 1.702), limit=limit, up_offset=1),
        )

    def _block(self, spec: ModelSpec, index: int, weights: Weights) -> Block:
        name = f"layers.{index}"
        sinks = weights.vector({f"{name}.self_attn.sinks": spec.layers[index].query_heads}, unit=1)
        attention = Attention(spec, index, weights, sinks=sinks)
        router = Linear(weights, {f"{name}.mlp.router": spec.experts.total}, spec.hidden_size, bias=True, exact=True)
        experts = Experts(spec, f"{name}.mlp.experts", weights, bias=True)
        return Block(spec, index, weights, attention, lambda x: experts(x, router(x)))

    def _windows(self, config: Config) -> list[int | None]:
        return [config.count("sliding_window", 128) if kind == LOCAL else None for kind in config.layer_types(period=2)]
