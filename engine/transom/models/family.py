"""What a model file provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transom.description.spec import ModelSpec
    from transom.loading.weights import Weights
    from transom.models.config import Config
    from transom.models.decoder import Decoder


class Family(ABC):
    """Its file imports no torch, so that a model can be described and planned at once."""

    name: str
    other_model_types: tuple[str, ...] = ()
    stop_tokens: tuple[str, ...]  # by text, since configs often list only one of their ids
    needs_bos = False
    gain_offset = 0.0  # added to each saved norm weight

    @abstractmethod
    def describe(self, config: Config) -> ModelSpec: ...

    @abstractmethod
    def build(self, spec: ModelSpec, weights: Weights) -> Decoder: ...
