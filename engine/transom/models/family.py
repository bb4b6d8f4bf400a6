"""What a model file provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from transom.loading.weights import Weights
    from transom.models.config import Config
    from transom.models.layers import Block
    from transom.models.spec import ModelSpec


class Family(ABC):
    name: str
    stop_tokens: tuple[str, ...]  # by text, since configs often list only one of their ids
    needs_bos = False
    gain_offset = 0.0  # added to each saved norm weight

    @abstractmethod
    def describe(self, config: Config) -> ModelSpec: ...

    @abstractmethod
    def block(self, spec: ModelSpec, index: int, weights: Weights) -> Block: ...

    def gain(self, spec: ModelSpec, weights: Weights, name: str) -> Tensor:
        return weights.gains([name], spec.hidden_size, self.gain_offset)[0]

    def final_gain(self, spec: ModelSpec, weights: Weights) -> Tensor:
        return self.gain(spec, weights, "norm")
