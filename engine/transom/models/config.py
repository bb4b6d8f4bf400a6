"""Reading a transformers config, in old and new spellings."""

import math
from collections.abc import Mapping
from typing import Any

from transom.errors import StartupError
from transom.models.spec import LayerSpec
from transom_kernels.geometry import MAX_HEAD_WIDTH, Activation, KVShape

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_new": Activation.GELU_TANH,
}


class Config:
    """Typed access to a config's keys. It notes each default that it had to use."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self.defaults_used: dict[str, Any] = {}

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

    def frequencies(
        self, rope: Mapping[str, Any], theta_key: str, default_theta: float, width: int
    ) -> tuple[float, ...]:
        """RoPE frequencies from a table of parameters. Older configs keep the base outside it, under `theta_key`."""
        scaling = Config(rope)
        theta = scaling.number("rope_theta") if "rope_theta" in rope else self.number(theta_key, default_theta)
        if rope.get("partial_rotary_factor", self.values.get("partial_rotary_factor")) not in (None, 1):
            raise StartupError("Partial RoPE (partial_rotary_factor) is not supported; choose another model.")
        plain = [theta ** (-column / width) for column in range(0, width, 2)]
        match rope.get("rope_type") or rope.get("type") or "default":
            case "default":
                return tuple(plain)
            case "linear":
                return tuple(frequency / scaling.number("factor") for frequency in plain)
            case "llama3":
                return tuple(_llama3_scaled(frequency, scaling) for frequency in plain)
            case "divisors" if len(rope["divisors"]) == len(plain):  # how GGUF stores llama3
                return tuple(frequency / by for frequency, by in zip(plain, rope["divisors"], strict=True))
            case other:
                raise StartupError(f"RoPE scaling of type {other!r} is not supported; use a model without it.")


def attention_layer(
    window: int | None, heads: int, kv_heads: int, frequencies: tuple[float, ...], width: int
) -> LayerSpec:
    if heads % kv_heads:
        raise _wrong("num_key_value_heads", kv_heads, f"a divisor of its {heads} attention heads")
    if width % 2 or width > MAX_HEAD_WIDTH:
        raise _wrong("head_dim", width, f"an even number up to {MAX_HEAD_WIDTH}")
    return LayerSpec(window, heads, KVShape(kv_heads, width, width), frequencies)


def _llama3_scaled(frequency: float, scaling: Config) -> float:
    """Slow waves are stretched, fast ones kept, and those between blended."""
    turns = scaling.number("original_max_position_embeddings") * frequency / (2 * math.pi)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / scaling.number("factor"))


def _wrong(key: str, value: Any, wanted: str) -> StartupError:
    return StartupError(f"The model's config has {key} = {value!r}, but Transom needs {wanted}.")
