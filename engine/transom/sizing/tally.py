"""Weighs a model by building it from its family's own code, with no values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from transom.description.devices import DeviceProfile
from transom.description.shard import Shard
from transom.loading.codings import ROUNDINGS, Coding, Codings, rounding
from transom.loading.tensors import EMBEDDING, HEAD
from transom.options import EngineOptions
from transom_kernels.geometry import ceil_div, round_up

_STRIP = 32  # packed codes come this many columns at a time
_HEAD_NORM_BYTES = 8  # for each row of a head's copy


class Placeholder:
    """Stands for a tensor, or the back end, while a model is built. Whatever is done to it gives it back."""

    def _itself(self, *args: Any, **kwargs: Any) -> Self:
        return self

    __call__ = __getitem__ = __add__ = __mul__ = __truediv__ = _itself

    def __getattr__(self, name: str) -> Self:
        return self


_NOTHING = Placeholder()


class HeldTable(NamedTuple):
    """One rank's rows of an embedding or a head."""

    rows: int
    width: int
    coding: Coding | None


class WeightTally:
    """`Weights` with no values, which adds up the bytes that one rank would hold."""

    def __init__(
        self, *, vocab_size: int, codings: Codings, options: EngineOptions, profile: DeviceProfile, shard: Shard
    ) -> None:
        self.nbytes = 0
        self.backend = _NOTHING
        self.shard = shard
        self._vocab_size = vocab_size
        self._codings = codings
        self._options = options
        self._profile = profile
        self._head: HeldTable | None = None

    @property
    def head_copy_bytes(self) -> int:
        """The int8 copy that a CPU keeps of a head that is whole and not quantised."""
        head = self._head
        if head is None or head.coding or self.shard.ranks > 1 or not self._profile.copies_head:
            return 0
        return self._matrix_bytes(head.rows, head.width, ROUNDINGS["int8"]) + _HEAD_NORM_BYTES * head.rows

    def matrix(
        self, parts: dict[str, int], inputs: int, *, output_unit: int = 0, input_unit: int = 0, exact: bool = False
    ) -> Placeholder:
        columns = self.shard.part(inputs, input_unit)
        rounded = None if exact else rounding(self._options.quantization)
        for coding, names in itertools.groupby(parts, lambda name: self._held_as(name, inputs, columns, rounded)):
            rows = sum(len(self.shard.part(parts[name], output_unit)) for name in names)
            self.nbytes += self._matrix_bytes(rows, len(columns), coding)
        return _NOTHING

    def expert_matrices(
        self, name: str, shape: tuple[int, int, int], *, rows: Sequence[range] = (), columns: range | None = None
    ) -> Placeholder:
        count, height, width = shape
        columns = columns or range(width)
        coding = self._held_as(name, width, columns, rounding(self._options.quantization))
        self.nbytes += self._matrix_bytes(sum(map(len, rows)) or count * height, len(columns), coding)
        return _NOTHING

    def embedding_and_head(self, width: int, tied: bool) -> tuple[Placeholder, Placeholder]:
        embedding = self._table(EMBEDDING, self._vocab_size, width)
        self._head = embedding if tied else self._table(HEAD, self._vocab_size, width)
        return _NOTHING, _NOTHING

    def reordered(self, table: Placeholder, order: Placeholder, shape: tuple[int, int]) -> Placeholder:
        rows, width = shape
        self.nbytes += self._matrix_bytes(rows, width, coding=None)
        return _NOTHING

    def lookup(self, name: str, rows: int, width: int) -> Placeholder:
        if not self._profile.is_host:
            self._table(name, rows, width)
        return _NOTHING

    def tensor(self, name: str, *shape: int) -> Placeholder:
        self.nbytes += 4 * math.prod(shape)
        return _NOTHING

    def vector(self, parts: dict[str, int], unit: int = 0) -> Placeholder:
        return self.tensor("", sum(parts.values()))

    def gain(self, norm: str, width: int) -> Placeholder:
        return self.tensor(norm, width)

    # These hold no memory of their own.
    scalar = rounded = discard = _NOTHING

    def _table(self, name: str, rows: int, width: int) -> HeldTable:
        coding = self._held_as(name, width, range(width), rounding(self._options.quantization, table=True))
        table = HeldTable(rows=len(self.shard.part(rows, 1)), width=width, coding=coding)
        self.nbytes += self._matrix_bytes(table.rows, width, coding)
        return table

    def _held_as(self, name: str, width: int, columns: range, rounded: Coding | None) -> Coding | None:
        saved = self._codings(name, width)
        if saved is None or (saved.block and columns.start % saved.block):  # a cut inside a block widens it
            return rounded
        widened = self._options.dtype == "float32" and not self._options.quantization
        return None if widened else saved

    def _matrix_bytes(self, rows: int, columns: int, coding: Coding | None) -> int:
        profile = self._profile
        rows = round_up(rows, profile.row_multiple)
        if coding is None:
            return rows * columns * self._options.weight_itemsize
        depth = round_up(columns, _STRIP)
        block = coding.block or depth
        code_bytes = round_up(depth * coding.bits // 8, profile.code_multiple)
        return rows * (code_bytes + ceil_div(depth, block) * coding.block_header_bytes)
