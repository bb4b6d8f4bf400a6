"""The back end that the tuned ones are tested against."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from transom_kernels.backend import Backend, Recording, Tensors
from transom_kernels.quantised import Rows
from transom_kernels.reference import attention, rowwise
from transom_kernels.reference.matrix import PlainMatrix
from transom_kernels.reference.sampling import sample
from transom_kernels.replay import inside_plain, operation
from transom_kernels.weights import Head, Matrix


class ReferenceBackend(Backend):
    """Every operation in plain torch, on any device."""

    hstack = staticmethod(operation(torch.hstack))
    norm = staticmethod(operation(rowwise.norm))
    add_norm = staticmethod(operation(rowwise.add_norm))
    gated = staticmethod(operation(rowwise.gated))
    route = staticmethod(operation(rowwise.route))
    mix = staticmethod(operation(rowwise.mix))
    rotate_and_store = staticmethod(operation(attention.rotate_and_store))
    attend = staticmethod(operation(attention.attend))

    def arena(self, pages: int, page_elements: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(pages, page_elements, dtype=dtype, device=self.device)

    def matrix(self, outputs: int, inputs: int, slices: Iterable[Rows]) -> Matrix:
        return PlainMatrix(outputs, slices, self.device, self.dtype)

    def head(self, matrix: Matrix, softcap: float | None) -> Head:
        return Head(matrix, softcap, sample)

    def plain(self, function: Callable[..., Tensors], *args: Any) -> Tensors:
        with inside_plain():
            return function(*args)

    def _record(self, forward: Callable[[], Tensor]) -> Recording:
        return record_by_running_again(forward)


def record_by_running_again(forward: Callable[[], Tensor]) -> Recording:
    result = forward()

    def replay() -> None:
        result.copy_(forward())

    return Recording(result, replay)
