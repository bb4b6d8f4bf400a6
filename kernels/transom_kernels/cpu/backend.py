"""Hands tensors to the numba kernels."""

import functools
from collections.abc import Callable, Iterable

import numba
import numpy as np
import torch
from torch import Tensor

from transom_kernels.cpu import attention, blocks, rowwise
from transom_kernels.cpu.head import ScreenedHead
from transom_kernels.cpu.matrix import PackedMatrix, Workspace
from transom_kernels.cpu.memory import Slabs, untouched_zeros
from transom_kernels.cpu.primitives import Array, as_array
from transom_kernels.cpu.tape import Tape
from transom_kernels.geometry import Activation
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.reference.backend import Backend
from transom_kernels.weights import Head, Matrix

_NO_GAIN, _NO_GAINS = np.empty(0, np.float32), np.empty((0, 0), np.float32)


class CpuBackend(Backend):
    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        torch.set_num_threads(self._threads)
        self._workspace = Workspace(self._threads, Slabs(), Tape())
        self._run = self._workspace.tape.run
        self._page_arrays = functools.cache(_page_arrays)
        self._row_arrays = functools.lru_cache(maxsize=4)(blocks.arrays_of)

    def arena(self, pages: int, page_elements: int) -> Tensor:
        return untouched_zeros(pages * page_elements * self.dtype.itemsize).view(self.dtype).view(pages, -1)

    def matrix(self, outputs: int, inputs: int, slices: Iterable[Tensor]) -> Matrix:
        return PackedMatrix(outputs, inputs, slices, self.dtype, self._workspace)

    def head(self, matrix: Matrix, softcap: float | None) -> Head:
        assert isinstance(matrix, PackedMatrix)
        return ScreenedHead(matrix, softcap)

    def record(self, forward: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        return self._workspace.tape.record(forward)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        self._run(np.multiply, x.numpy(), np.float32(factor), x.numpy())
        return x

    def shift(self, x: Tensor, bias: Tensor) -> Tensor:
        self._run(np.add, x.numpy(), bias.numpy(), x.numpy())
        return x

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        nothing = np.empty(x.shape, np.float32)
        self._run(nothing.fill, 0)
        return self.add_norm(torch.from_numpy(nothing), x, None, gain, eps)

    def add_norm(self, stream: Tensor, update: Tensor, update_gain: Tensor | None, gain: Tensor, eps: float) -> Tensor:
        sums = stream.numpy()
        out = np.empty_like(sums)
        self._run(
            rowwise.add_norm,
            sums,
            update.numpy(),
            _NO_GAIN if update_gain is None else update_gain.numpy(),
            gain.numpy(),
            eps,
            out,
        )
        return torch.from_numpy(out)

    def gated(self, x: Tensor, activation: Activation) -> Tensor:
        both = x.numpy()
        out = np.empty((len(both), both.shape[1] // 2), np.float32)
        self._run(rowwise.gated, both, *activation.value, out)
        return torch.from_numpy(out)

    def rotate_and_store(
        self, qkv: Tensor, gains: Tensor | None, eps: float, rotation: Tensor, pages: LayerPages, rows: PagedRows
    ) -> Tensor:
        shape, fused = pages.shape, qkv.numpy()
        q = np.empty((len(fused), shape.query_heads(fused.shape[1]), shape.key_width), np.float32)
        table, sequence, position, _, _ = self._row_arrays(rows)
        norms = _NO_GAINS if gains is None else gains.numpy()
        self._run(
            blocks.rotate_and_store,
            fused,
            norms,
            eps,
            rotation.numpy(),
            *self._page_arrays(pages),
            table,
            sequence,
            position,
            q,
        )
        return torch.from_numpy(q)

    def attend(self, q: Tensor, pages: LayerPages, rows: PagedRows, scale: float, softcap: float | None) -> Tensor:
        queries = q.numpy()
        count, heads, _ = queries.shape
        out = np.empty((count, heads, pages.shape.value_width), np.float32)
        table, sequence, _, first, last = self._row_arrays(rows)
        tiles = rows.tiles(max(1, attention.TILE_QUERIES * pages.shape.heads // heads)).numpy()
        cap = float(softcap or 0)
        self._run(
            attention.attend,
            queries,
            *self._page_arrays(pages),
            table,
            sequence,
            first,
            last,
            tiles,
            scale,
            cap,
            out,
            self._threads,
        )
        return torch.from_numpy(out.reshape(count, heads * pages.shape.value_width))


def _page_arrays(pages: LayerPages) -> tuple[Array, Array]:
    return as_array(pages.arena), blocks.geometry_of(pages)
