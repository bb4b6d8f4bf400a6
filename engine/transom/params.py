"""What a caller may ask of a generation, and the limits on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transom.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_SALT_LENGTH = 1024
MAX_TOKEN_LIST = 4096  # of logit_bias and of stop_token_ids

_RANGES: dict[str, tuple[float, float]] = {
    "n": (1, 128),
    "max_tokens": (0, 2**63),
    "min_tokens": (0, 2**63),
    "temperature": (0, 100.0),
    "top_k": (-1, 2**63),
    "top_p": (0, 1.0),
    "min_p": (0, 1.0),
    "seed": (-(2**63), 2**64),
    "presence_penalty": (-2, 2.0),
    "frequency_penalty": (-2, 2.0),
    "repetition_penalty": (0.01, 100.0),
    "logprobs": (0, 20),
    "prompt_logprobs": (0, 20),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate for one request, checked when it is made.

    `None` takes the checkpoint's default; for `max_tokens`, all the room that the prompt leaves.
    """

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None  # 0 or -1 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many alternatives to report beside each token's own
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    structured_outputs: Mapping[str, Any] | None = None  # one of json, json_object, regex, choice and grammar

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if getattr(self, name) is not None:
                _check_range(name, getattr(self, name), low, high)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens must not exceed max_tokens.", "min_tokens")
        for name in ("logit_bias", "stop_token_ids"):
            if len(getattr(self, name)) > MAX_TOKEN_LIST:
                raise RequestError(f"{name} may name at most {MAX_TOKEN_LIST} tokens.", name)
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, -100, 100.0)
        if self.cache_salt is not None and not 0 < len(self.cache_salt) <= MAX_SALT_LENGTH:
            raise RequestError(f"cache_salt must have from 1 to {MAX_SALT_LENGTH} characters.", "cache_salt")
        if len(self.stop_strings) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_LENGTH for stop in self.stop_strings):
            raise RequestError(
                f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters.", "stop"
            )

    @property
    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


def _check_range(name: str, value: Any, low: float, high: float) -> None:
    """A whole `high` asks for a whole number."""
    if not isinstance(value, int | type(high)) or not low <= value <= high:
        kind = "a whole number" if isinstance(high, int) else "a number"
        raise RequestError(f"{name} must be {kind} from {low:g} to {high:g}.", name)
