"""Hands tensors to the numba kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transom_kernels.backend import Backend, Recording, Tensors
from transom_kernels.cpu import attention, blocks, rowwise, team
from transom_kernels.cpu.head import CpuHead, ScreenedHead
from transom_kernels.cpu.matrix import PackedMatrix, Workspace
from transom_kernels.cpu.memory import Slabs, residency_flags, untouched_zeros
from transom_kernels.cpu.tape import Tape
from transom_kernels.geometry import Activation, HeadNorms
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.quantised import Rows
from transom_kernels.reference.rowwise import mix, route
from transom_kernels.replay import operation
from transom_kernels.weights import Head, Matrix

_NO_VECTOR = np.empty(0, np.float32)
_NO_MATRIX = np.empty((0, 0), np.float32)
_NO_NORMS = HeadNorms(torch.empty(0, 0), 0.0)
_NO_ROWS = blocks.RowArrays(
    table=np.empty((0, 0), np.int32),
    sequence=np.empty(0, np.int32),
    position=np.empty(0, np.int32),
    first=np.empty(0, np.int32),
    last=np.empty(0, np.int32),
)


class CpuBackend(Backend):
    """Runs each operation as a numba kernel on the process's thread team, and replays by a tape of those calls."""

    # Padding would cost real work here. A recording keeps every activation, and large steps hardly notice the Python.
    replay_sizes = tuple(range(1, 17))
    recordings_kept = 6

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self._threads = threads
        team.resize(threads)
        torch.set_num_threads(threads)
        self._workspace = Workspace(Slabs(), Tape())
        self._run = self._workspace.tape.run
        self._page_arrays = functools.cache(blocks.arrays_of_pages)
        self._residency = functools.cache(residency_flags)
        self._row_arrays = functools.lru_cache(maxsize=4)(blocks.arrays_of_rows)

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """torch keeps to one thread. Its others would spin against the team, and wait for each other to arrive."""
        team.resize(self._threads)
        outside = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(outside)

    def arena(self, pages: int, page_elements: int, dtype: torch.dtype) -> Tensor:
        return untouched_zeros(pages * page_elements * dtype.itemsize).view(dtype).view(pages, -1)

    def matrix(self, outputs: int, inputs: int, slices: Iterable[Rows]) -> Matrix:
        return PackedMatrix(outputs, inputs, slices, self.dtype, self._workspace)

    def head(self, matrix: Matrix, softcap: float | None) -> Head:
        """A quantised one is small already, and gains nothing from screening."""
        if isinstance(matrix, PackedMatrix) and isinstance(matrix.layout, torch.dtype):
            return ScreenedHead(matrix, softcap)
        return CpuHead(matrix, softcap)

    def _record(self, forward: Callable[[], Tensor]) -> Recording:
        return self._workspace.tape.record(forward)

    @operation
    def plain(self, function: Callable[..., Tensors], *args: Any) -> Tensors:
        return self._workspace.tape.run_plain(function, *args)

    @operation
    def hstack(self, parts: list[Tensor]) -> Tensor:
        out = np.empty((len(parts[0]), sum(part.shape[1] for part in parts)), np.float32)
        column = 0
        for part in parts:
            self._run(rowwise.place_columns, part.numpy(), column, out)
            column += part.shape[1]
        return torch.from_numpy(out)

    @operation
    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        self._run(rowwise.add_norm, x.numpy(), _NO_MATRIX, _NO_VECTOR, gain.numpy(), eps, 1.0, out)
        return torch.from_numpy(out)

    @operation
    def add_norm(
        self, stream: Tensor, update: Tensor, update_gain: Tensor | None, gain: Tensor, eps: float, scale: float = 1.0
    ) -> Tensor:
        out = np.empty(stream.shape, np.float32)
        first_gain = _NO_VECTOR if update_gain is None else update_gain.numpy()
        self._run(rowwise.add_norm, stream.numpy(), update.numpy(), first_gain, gain.numpy(), eps, scale, out)
        return torch.from_numpy(out)

    @operation
    def gated(self, x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
        gates = x.numpy()
        out = np.empty((len(gates), gates.shape[1] // (2 if up is None else 1)), np.float32)
        self._run(rowwise.gated, gates, gates if up is None else up.numpy(), np.array(activation, np.float32), out)
        return torch.from_numpy(out)

    def route(self, scores: Tensor, choices: int, scales: Tensor | None) -> tuple[Tensor, ...]:
        return self.plain(route, scores, choices, scales)

    def mix(self, y: Tensor, shares: Tensor) -> Tensor:
        return self.plain(mix, y, shares)

    @operation
    def rotate_and_store(
        self, qkv: Tensor, norms: HeadNorms | None, rotation: Tensor, pages: LayerPages, rows: PagedRows | None
    ) -> Tensor:
        shape = pages.shape
        fused = qkv.numpy()
        heads = (fused.shape[1] - (shape.projected_width if rows else 0)) // shape.key_width
        q = np.empty((len(fused), heads, shape.query_width), np.float32)
        norms = norms or _NO_NORMS
        arena, geometry = self._page_arrays(pages)
        written = self._row_arrays(rows) if rows else _NO_ROWS
        self._run(
            blocks.rotate_and_store,
            fused,
            norms.gains.numpy(),
            norms.eps,
            norms.values,
            rotation.numpy(),
            arena,
            self._residency(pages.arena),
            geometry,
            written.table,
            written.sequence,
            written.position,
            q,
        )
        return torch.from_numpy(q)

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
        queries = q.numpy()
        count, heads, _ = queries.shape
        out = np.empty((count, heads, pages.shape.value_width), np.float32)
        arena, geometry = self._page_arrays(pages)
        own = self._row_arrays(rows)
        tiles = rows.tiles(max(1, attention.TILE_QUERIES * pages.shape.heads // heads))
        self._run(
            attention.attend,
            queries,
            arena,
            geometry,
            own.table,
            own.sequence,
            own.first,
            own.last,
            tiles.numpy(),
            scale,
            float(softcap or 0),
            _NO_VECTOR if sinks is None else sinks.numpy(),
            out,
        )
        return torch.from_numpy(out.reshape(count, heads * pages.shape.value_width))
