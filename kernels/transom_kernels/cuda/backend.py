"""Triton for everything but dense matrix products, which torch sends to cuBLAS."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor

from transom_kernels.backend import Backend, Recording, Tensors
from transom_kernels.cuda import attention, blocks, routing, rowwise
from transom_kernels.cuda.chips import chip_of
from transom_kernels.cuda.draw import CudaHead, draw
from transom_kernels.cuda.kernel_cache import use_kernel_cache
from transom_kernels.cuda.matrix import DenseMatrix, PackedMatrix
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.quantised import Quantised, Rows
from transom_kernels.reference.backend import record_by_running_again
from transom_kernels.replay import inside_plain, operation
from transom_kernels.weights import Head, Matrix, peek


class CudaBackend(Backend):
    """Runs each operation as a Triton kernel on the current GPU, which must be this one, and replays by graphs."""

    asynchronous = True
    replay_sizes: tuple[int, ...] = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 513, 64))

    hstack = staticmethod(operation(torch.hstack))
    add_norm = staticmethod(operation(rowwise.add_norm))
    gated = staticmethod(operation(rowwise.gated))
    route = staticmethod(operation(routing.route))
    rotate_and_store = staticmethod(operation(blocks.rotate_and_store))

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        use_kernel_cache()
        self.chip = chip_of(device)
        self._first_graph: torch.cuda.CUDAGraph | None = None  # a memory pool cannot outlive all its graphs
        if device.type != "cuda":
            self.recordings_kept = 4  # the interpreter is too slow to record every size at the start

    def arena(self, pages: int, page_elements: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(pages, page_elements, dtype=dtype, device=self.device)

    def matrix(self, outputs: int, inputs: int, slices: Iterable[Rows]) -> Matrix:
        first, slices = peek(slices)
        if isinstance(first, Quantised):
            return PackedMatrix(outputs, inputs, cast(Iterable[Quantised], slices), self.device, self.dtype, self.chip)
        return DenseMatrix(outputs, slices, self.device, self.dtype)

    def head(self, matrix: Matrix, softcap: float | None) -> Head:
        return CudaHead(matrix, softcap, draw)

    def plain(self, function: Callable[..., Tensors], *args: Any) -> Tensors:
        with inside_plain():
            return function(*args)

    def _record(self, forward: Callable[[], Tensor]) -> Recording:
        """As a CUDA graph. Recordings share their memory, so replaying one may overwrite another's result."""
        if self.device.type != "cuda":
            return record_by_running_again(forward)
        stream = self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            forward()  # a capture cannot load kernels, upload tiles or set up cuBLAS
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        pool = self._first_graph.pool() if self._first_graph else None
        with (
            torch.inference_mode(),
            torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"),
        ):
            result = forward()
        self._first_graph = self._first_graph or graph

        def replay(_inputs: object = forward) -> None:  # a graph does not keep the tensors that it reads alive
            graph.replay()

        replay()
        return Recording(result, replay)

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    @operation
    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return rowwise.add_norm(x, None, None, gain, eps)

    @operation
    def mix(self, y: Tensor, shares: Tensor) -> Tensor:
        return routing.mix(y, shares, shares.shape[1], y.dtype)

    @operation
    def attend(
        self,
        q: Tensor,
        pages: LayerPages,
        rows: PagedRows,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        return attention.attend(q, pages, rows, scale, softcap, sinks, self.chip)
