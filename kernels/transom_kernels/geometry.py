"""Sizes and names that the engine and every back end agree on. Imports no tensor library."""

import enum
import math
from dataclasses import dataclass
from functools import cached_property

BLOCK_TOKENS = 16
MAX_HEAD_WIDTH = 512


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_down(count: int, size: int) -> int:
    return count - count % size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


@dataclass(frozen=True)
class KVShape:
    """What one layer caches for each token."""

    heads: int
    key_width: int
    value_width: int

    @cached_property
    def stored_key_width(self) -> int:
        """Widths are padded to whole vectors, so that no kernel reads outside a block."""
        return round_up(self.key_width, 16)

    @cached_property
    def stored_value_width(self) -> int:
        return round_up(self.value_width, 16)

    @cached_property
    def token_elements(self) -> int:
        return self.heads * (self.stored_key_width + self.stored_value_width)

    def query_heads(self, qkv_width: int) -> int:
        """How many query heads come before the keys and values in a fused projection."""
        return (qkv_width - self.heads * self.value_width) // self.key_width - self.heads


class Activation(enum.Enum):
    """Each is `x * sigmoid(a * x + b * x**3)`, and its value is `(a, b)`."""

    SILU = (1.0, 0.0)
    GELU_TANH = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
