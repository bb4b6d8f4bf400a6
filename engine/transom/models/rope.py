"""RoPE frequencies from a config's table of parameters."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from transom.errors import StartupError
from transom.models.config import Config


class Rope(NamedTuple):
    frequencies: tuple[float, ...]
    score_scale: float = 1.0  # YaRN lengthens both queries and keys


def read_rope(
    config: Config,
    table: Mapping[str, Any],
    width: int,
    *,
    default_theta: float,
    theta_key: str = "rope_theta",
    yarn: bool = False,
) -> Rope:
    """RoPE for heads of this width. Older configs keep the base outside the table, under `theta_key`.

    Only a caller that applies `score_scale` may allow `yarn`.
    """
    scaling = Config(table)
    rope_type = table.get("rope_type") or table.get("type") or "default"
    theta = scaling.number("rope_theta") if "rope_theta" in table else config.number(theta_key, default_theta)
    share = table.get("partial_rotary_factor", config.values.get("partial_rotary_factor"))
    if share not in (None, 1) and rope_type != "proportional":
        raise StartupError("Partial RoPE (partial_rotary_factor) is not supported; choose another model.")
    plain = [theta ** (-column / width) for column in range(0, width, 2)]
    match rope_type:
        case "default":
            return Rope(tuple(plain))
        case "linear":
            return Rope(tuple(frequency / scaling.number("factor") for frequency in plain))
        case "proportional":
            turning = int(scaling.number("partial_rotary_factor", 1) * width // 2)
            factor = scaling.number("factor", 1)
            return Rope(tuple(frequency / factor if pair < turning else 0.0 for pair, frequency in enumerate(plain)))
        case "llama3":
            return Rope(tuple(_llama3_scaled(frequency, scaling) for frequency in plain))
        case "yarn" if yarn:
            return _yarn(plain, theta, scaling)
        case "divisors" if len(table["divisors"]) == len(plain):  # how GGUF stores llama3
            return Rope(tuple(frequency / by for frequency, by in zip(plain, table["divisors"], strict=True)))
    raise StartupError(f"RoPE scaling of type {rope_type!r} is not supported; use a model without it.")


def _blend(frequency: float, kept: float, scaling: Config) -> float:
    """Slow waves are stretched, fast ones kept, and those between blended."""
    kept = min(1.0, max(0.0, kept))
    return frequency * (kept + (1 - kept) / scaling.number("factor"))


def _llama3_scaled(frequency: float, scaling: Config) -> float:
    turns = scaling.number("original_max_position_embeddings") * frequency / (2 * math.pi)
    low = scaling.number("low_freq_factor")
    high = scaling.number("high_freq_factor")
    if high > low:
        return _blend(frequency, (turns - low) / (high - low), scaling)
    return _blend(frequency, 1.0 if turns >= high else 0.0, scaling)


def _yarn(plain: list[float], theta: float, scaling: Config) -> Rope:
    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(scaling.number("original_max_position_embeddings") / (2 * math.pi * times), theta)

    def length(weight: float) -> float:
        return 1 + 0.1 * weight * max(0, math.log(scaling.number("factor")))

    fast = pair_that_turns(scaling.number("beta_fast", 32))
    slow = pair_that_turns(scaling.number("beta_slow", 1))
    if scaling.flag("truncate", True):
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, 2 * len(plain) - 1)
    frequencies = (_blend(f, 1 - (pair - fast) / (slow - fast or 1e-3), scaling) for pair, f in enumerate(plain))
    usual = length(1)
    if scaling.values.get("mscale") and scaling.values.get("mscale_all_dim"):
        usual = length(scaling.number("mscale")) / length(scaling.number("mscale_all_dim"))
    return Rope(tuple(frequencies), scaling.number("attention_factor", usual) ** 2)
