"""Reading a transformers config, in old and new spellings."""

import math
from collections.abc import Mapping
from typing import Any

from transom.description.spec import LayerSpec
from transom.errors import StartupError
from transom_kernels.geometry import GELU_TANH, MAX_HEAD_WIDTH, SILU, Activation, KVShape

LOCAL, GLOBAL = "sliding_attention", "full_attention"

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}


class Config:
    """Typed access to a config's keys. It notes each default that it had to use."""

    def __init__(self, values: Mapping[str, Any], model_type: str = "") -> None:
        self.values, self.model_type = values, model_type
        self.defaults_used: dict[str, Any] = {}

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        config = Config({**self.values, **changes}, self.model_type)
        config.defaults_used = self.defaults_used
        return config

    def get(self, key: str, default: Any = None) -> Any:
        """Without a default, the key is required."""
        if self.values.get(key) is not None:
            return self.values[key]
        if default is None:
            raise StartupError(f"The model's config has no {key}, which has no safe default; add it.")
        self.defaults_used[key] = default
        return default

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise _wrong(key, value, "a positive number")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.number(key, default)
        if not value.is_integer():
            raise _wrong(key, value, "a whole number")
        return int(value)

    def amount(self, key: str, default: int) -> int:
        """A count that may be zero."""
        return self.count(key, default) if self.values.get(key, default) else 0

    def counts(self, key: str, layers: int) -> tuple[int, ...]:
        """Given once, or for each layer."""
        value = self.get(key)
        if isinstance(value, list) and len(value) == layers:
            return tuple(Config({key: item}).count(key) for item in value)
        return (self.count(key),) * layers

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key)
        if value is not None and not isinstance(value, bool):
            raise _wrong(key, value, "true or false")
        return default if value is None else value

    def table(self, key: str) -> Mapping[str, Any]:
        value = self.values.get(key) or {}
        if not isinstance(value, Mapping):
            raise _wrong(key, value, "an object")
        return value

    def softcap(self, key: str, default: float | None) -> float | None:
        """Here null means no cap, while a missing key means the family's."""
        return self.number(key, default) if self.values.get(key, default) else None

    def activation(self, key: str, default: str) -> Activation:
        name = self.get(key, default)
        if str(name) not in _ACTIVATIONS:
            raise _wrong(key, name, f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    @property
    def rope_table(self) -> Mapping[str, Any]:
        return self.table("rope_scaling") or self.table("rope_parameters")

    def layer_types(self, period: int | None) -> list[str]:
        """If none are listed, the last layer of each period is global; with no period, none is."""
        count, types = self.count("num_hidden_layers"), self.values.get("layer_types")
        if types is None:
            period = self.count("sliding_window_pattern", period) if period else count + 1
            return [LOCAL if (index + 1) % period else GLOBAL for index in range(count)]
        if not isinstance(types, list) or len(types) != count or any(kind not in (LOCAL, GLOBAL) for kind in types):
            raise StartupError(f"The model's layer_types must list {LOCAL} or {GLOBAL} for each of {count} layers.")
        return types


def attention_layer(
    window: int | None, heads: int, kv_heads: int, frequencies: tuple[float, ...], width: int
) -> LayerSpec:
    if heads % kv_heads:
        raise _wrong("num_key_value_heads", kv_heads, f"a divisor of its {heads} attention heads")
    if width % 2 or width > MAX_HEAD_WIDTH:
        raise _wrong("head_dim", width, f"an even number up to {MAX_HEAD_WIDTH}")
    return LayerSpec(window, heads, KVShape(kv_heads, width, width), frequencies)


def _wrong(key: str, value: Any, wanted: str) -> StartupError:
    return StartupError(f"The model's config has {key} = {value!r}, but Transom needs {wanted}.")
