"""Triton for everything but matrix products, which torch sends to cuBLAS."""

from torch import Tensor

from transom_kernels.cuda import attention, blocks, draw, rowwise
from transom_kernels.reference.backend import Backend
from transom_kernels.weights import Head, Matrix


class CudaBackend(Backend):
    add_norm = staticmethod(rowwise.add_norm)
    gated = staticmethod(rowwise.gated)
    rotate_and_store = staticmethod(blocks.rotate_and_store)
    attend = staticmethod(attention.attend)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return rowwise.add_norm(x, None, None, gain, eps)

    def head(self, matrix: Matrix, softcap: float | None) -> Head:
        return Head(matrix, softcap, draw.draw)
