"""Transom's library. Exports are lazy, so that importing a light module does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transom.errors import TransomError
    from transom.llm import LLM
    from transom.params import SamplingParams

__all__ = ["LLM", "SamplingParams", "TransomError"]
_HOMES = {"LLM": "llm", "SamplingParams": "params", "TransomError": "errors"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
