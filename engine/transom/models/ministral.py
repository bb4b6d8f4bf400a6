"""Ministral 8B, which is Llama with windows, and Ministral 3, whose queries grow with their position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from transom.description.spec import ModelSpec
from transom.models.config import LOCAL, Config
from transom.models.layers import Attention, Block, GatedMLP
from transom.models.llama import Llama

if TYPE_CHECKING:
    from torch import Tensor

    from transom.loading.weights import Weights


class Ministral(Llama):
    name = "ministral"
    other_model_types: tuple[str, ...] = ("mistral",)
    stop_tokens = ("</s>",)
    _trained_length = 131_072
    _window: int | None = 4096

    def _windows(self, config: Config) -> list[int | None]:
        windowed = config.values.get("sliding_window", self._window)
        window = config.count("sliding_window", self._window) if windowed else None
        return [window if kind == LOCAL else None for kind in config.layer_types(period=None)]


@dataclass(frozen=True, kw_only=True)
class Ministral3Spec(ModelSpec):
    query_growth: float
    original_length: int

    def scale_queries(self, q: Tensor, position: Tensor) -> Tensor:
        return q.mul_(1 + self.query_growth * (position // self.original_length).float().log1p()[:, None, None])


class Ministral3(Ministral):
    name = "ministral3"
    other_model_types = ()
    _vocab_size, _trained_length, _eps, _window = 131_072, 262_144, 1e-5, None

    def describe(self, config: Config) -> ModelSpec:
        rope = Config(config.rope_table)
        return Ministral3Spec(
            **vars(super().describe(config)),
            query_growth=rope.get("llama_4_scaling_beta"),
            original_length=rope.count("original_max_position_embeddings"),
        )

    def _block(self, spec: ModelSpec, index: int, weights: Weights) -> Block:
        assert isinstance(spec, Ministral3Spec)
        attention = Attention(spec, index, weights, scale_queries=spec.scale_queries)
        return Block(spec, index, weights, attention, GatedMLP(spec, index, weights))
