"""Quantised formats, described without torch so that weights can be sized before they are read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Four-bit floats are multiples of a half, so levels are doubled and scales halved.
_MXFP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True, kw_only=True)
class Coding:
    """The kernels' `Format`, which explains each field, with its scales' type given by name."""

    bits: int
    block: int
    scale_type: str = "float16"
    group: int = 0
    offsets: bool = False
    levels: tuple[int, ...] = ()
    floating: bool = False

    @property
    def block_header_bytes(self) -> int:
        """The bytes of one block's scale and steps, and of its offset and their steps."""
        scale_bytes = 4 if self.scale_type == "float32" else 2
        steps = self.block // self.group if self.group else 0
        return (scale_bytes + steps) * (2 if self.offsets else 1)


# From a matrix's name and width to how it is saved; None if it is not quantised, or is widened as it loads.
Codings: TypeAlias = Callable[[str, int], Coding | None]


def unquantised(name: str, width: int) -> None:
    """The `Codings` of a plain checkpoint."""


GGUF_CODINGS = {
    "Q8_0": Coding(bits=8, block=32),
    "Q4_0": Coding(bits=4, block=32),
    "Q4_1": Coding(bits=4, block=32, offsets=True),
    "Q5_0": Coding(bits=5, block=32),
    "Q5_1": Coding(bits=5, block=32, offsets=True),
    "Q2_K": Coding(bits=2, block=256, group=16, offsets=True),
    "Q3_K": Coding(bits=3, block=256, group=16),
    "Q4_K": Coding(bits=4, block=256, group=32, offsets=True),
    "Q5_K": Coding(bits=5, block=256, group=32, offsets=True),
    "Q6_K": Coding(bits=6, block=256, group=16),
    "IQ4_NL": Coding(bits=4, block=32, levels=_IQ4_LEVELS),
    "IQ4_XS": Coding(bits=4, block=256, group=32, levels=_IQ4_LEVELS),
    "MXFP4": Coding(bits=4, block=32, scale_type="bfloat16", levels=_MXFP4_LEVELS),
}
# What --quantization rounds to.
ROUNDINGS = {
    "int8": Coding(bits=8, block=128, scale_type="float32"),
    "fp8": Coding(bits=8, block=0, scale_type="float32", floating=True),
}


def rounding(quantization: str | None, *, table: bool = False) -> Coding | None:
    """What an unquantised matrix becomes as it loads. FP8 leaves tables, such as the embedding and the head, alone."""
    if quantization is None or (table and quantization == "fp8"):
        return None
    return ROUNDINGS[quantization]
