"""Streams tensors from a checkpoint into the back end's own storage, a slice at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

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


class Weights:
    """Gives a model its shard of each tensor that it asks for.

    With no source they are random, and quantised as `dummy_codings` says. `WeightTally` answers the same calls.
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
        self.key_gains: dict[str, Tensor] = {}  # of the last layer of each kind that owns a cache
        self._source = source
        self._random = RandomSource(0 if source else _SLICE_ELEMENTS, backend.device)
        self._dummy_codings = dummy_codings
        self._format = _format(rounding(quantization))
        self._table_format = _format(rounding(quantization, table=True))
        self._gain_offset = 1 if source is None else 0 if source.whole_gains else FAMILIES[spec.family].gain_offset
        self._unread = dict(source.shapes) if source else {}
        # A fine-tune may have resized the table and not its config.
        self.vocab_size = self._unread.get(EMBEDDING, (spec.vocab_size,))[0]
        total = (sum(map(math.prod, self._unread.values())) or spec.matrix_parameters) // shard.ranks
        style = {"unit": "", "unit_scale": True, "mininterval": 0.5, "delay": 0.5}
        self._progress = tqdm(total=total, desc="Loading weights", disable=shard.rank > 0, **style)  # type: ignore[call-overload]

    def matrix(
        self, parts: dict[str, int], inputs: int, output_unit: int = 0, input_unit: int = 0, exact: bool = False
    ) -> Matrix | SideBySide:
        """Named matrices of the given heights, stacked. An `exact` one is too small and sensitive to quantise."""
        columns, form = self.shard.span(inputs, input_unit), None if exact else self._format
        pieces = []
        for name, outputs in parts.items():
            rows = self.shard.span(outputs, output_unit)
            slices = self._slices(name, (outputs, inputs), [rows], columns, form)
            first = next(slices)
            pieces.append((getattr(first, "format", None), len(rows), itertools.chain([first], slices)))
        matrices = []
        for _, group in itertools.groupby(pieces, key=lambda piece: piece[0]):  # a file may mix formats
            _, heights, runs = zip(*group, strict=True)
            matrices.append(self._counted(self.backend.matrix(sum(heights), len(columns), itertools.chain(*runs))))
        return matrices[0] if len(matrices) == 1 else SideBySide(matrices, self.backend.plain)

    def stack(
        self, name: str, shape: tuple[int, int, int], rows: Sequence[range] = (), columns: range | None = None
    ) -> Matrix:
        """Matrices one above another, for `Matrix.grouped`."""
        rows, columns = rows or [range(shape[0] * shape[1])], columns or range(shape[2])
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

    def lookup(self, name: str, rows: int, width: int) -> Callable[[Tensor], Tensor]:
        """A table that is only ever indexed. A CPU leaves it in its file."""
        if not profile_of(self.backend.device.type).is_host:
            return self._table(name, rows, width).rows
        self._claim(name, (rows, width))
        self._progress.update(rows * width // self.shard.ranks)
        read = self._source.lookup(name) if self._source else self._random.lookup(width)
        return functools.partial(self.backend.plain, lambda ids: read(ids).to(self.backend.activation_dtype))

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A small one, whole and in float32."""
        self.nbytes += 4 * math.prod(shape)
        return self._on_host(name, shape).to(self.backend.device)

    def vector(self, parts: dict[str, int], unit: int = 0) -> Tensor:
        spans = {name: self.shard.span(size, unit) for name, size in parts.items()}
        return torch.cat([self.tensor(name, parts[name])[span.start : span.stop] for name, span in spans.items()])

    def gain(self, norm: str, width: int) -> Tensor:
        return self.tensor(f"{norm}.weight", width) + self._gain_offset

    def scalar(self, name: str) -> float:
        return float(self._on_host(name, (1,))) if self._source else 1.0

    def rounded(self, constant: float) -> float:
        """Gemma was trained with its scales rounded to the weights' type."""
        return torch.tensor(constant, dtype=self.backend.dtype).item()

    def stacked(self, vectors: list[Tensor]) -> Tensor:
        return torch.stack(vectors)

    def discard(self, *prefixes: str) -> None:
        for name in [name for name in self._unread if name.startswith(prefixes)]:
            self._progress.update(math.prod(self._unread.pop(name)) // self.shard.ranks)

    def finish(self) -> None:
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
        own = self.shard.span(rows, 1)
        slices = self._slices(name, (rows, width), [own], range(width), self._table_format)
        return self.shard.whole_table(self._counted(self.backend.matrix(len(own), width, slices)), rows)

    def _head_is_a_copy(self, width: int) -> bool:
        assert self._source
        read = self._source.read
        return self._unread[HEAD] == self._unread.get(EMBEDDING) == (self.vocab_size, width) and all(
            torch.equal(dense(read(HEAD, *span)).float(), dense(read(EMBEDDING, *span)).float())
            for span in _spans(range(self.vocab_size), width)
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
        for start, stop in (span for run in rows for span in _spans(run, shape[-1])):
            piece = self._source.read(name, start, stop) if self._source else self._dummy(name, stop - start, shape[-1])
            if len(columns) < shape[-1]:
                ends = columns.start, columns.stop
                piece = piece.columns(*ends) if isinstance(piece, Quantised) else piece[:, slice(*ends)]
            if isinstance(piece, Quantised):
                yield piece.dequantised() if self.backend.dtype == torch.float32 and not self._format else piece
            else:
                yield quantise(piece.to(self.backend.device), form) if form else piece
            self._progress.update((stop - start) * len(columns))

    def _dummy(self, name: str, rows: int, width: int) -> Rows:
        if form := _format(self._dummy_codings(name, width)):
            return self._random.quantised(form, rows, width)
        return self._random.values((rows, width))


def _format(coding: Coding | None) -> Format | None:
    return format_of(coding) if coding else None


def _spans(rows: range, width: int) -> list[tuple[int, int]]:
    step = max(1, _SLICE_ELEMENTS // width)
    return [(start, min(start + step, rows.stop)) for start in rows[::step]]
