"""Tensors that stay in their files until rows of them are asked for. Each format builds its source from these."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from transom.loading.open_file import OpenFile
from transom_kernels.quantised import Format, Quantised, Rows, dense

_LONGEST_GAP = 4  # rows; up to this, reading what lies between costs less than a call for each


@dataclass(frozen=True)
class Extent:
    """An array in a file."""

    file: OpenFile
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def unbind(self) -> list["Extent"]:
        size = self.nbytes // self.shape[0]
        return [Extent(self.file, self.offset + i * size, self.shape[1:], self.dtype) for i in range(self.shape[0])]

    def take(self, rows: Tensor) -> Tensor:
        """A copy of some rows, or of a vector's elements."""
        width = self.shape[-1] if len(self.shape) > 1 else 1
        if len(rows):
            values = self._read(rows.long(), width * self.dtype.itemsize).view(self.dtype)
        else:
            values = torch.empty(0, width, dtype=self.dtype)
        return values if len(self.shape) > 1 else values.flatten()

    def _read(self, rows: Tensor, row_bytes: int) -> Tensor:
        first = int(rows.min())
        span = int(rows.max()) + 1 - first
        if first < 0 or (first + span) * row_bytes > self.nbytes:
            raise IndexError(f"rows {first} to {first + span - 1} are outside a tensor of shape {self.shape}")
        if span > _LONGEST_GAP * len(rows):
            return self._runs((self.offset + rows * row_bytes).tolist(), row_bytes)
        table = self._runs([self.offset + first * row_bytes], span * row_bytes).view(span, row_bytes)
        in_order = torch.equal(rows, torch.arange(first, first + span))
        return table if in_order else table.index_select(0, rows - first)

    def _runs(self, offsets: list[int], run_bytes: int) -> Tensor:
        runs = torch.empty(len(offsets), run_bytes, dtype=torch.uint8)
        self.file.read_into(runs.numpy().reshape(-1).data, offsets)
        return runs

    def stored(self) -> "Stored":
        return Stored(self.shape, self.take)


@dataclass(frozen=True)
class Stored:
    """A tensor that is read a few rows at a time. Each rearrangement gives a new one, and reads nothing."""

    shape: tuple[int, ...]
    take: Callable[[Tensor], Rows]  # from row numbers: a vector's rows are its elements, and a stack is one tall matrix
    format: Format | None = None  # where `take` gives `Quantised`

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1] if len(self.shape) > 1 else self.shape)

    def whole(self) -> Tensor:
        return dense(self.take(torch.arange(self.rows))).view(self.shape)

    def unpacked(self) -> "Stored":
        return Stored(self.shape, lambda rows: dense(self.take(rows)))

    def reordered(self, saved_rows: Callable[[Tensor], Tensor]) -> "Stored":
        return dataclasses.replace(self, take=lambda rows: self.take(saved_rows(rows)))

    def deinterleaved(self, period: int) -> "Stored":
        return self.reordered(lambda rows: interleaved(rows, period))

    def unbind(self) -> list["Stored"]:
        """The matrices of a stack."""
        count, height = self.shape[:2]
        one = dataclasses.replace(self, shape=self.shape[1:])
        return [one.reordered(torch.tensor(index * height).add) for index in range(count)]


def interleaved(positions: Tensor, period: int) -> Tensor:
    """Where positions lie once the two halves of each period are shuffled into each other."""
    within = positions % period
    half = period // 2
    return positions - within + 2 * (within % half) + within // half


def stacked(parts: Sequence[Stored], shape: tuple[int, ...]) -> Stored:
    """Matrices of one shape, end to end. They stay packed only if they share a format."""
    if len({part.format for part in parts}) > 1:
        parts = [part.unpacked() for part in parts]
    height = parts[0].rows

    def take(rows: Tensor) -> Rows:
        owners, counts = (rows // height).unique_consecutive(return_counts=True)
        runs = zip(owners.tolist(), (rows % height).split(counts.tolist()), strict=True)
        return _joined([parts[owner].take(run) for owner, run in runs])

    return Stored(shape, take, parts[0].format)


def gate_and_up(gates: Sequence[Stored], ups: Sequence[Stored]) -> Stored:
    """Each expert's two input matrices, as the one stack that models ask for."""
    width, hidden = gates[0].shape
    return stacked([part for pair in zip(gates, ups, strict=True) for part in pair], (len(gates), 2 * width, hidden))


def _joined(pieces: list[Rows]) -> Rows:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if not isinstance(first, Quantised):
        return torch.cat([dense(piece) for piece in pieces])
    return first.with_parts(torch.cat([getattr(piece, name) for piece in pieces]) for name in first.parts)


@dataclass
class StoredSource:
    """The `TensorSource` that every file format gives: its tensors by name, still unread."""

    text: dict[str, Stored]
    whole_gains: bool
    media: dict[str, Stored] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.shapes = {name: tensor.shape for name, tensor in self.text.items()}

    def read(self, name: str, start: int, stop: int) -> Rows:
        return self.text[name].take(torch.arange(start, stop))

    def lookup(self, name: str) -> Callable[[Tensor], Tensor]:
        take = self.text[name].take
        return lambda rows: dense(take(rows.long())).float()

    def media_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, tensor.whole()) for name, tensor in self.media.items())
