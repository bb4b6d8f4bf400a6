"""Ministral 8B, which is Llama with windows, and Ministral 3, whose queries grow with their position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from transom.description.spec import ModelSpec
from transom.models.config import LOCAL, Config
from transom.models.decoder import Decoder, SequentialDecoder
from transom.models.family import Family
from transom.models.interface import Weights
from transom.models.layers import Attention
from transom.models.llama import LlamaDefaults, LlamaLayer, build_llama, llama_spec

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Ministral3Spec(ModelSpec):
    """Adds how queries grow: with the logarithm of how many `original_length`s lie before them."""

    query_growth: float
    original_length: int

    def scale_queries(self, q: Tensor, position: Tensor) -> Tensor:
        growth = self.query_growth * (position // self.original_length).float().log1p()[:, None, None]  # [rows, 1, 1]
        return q.mul_(1 + growth)  # [rows, heads, width]


def _build_ministral3(spec: ModelSpec, weights: Weights) -> Decoder:
    assert isinstance(spec, Ministral3Spec)
    layers = []
    for index in range(len(spec.layers)):
        attention = Attention(spec, index, weights, scale_queries=spec.scale_queries)
        layers.append(LlamaLayer(spec, index, weights, attention))
    return SequentialDecoder(spec, weights, layers)


def _describe_ministral(config: Config) -> ModelSpec:
    defaults = LlamaDefaults(trained_length=131_072)
    return llama_spec(config, defaults, family="ministral", windows=_windows(config, default=4096))


def _describe_ministral3(config: Config) -> ModelSpec:
    defaults = LlamaDefaults(vocab_size=131_072, trained_length=262_144, norm_eps=1e-5)
    spec = llama_spec(config, defaults, family="ministral3", windows=_windows(config, default=None))
    rope = Config(config.rope_table)
    return Ministral3Spec(
        **vars(spec),
        query_growth=rope.get("llama_4_scaling_beta"),
        original_length=rope.count("original_max_position_embeddings"),
    )


def _windows(config: Config, default: int | None) -> list[int | None]:
    """Each layer's window. A `sliding_window` of null makes them all global."""
    windowed = config.values.get("sliding_window", default)
    window = config.count("sliding_window", default) if windowed else None
    return [window if layer_type == LOCAL else None for layer_type in config.layer_types(period=None)]


MINISTRAL = Family(
    name="ministral",
    title="Ministral",
    other_model_types=("mistral",),
    wrapper_types=("mistral3",),
    describe=_describe_ministral,
    build=build_llama,
    stop_tokens=("</s>",),
)
MINISTRAL3 = Family(
    name="ministral3",
    title="Ministral 3",
    describe=_describe_ministral3,
    build=_build_ministral3,
    stop_tokens=("</s>",),
)
