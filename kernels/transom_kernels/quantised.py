"""The one form in which quantised weights reach a back end, whatever file they came from."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from transom_kernels.geometry import ceil_div


@dataclass(frozen=True)
class Format:
    """A weight is `level * scale * step - offset * offset_step`. Parts that the format lacks drop out.

    A code is its own level: signed, or unsigned where there are offsets. With `levels`, it indexes that table. With
    `floating`, it is a float of one sign bit, four exponent bits (bias 7) and the rest mantissa, as float8_e4m3fn is.
    """

    bits: int
    block: int  # columns that share a scale and an offset: a multiple of 32, or 0 for the whole row
    scale_dtype: torch.dtype  # of scales and offsets: float16, bfloat16 or float32
    group: int = 0  # 16 or 32 columns of a block that share a step and an offset step; 0 for no steps
    offsets: bool = False
    levels: tuple[int, ...] = ()  # sixteen, each within int8
    floating: bool = False


@dataclass(frozen=True)
class Quantised:
    """Rows of a matrix, one code to an element. A back end packs them as it likes."""

    format: Format
    codes: Tensor  # [rows, inputs]: int8 if signed, float8_e4m3fn if floating, otherwise uint8
    scales: Tensor  # [rows, blocks]; the last block may be short
    offsets: Tensor | None = None
    steps: Tensor | None = None  # int8 [rows, groups]
    offset_steps: Tensor | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self.with_parts(part[rows] for part in self.parts.values())

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    def with_parts(self, tensors: Iterable[Tensor]) -> Self:
        return dataclasses.replace(self, **dict(zip(self.parts, tensors, strict=True)))  # type: ignore[arg-type]

    def columns(self, start: int, stop: int) -> "Quantised | Tensor":
        """Columns that start inside a block come back dequantised."""
        block = self.format.block
        group = self.format.group
        if block and start % block:
            return self.dequantised()[:, start:stop]

        def cut(part: Tensor | None, width: int) -> Tensor | None:
            return part if part is None or not width else part[:, start // width : ceil_div(stop, width)]

        scales = cut(self.scales, block)
        assert scales is not None
        return Quantised(
            format=self.format,
            codes=self.codes[:, start:stop],
            scales=scales,
            offsets=cut(self.offsets, block),
            steps=cut(self.steps, group),
            offset_steps=cut(self.offset_steps, group),
        )

    def dequantised(self) -> Tensor:
        """In float32. This is the definition of the format."""
        form = self.format
        inputs = self.codes.shape[1]

        def spread(per_block: Tensor, per_group: Tensor | None) -> Tensor:
            wide = per_block.float().repeat_interleave(form.block or inputs, dim=1)[:, :inputs]
            return wide if per_group is None else wide * per_group.repeat_interleave(form.group, dim=1)[:, :inputs]

        levels = self.codes.float()
        if form.levels:
            levels = levels.new_tensor(form.levels)[self.codes.long()]
        weights = levels * spread(self.scales, self.steps)
        return weights if self.offsets is None else weights - spread(self.offsets, self.offset_steps)


Rows = Tensor | Quantised

INT8 = Format(8, 128, torch.float32)
FP8 = Format(8, 0, torch.float32, floating=True)


def dense(rows: Rows) -> Tensor:
    return rows if isinstance(rows, Tensor) else rows.dequantised()


def quantise(rows: Tensor, form: Format) -> Quantised:
    """Round to the nearest level, for a format with scales alone."""
    count, inputs = rows.shape
    block = form.block or inputs
    blocks = torch.nn.functional.pad(rows.float(), (0, -inputs % block)).view(count, -1, block)
    highest = torch.finfo(torch.float8_e4m3fn).max if form.floating else 2 ** (form.bits - 1) - 1
    scales = (blocks.abs().amax(dim=2) / highest).clamp(min=1e-30).to(form.scale_dtype)
    levels = (blocks / scales[:, :, None]).clamp_(-highest, highest).view(count, -1)[:, :inputs]
    return Quantised(form, levels.to(torch.float8_e4m3fn) if form.floating else levels.round_().to(torch.int8), scales)
