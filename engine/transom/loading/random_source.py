"""Dummy weights: one slice of noise, given again and again."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from transom_kernels.geometry import ceil_div
from transom_kernels.quantised import Format, Quantised

_SPREAD = 0.02


class RandomSource:
    """Gives the same random values for every tensor of a shape, so that a large model loads at once."""

    def __init__(self, elements: int, device: torch.device) -> None:
        self._noise = (torch.randn(elements, generator=torch.Generator().manual_seed(0)) * _SPREAD).to(device)
        self._quantised: dict[tuple[Format, int, int], Quantised] = {}

    def values(self, shape: tuple[int, ...]) -> Tensor:
        return self._noise[: math.prod(shape)].view(shape)

    def quantised(self, form: Format, rows: int, width: int) -> Quantised:
        key = (form, rows, width)
        if key not in self._quantised:
            self._quantised[key] = _random_codes(form, rows, width)
        return self._quantised[key]

    def release(self) -> None:
        """Frees the quantised slices, once the model is built."""
        self._quantised.clear()

    def lookup(self, width: int) -> Callable[[Tensor], Tensor]:
        table = self.values((len(self._noise) // width, width))
        return lambda ids: table[ids % len(table)]


def _random_codes(form: Format, rows: int, width: int) -> Quantised:
    """Codes drawn evenly, under scales that give weights of about the usual spread."""
    middle = 1 << form.bits - 1
    drawn = torch.randint(2 * middle, (rows, width), generator=torch.Generator().manual_seed(0))
    if form.floating:
        codes = (drawn - middle).to(torch.float8_e4m3fn)
    elif form.offsets or form.levels:
        codes = drawn.to(torch.uint8)
    else:
        codes = (drawn - middle).to(torch.int8)
    scale = 2 * _SPREAD / max(form.levels, default=middle)
    scales = torch.full((rows, ceil_div(width, form.block or width)), scale, dtype=form.scale_dtype)
    steps = torch.ones(rows, ceil_div(width, form.group), dtype=torch.int8) if form.group else None
    if form.offsets:
        return Quantised(form, codes, scales, offsets=scales * middle, steps=steps, offset_steps=steps)
    return Quantised(form, codes, scales, steps=steps)
