"""Checked reading of JSON settings: a transformers config in its old and new spellings, and others like it."""

import math
from collections.abc import Mapping
from typing import Any

from transom.description.spec import LayerSpec
from transom.errors import StartupError
from transom_kernels.geometry import GELU_TANH, MAX_HEAD_WIDTH, SILU, Activation, KVShape

# transformers' types of layer
LOCAL = "sliding_attention"
GLOBAL = "full_attention"

_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH, "gelu_new": GELU_TANH}
_MODEL_CONFIG = "The model's config"


class Config:
    """Typed access to a JSON object, which it never changes. It notes each default that it had to use.

    A bad value stops the start, with a sentence that names the `subject`, the key, and what would do.
    """

    def __init__(self, values: Mapping[str, Any], *, model_type: str = "", subject: str = _MODEL_CONFIG) -> None:
        self.values = values
        self.model_type = model_type
        self.defaults_used: dict[str, Any] = {}
        self._subject = subject

    def changed(self, changes: Mapping[str, Any]) -> "Config":
        config = Config({**self.values, **changes}, model_type=self.model_type, subject=self._subject)
        config.defaults_used = self.defaults_used
        return config

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return self.changed({**defaults, **self.values})

    def get(self, key: str, default: Any = None) -> Any:
        """A key's value, unchecked. Without a default, the key is required."""
        if self.values.get(key) is not None:
            return self.values[key]
        if default is None:
            raise StartupError(f"{self._subject} has no {key}, which has no safe default; add it.")
        self.defaults_used[key] = default
        return default

    def number(self, key: str, default: float | None = None) -> float:
        return self.checked_number(key, self.get(key, default))

    def checked_number(self, key: str, value: Any) -> float:
        """A positive number that was found under `key`."""
        if not _is_positive(value):
            raise self.refusal(key, value, "a positive number")
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        return self._checked_count(key, self.get(key, default))

    def count_or_zero(self, key: str, default: int) -> int:
        return self.count(key, default) if self.values.get(key, default) else 0

    def counts(self, key: str, layers: int) -> tuple[int, ...]:
        """A count for each layer, which may be given once for all."""
        value = self.get(key)
        if isinstance(value, list) and len(value) == layers:
            return tuple(self._checked_count(key, item) for item in value)
        return (self.count(key),) * layers

    def flag(self, key: str, default: bool) -> bool:
        value = self.values.get(key)
        if value is not None and not isinstance(value, bool):
            raise self.refusal(key, value, "true or false")
        return default if value is None else value

    def table(self, key: str) -> Mapping[str, Any]:
        value = self.values.get(key) or {}
        if not isinstance(value, Mapping):
            raise self.refusal(key, value, "an object")
        return value

    def items(self, key: str) -> list[Any]:
        value = self.values.get(key) or []
        if not isinstance(value, list):
            raise self.refusal(key, value, "a list")
        return value

    def token_ids(self, key: str) -> frozenset[int]:
        """The ids under a key that may hold none, one, or a list."""
        value = self.values.get(key)
        if value is None:
            return frozenset()
        ids = value if isinstance(value, list) else [value]
        if not all(isinstance(token, int) for token in ids):
            raise self.refusal(key, value, "token ids")
        return frozenset(ids)

    def softcap(self, key: str, default: float | None) -> float | None:
        """A soft-cap. Here null means no cap, while a missing key means the default."""
        return self.number(key, default) if self.values.get(key, default) else None

    def activation(self, key: str, default: str) -> Activation:
        name = self.get(key, default)
        if str(name) not in _ACTIVATIONS:
            raise self.refusal(key, name, f"one of {', '.join(_ACTIVATIONS)}")
        return _ACTIVATIONS[name]

    @property
    def rope_table(self) -> Mapping[str, Any]:
        return self.table("rope_scaling") or self.table("rope_parameters")

    def layer_types(self, period: int | None) -> list[str]:
        """Each layer's type. If none are listed, the last of each period is global; with no period, none is."""
        count = self.count("num_hidden_layers")
        types = self.values.get("layer_types")
        if types is None:
            period = self.count("sliding_window_pattern", period) if period else count + 1
            return [LOCAL if (index + 1) % period else GLOBAL for index in range(count)]
        if not isinstance(types, list) or len(types) != count or any(each not in (LOCAL, GLOBAL) for each in types):
            raise StartupError(f"The model's layer_types must list {LOCAL} or {GLOBAL} for each of {count} layers.")
        return types

    def refusal(self, key: str, value: Any, wanted: str) -> StartupError:
        return _refusal(self._subject, key, value, wanted)

    def _checked_count(self, key: str, value: Any) -> int:
        if not _is_positive(value) or value != int(value):
            raise self.refusal(key, value, "a positive whole number")
        return int(value)


def attention_layer(
    *, window: int | None, heads: int, kv_heads: int, width: int, frequencies: tuple[float, ...]
) -> LayerSpec:
    """A layer whose keys and values are equally wide. Sizes that no kernel takes are refused."""
    if heads % kv_heads:
        raise _refusal(_MODEL_CONFIG, "num_key_value_heads", kv_heads, f"a divisor of its {heads} attention heads")
    if width % 2 or width > MAX_HEAD_WIDTH:
        raise _refusal(_MODEL_CONFIG, "head_dim", width, f"an even number up to {MAX_HEAD_WIDTH}")
    kv = KVShape(heads=kv_heads, key_width=width, value_width=width)
    return LayerSpec(window=window, query_heads=heads, kv=kv, frequencies=frequencies)


def _is_positive(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _refusal(subject: str, key: str, value: Any, wanted: str) -> StartupError:
    return StartupError(f"{subject} has {key} = {value!r}, but Transom needs {wanted}.")
