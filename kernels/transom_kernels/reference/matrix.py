"""The definition of a weight matrix. Quantised rows stay as they came, and are widened for each use."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from transom_kernels.quantised import Quantised, Rows, dense
from transom_kernels.replay import operation
from transom_kernels.weights import peek


class PlainMatrix:
    """A `Matrix` held as rows, in the form that they came in."""

    def __init__(self, outputs: int, slices: Iterable[Rows], device: torch.device, dtype: torch.dtype) -> None:
        first, slices = peek(slices)
        packed = isinstance(first, Quantised)
        wholes = [
            torch.empty(outputs, part.shape[1], dtype=part.dtype if packed else dtype, device=device)
            for part in _parts(first)
        ]
        filled = 0
        for rows in slices:
            for whole, part in zip(wholes, _parts(rows), strict=True):
                whole[filled : filled + len(rows)] = part
            filled += len(rows)
        self.weight: Rows = first.with_parts(wholes) if isinstance(first, Quantised) else wholes[0]
        self.nbytes = sum(whole.nbytes for whole in wholes)
        self._dtype = dtype

    @operation
    def linear(self, x: Tensor) -> Tensor:
        return functional.linear(x, dense(self.weight).to(x.dtype))

    @operation
    def rows(self, ids: Tensor) -> Tensor:
        return dense(self.weight[ids]).to(self._dtype)

    @operation
    def grouped(self, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
        chosen = experts.flatten()
        x = x if len(x) == len(chosen) else x.repeat_interleave(experts.shape[1], dim=0)
        out = x.new_empty(len(chosen), outputs)
        for expert in chosen.unique().tolist():
            weight = dense(self.weight[expert * outputs : (expert + 1) * outputs])
            out[chosen == expert] = functional.linear(x[chosen == expert], weight.to(x.dtype))
        return out


def _parts(rows: Rows) -> list[Tensor]:
    return [rows] if isinstance(rows, Tensor) else list(rows.parts.values())
