"""Streams tensors from a checkpoint into the back end's own storage, a slice at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from transom.description.devices import profile_of
from transom.description.shard import Shard
from transom.description.spec import ModelSpec
from transom.errors import StartupError
from transom.loading.codings import Coding, Codings, rounding, unquantised
from transom.loading.gguf.block_types import format_of
from transom.loading.random_source import RandomSource
from transom.loading.tensors import EMBEDDING, HEAD, TensorSource
from transom.models.registry import FAMILIES
from transom_kernels.backend import Backend
from transom_kernels.quantised import Format, Quantised, Rows, dense, quantise
from transom_kernels.weights import Matrix, SideBySide

_SLICE_ELEMENTS = 1 << 21
_REORDERED_ROWS = 4096  # at a time


class _Part(NamedTuple):
    """One named matrix among several that are fused."""

    format: Format | None
    height: int
    slices: Iterator[Rows]


class WeightLoader:
    """`Weights` from a checkpoint. It keeps no tensor, only the count of their bytes and the names still unread.

    With no source they are random, and quantised as `dummy_codings` says.
    """

    def __init__(
        self,
        source: TensorSource | None,
        spec: ModelSpec,
        backend: Backend,
        shard: Shard,
        quantization: str | None,
        dummy_codings: Codings = unquantised,
    ) -> None:
        self.backend = backend
        self.shard = shard
        self.nbytes = 0
        self._source = source
        self._random = RandomSource(0 if source else _SLICE_ELEMENTS, backend.device)
        self._dummy_codings = dummy_codings
        self._format = _format(rounding(quantization))
        self._table_format = _format(rounding(quantization, table=True))
        self._gain_offset = _gain_offset(source, spec)
        self._unread = dict(source.shapes) if source else {}
        # A fine-tune may have resized the table and not its config.
        self.vocab_size = self._unread.get(EMBEDDING, (spec.vocab_size,))[0]
        total = (sum(map(math.prod, self._unread.values())) or spec.matrix_parameters) // shard.ranks
        self._progress = tqdm(
            total=total,
            desc="Loading weights",
            disable=shard.rank > 0 or None,
            unit="",
            unit_scale=True,
            mininterval=0.5,
            delay=0.5,
        )

    def matrix(
        self, parts: dict[str, int], inputs: int, *, output_unit: int = 0, input_unit: int = 0, exact: bool = False
    ) -> Matrix | SideBySide:
        columns = self.shard.part(inputs, input_unit)
        form = None if exact else self._format
        opened = []
        for name, outputs in parts.items():
            rows = self.shard.part(outputs, output_unit)
            slices = self._slices(name, (outputs, inputs), [rows], columns, form)
            first = next(slices)  # only a slice shows which format it will be held in
            held_as = first.format if isinstance(first, Quantised) else None
            opened.append(_Part(format=held_as, height=len(rows), slices=itertools.chain([first], slices)))
        matrices = []
        for _, group in itertools.groupby(opened, key=lambda part: part.format):  # a file may mix formats
            alike = list(group)
            height = sum(part.height for part in alike)
            slices = itertools.chain.from_iterable(part.slices for part in alike)
            matrices.append(self._counted(self.backend.matrix(height, len(columns), slices)))
        return matrices[0] if len(matrices) == 1 else SideBySide(matrices, self.backend.plain)

    def expert_matrices(
        self, name: str, shape: tuple[int, int, int], *, rows: Sequence[range] = (), columns: range | None = None
    ) -> Matrix:
        count, height, width = shape
        rows = rows or [range(count * height)]
        columns = columns or range(width)
        slices = self._slices(name, shape, rows, columns, self._format)
        return self._counted(self.backend.matrix(sum(map(len, rows)), len(columns), slices))

    def embedding_and_head(self, width: int, tied: bool) -> tuple[Matrix, Matrix]:
        """A saved head wins over a config that calls it tied. A saved copy of the embedding is not kept twice."""
        if HEAD in self._unread:
            tied = self._head_is_a_copy(width)
        embedding = self._table(EMBEDDING, self.vocab_size, width)
        if tied:
            self.discard(HEAD)
        return embedding, embedding if tied else self._table(HEAD, self.vocab_size, width)

    def reordered(self, table: Matrix, order: Tensor, shape: tuple[int, int]) -> Matrix:
        rows, width = shape
        return self._counted(self.backend.matrix(rows, width, map(table.rows, order.split(_REORDERED_ROWS))))

    def lookup(self, name: str, rows: int, width: int) -> Callable[[Tensor], Tensor]:
        """A CPU leaves the table in its file."""
        if not profile_of(self.backend.device.type).is_host:
            return self._table(name, rows, width).rows
        self._claim(name, (rows, width))
        self._progress.update(rows * width // self.shard.ranks)
        read = self._source.lookup(name) if self._source else self._random.lookup(width)
        return functools.partial(self.backend.plain, lambda ids: read(ids).to(self.backend.activation_dtype))

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.nbytes += 4 * math.prod(shape)
        return self._on_host(name, shape).to(self.backend.device)

    def vector(self, parts: dict[str, int], unit: int = 0) -> Tensor:
        pieces = []
        for name, size in parts.items():
            own = self.shard.part(size, unit)
            pieces.append(self.tensor(name, size)[own.start : own.stop])
        return torch.cat(pieces)

    def gain(self, norm: str, width: int) -> Tensor:
        return self.tensor(f"{norm}.weight", width) + self._gain_offset

    def scalar(self, name: str) -> float:
        return float(self._on_host(name, (1,))) if self._source else 1.0

    def rounded(self, constant: float) -> float:
        return torch.tensor(constant, dtype=self.backend.dtype).item()

    def discard(self, *prefixes: str) -> None:
        for name in [name for name in self._unread if name.startswith(prefixes)]:
            self._progress.update(math.prod(self._unread.pop(name)) // self.shard.ranks)

    def finish(self) -> None:
        """Call once the model is built. It refuses a checkpoint with tensors that the model never asked for."""
        self._progress.close()
        self._random.release()
        if self._unread:
            raise StartupError(
                f"The checkpoint has {len(self._unread)} tensors that its config gives no place, such as "
                f"{min(self._unread)}; use a plain text-generation checkpoint with its own config."
            )

    def _counted(self, matrix: Matrix) -> Matrix:
        self.nbytes += matrix.nbytes
        return matrix

    def _table(self, name: str, rows: int, width: int) -> Matrix:
        own = self.shard.part(rows, 1)
        slices = self._slices(name, (rows, width), [own], range(width), self._table_format)
        return self.shard.whole_table(self._counted(self.backend.matrix(len(own), width, slices)), rows)

    def _head_is_a_copy(self, width: int) -> bool:
        assert self._source
        read = self._source.read
        return self._unread[HEAD] == self._unread.get(EMBEDDING) == (self.vocab_size, width) and all(
            torch.equal(dense(read(HEAD, start, stop)).float(), dense(read(EMBEDDING, start, stop)).float())
            for start, stop in _slice_bounds(range(self.vocab_size), width)
        )

    def _claim(self, name: str, shape: tuple[int, ...]) -> None:
        if self._source and (saved := self._unread.pop(name, None)) != shape:
            self._progress.close()
            problem = "is missing" if saved is None else f"has shape {list(saved)}, not {list(shape)}"
            raise StartupError(f"The checkpoint's {name} {problem}; check that the weights and config belong together.")

    def _on_host(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self._claim(name, shape)
        self._progress.update(math.prod(shape) // self.shard.ranks)
        read = self._source.read(name, 0, shape[0]) if self._source else self._random.values(shape)
        return dense(read).to(torch.float32, copy=True)

    def _slices(
        self, name: str, shape: tuple[int, ...], rows: Sequence[range], columns: range, form: Format | None
    ) -> Iterator[Rows]:
        self._claim(name, shape)
        for start, stop in (bounds for run in rows for bounds in _slice_bounds(run, shape[-1])):
            piece = self._source.read(name, start, stop) if self._source else self._dummy(name, stop - start, shape[-1])
            if len(columns) < shape[-1]:
                piece = _cut(piece, columns)
            if isinstance(piece, Quantised):
                yield piece.dequantised() if self.backend.dtype == torch.float32 and not self._format else piece
            else:
                yield quantise(piece.to(self.backend.device), form) if form else piece
            self._progress.update((stop - start) * len(columns))

    def _dummy(self, name: str, rows: int, width: int) -> Rows:
        if form := _format(self._dummy_codings(name, width)):
            return self._random.quantised(form, rows, width)
        return self._random.values((rows, width))


def _gain_offset(source: TensorSource | None, spec: ModelSpec) -> float:
    if source is None:
        return 1.0  # random gains are then near one
    return 0.0 if source.whole_gains else FAMILIES[spec.family].gain_offset


def _cut(rows: Rows, columns: range) -> Rows:
    if isinstance(rows, Quantised):
        return rows.columns(columns.start, columns.stop)
    return rows[:, columns.start : columns.stop]


def _format(coding: Coding | None) -> Format | None:
    return format_of(coding) if coding else None


def _slice_bounds(rows: range, width: int) -> list[tuple[int, int]]:
    step = max(1, _SLICE_ELEMENTS // width)
    return [(start, min(start + step, rows.stop)) for start in rows[::step]]
