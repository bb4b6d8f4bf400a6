"""Runs decode steps by replaying a recording on new inputs: a CUDA graph, or a list of bound calls on a CPU.

Steps are padded to a few sizes, and their inputs go to buffers that never move. Each row is a run of its own, so
drafts change no shape.
"""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from transom.runner.batch import SEQUENCE, TOKENS, BatchBuilder, DeviceInputs
from transom.runner.inputs import StepInputs
from transom_kernels.backend import Backend
from transom_kernels.transfer import staged, upload


class Replayer:
    """Owns the fixed input buffers, and a recording for each size of step that was met lately."""

    def __init__(
        self, backend: Backend, batches: BatchBuilder, sizes: list[int], table_widths: dict[str, int], spare_page: int
    ) -> None:
        self.sizes = sizes
        self._backend = backend
        self._batches = batches
        self._spare = max(sizes, default=0)  # padding rows belong to this sequence, which has only the spare page
        self._tables = {
            name: torch.full((self._spare + 1, width), spare_page, dtype=torch.int32, device=backend.device)
            for name, width in table_widths.items()
        }
        self._vectors = {size: upload(batches.empty_vectors(size), backend.device) for size in sizes}
        self._inputs = {
            size: DeviceInputs(vectors[TOKENS, :size], batches.paged_rows(vectors, self._tables, [1] * size))
            for size, vectors in self._vectors.items()
        }
        self._recordings: OrderedDict[int, tuple[Tensor, Callable[[], None]]] = OrderedDict()

    def upload(self, inputs: StepInputs) -> DeviceInputs | None:
        """Fill the buffers, or return None for a step that cannot be replayed."""
        count = len(inputs.tokens)
        size = next((size for size in self.sizes if size >= count), None)
        if size is None or not inputs.replayable:
            return None
        device = self._backend.device
        vectors = self._batches.vectors(inputs, size)
        vectors[SEQUENCE, count:] = self._spare
        self._vectors[size].copy_(staged(vectors, device), non_blocking=True)
        for name, table in inputs.tables.items():
            self._tables[name][: table.shape[0], : table.shape[1]].copy_(upload(table, device))
        return self._inputs[size]

    def run(self, inputs: DeviceInputs, forward: Callable[[DeviceInputs], Tensor]) -> Tensor:
        """The result is valid until the next call."""
        size = len(inputs.tokens)
        if size not in self._recordings:
            if len(self._recordings) == self._backend.recordings_kept:
                self._recordings.popitem(last=False)
            self._recordings[size] = self._backend.record(lambda: forward(inputs))
            return self._recordings[size][0]
        self._recordings.move_to_end(size)
        result, replay = self._recordings[size]
        replay()
        return result
