"""Sizes and names that the engine and every back end agree on. Imports no tensor library."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

BLOCK_TOKENS = 16
MAX_HEAD_WIDTH = 512
_SCALE_BYTES = 8  # an 8-bit cache has a float32 for the keys, and one for the values, of each token and head


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_down(count: int, size: int) -> int:
    return count - count % size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


@dataclass(frozen=True)
class KVShape:
    """What one layer caches for each token.

    In a K=V layer, a key is its value times a gain, with a few columns then rotated. Only those `rotated` columns
    are cached: the first of each half of the key, side by side. A query then has two parts, one for them and one,
    already times the gain, for the value.
    """

    heads: int
    key_width: int
    value_width: int
    rotated: int = 0  # 0 unless K=V

    @cached_property
    def cached_key_width(self) -> int:
        return self.rotated or self.key_width

    @cached_property
    def query_width(self) -> int:
        return self.rotated + self.value_width if self.rotated else self.key_width

    @cached_property
    def projected_width(self) -> int:
        """The columns that follow the queries in a fused projection: keys, then values unless K=V."""
        return self.heads * (self.key_width + (0 if self.rotated else self.value_width))

    @cached_property
    def stored_key_width(self) -> int:
        """Widths are padded to whole vectors, so that no kernel reads outside a block."""
        return round_up(self.cached_key_width, 16)

    @cached_property
    def stored_value_width(self) -> int:
        return round_up(self.value_width, 16)

    def token_elements(self, itemsize: int) -> int:
        scales = _SCALE_BYTES if itemsize == 1 else 0
        return self.heads * (self.stored_key_width + self.stored_value_width + scales)


class HeadNorms(NamedTuple):
    """The RMS norms that a layer applies to each head before it is rotated."""

    gains: "Tensor"  # [2, key width]: the queries', then the keys'
    eps: float
    values: bool = False  # whether values are normed too, with no gain


class Activation(NamedTuple):
    """`gate * sigmoid(linear * gate + cubic * gate**3) * (up + up_offset)`.

    First, `gate` is held below `limit`, and `up` within it on both sides.
    """

    linear: float
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0


SILU = Activation(1.0)
GELU_TANH = Activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
