"""Restates GGUF's block formats as `Quantised`, moving bits and rounding nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from transom.loading.codings import GGUF_CODINGS, Coding
from transom_kernels.quantised import Format, Quantised

Array = NDArray[Any]


def format_of(coding: Coding) -> Format:
    return Format(
        bits=coding.bits,
        block=coding.block,
        scale_dtype=getattr(torch, coding.scale_type),
        group=coding.group,
        offsets=coding.offsets,
        levels=coding.levels,
        floating=coding.floating,
    )


MXFP4 = format_of(GGUF_CODINGS["MXFP4"])
_MXFP4_SCALES = torch.tensor([2.0 ** (exponent - 128) for exponent in range(256)], dtype=torch.bfloat16)


def mxfp4_scales(exponents: Tensor) -> Tensor:
    return _MXFP4_SCALES[exponents.int()]


def bit_fields(packed: Array, bits: int, run: int) -> Array:
    """Split each row's bytes. Each `run` of them gives all its lowest fields first, then all the next."""
    flat = np.ascontiguousarray(packed).reshape(-1)
    # Whole runs move as single items: numpy is slow over short inner axes.
    unit = f"V{run}"
    fields = np.empty((len(flat) // run, 8 // bits), unit)
    for index in range(8 // bits):
        fields[:, index] = (flat >> index * bits & (1 << bits) - 1).view(unit)
    return fields.view(np.uint8).reshape(len(packed), packed.shape[1] * 8 // bits)


def _joined(low: Array, high: Array, bits: int) -> Array:
    """Join a number's low `bits` to the rest. numpy multiplies bytes much faster than it shifts them left."""
    return np.asarray(low | high * (1 << bits))


def centred(codes: Array, bits: int) -> Array:
    return codes.view(np.int8) - np.int8(1 << bits - 1)


@dataclass(frozen=True)
class BlockType:
    """One of GGUF's quantised types, and how its bytes unpack."""

    format: Format
    layout: dict[str, int]  # the bytes of each field of a block, in order
    split: Callable[..., tuple[Array, ...]]  # from the fields that are no scale, to codes and any steps

    def unpack(self, rows: Tensor) -> Quantised:
        sizes = list(self.layout.values())
        per_row = rows.shape[1] // sum(sizes)
        blocks = rows.numpy().reshape(-1, sum(sizes))
        fields = dict(zip(self.layout, np.split(blocks, np.cumsum(sizes)[:-1], axis=1), strict=True))

        def by_row(part: Array) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(part).reshape(len(rows), per_row * part.shape[1]))

        def halves(name: str) -> Tensor | None:
            return by_row(fields.pop(name).view(np.float16)) if name in fields else None

        scales = halves("scale")
        offsets = halves("offset")
        if scales is None:
            scales = mxfp4_scales(by_row(fields.pop("exponent")))
        if (minimums := halves("minimum")) is not None:
            offsets = -minimums
        codes, *all_steps = map(by_row, self.split(**fields))
        steps = {name: part.view(torch.int8) for name, part in zip(("steps", "offset_steps"), all_steps, strict=False)}
        return Quantised(self.format, codes, scales, offsets=offsets, **steps)


def _five_bits(high: Array, low: Array) -> Array:
    top = np.unpackbits(np.ascontiguousarray(high), bitorder="little").reshape(-1, 32)
    return _joined(bit_fields(low, 4, 16), top, 4)


def _six_bit_pairs(packed: Array) -> tuple[Array, Array]:
    """Eight steps and eight offset steps. The last four of each keep their top bits above the first four."""
    firsts = np.ascontiguousarray(packed[:, :8])
    nibbles = bit_fields(packed[:, 8:], 4, 4)
    early = firsts & 63
    late = _joined(nibbles, firsts >> 6, 4)
    return np.hstack([early[:, :4], late[:, :4]]), np.hstack([early[:, 4:], late[:, 4:]])


def _q2_k(steps: Array, low: Array) -> tuple[Array, ...]:
    return bit_fields(low, 2, 32), steps & 15, steps >> 4


def _q3_k(high: Array, low: Array, low_steps: Array, high_steps: Array) -> tuple[Array, ...]:
    codes = _joined(bit_fields(low, 2, 32), bit_fields(high, 1, 32), 2)
    return centred(codes, 3), centred(_joined(bit_fields(low_steps, 4, 8), bit_fields(high_steps, 2, 4), 4), 6)


def _q4_k(steps: Array, low: Array) -> tuple[Array, ...]:
    return bit_fields(low, 4, 32), *_six_bit_pairs(steps)


def _q5_k(steps: Array, high: Array, low: Array) -> tuple[Array, ...]:
    return _joined(bit_fields(low, 4, 32), bit_fields(high, 1, 32), 4), *_six_bit_pairs(steps)


def _q6_k(low: Array, high: Array, steps: Array) -> tuple[Array, ...]:
    return centred(_joined(bit_fields(low, 4, 64), bit_fields(high, 2, 32), 4), 6), steps


def _iq4_xs(high_steps: Array, low_steps: Array, low: Array) -> tuple[Array, ...]:
    return bit_fields(low, 4, 16), centred(_joined(bit_fields(low_steps, 4, 1), bit_fields(high_steps, 2, 1), 4), 6)


def _nibbles(low: Array) -> tuple[Array, ...]:
    return (bit_fields(low, 4, 16),)


# The bytes of each field of a block, and the function that splits them.
_BLOCKS: dict[str, tuple[dict[str, int], Callable[..., tuple[Array, ...]]]] = {
    "Q8_0": ({"scale": 2, "codes": 32}, lambda codes: (codes.view(np.int8),)),
    "Q4_0": ({"scale": 2, "low": 16}, lambda low: (centred(bit_fields(low, 4, 16), 4),)),
    "Q4_1": ({"scale": 2, "minimum": 2, "low": 16}, _nibbles),
    "Q5_0": ({"scale": 2, "high": 4, "low": 16}, lambda high, low: (centred(_five_bits(high, low), 5),)),
    "Q5_1": ({"scale": 2, "minimum": 2, "high": 4, "low": 16}, lambda high, low: (_five_bits(high, low),)),
    "Q2_K": ({"steps": 16, "low": 64, "scale": 2, "offset": 2}, _q2_k),
    "Q3_K": ({"high": 32, "low": 64, "low_steps": 8, "high_steps": 4, "scale": 2}, _q3_k),
    "Q4_K": ({"scale": 2, "offset": 2, "steps": 12, "low": 128}, _q4_k),
    "Q5_K": ({"scale": 2, "offset": 2, "steps": 12, "high": 32, "low": 128}, _q5_k),
    "Q6_K": ({"low": 128, "high": 64, "steps": 16, "scale": 2}, _q6_k),
    "IQ4_NL": ({"scale": 2, "low": 16}, _nibbles),
    "IQ4_XS": ({"scale": 2, "high_steps": 2, "low_steps": 4, "low": 128}, _iq4_xs),
    "MXFP4": ({"exponent": 1, "low": 16}, _nibbles),
}
BLOCK_TYPES = {
    name: BlockType(format_of(GGUF_CODINGS[name]), layout, split) for name, (layout, split) in _BLOCKS.items()
}
