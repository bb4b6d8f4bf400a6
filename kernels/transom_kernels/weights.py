"""Weights, as objects whose storage belongs to a back end."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from torch import Tensor

from transom_kernels.sampling import Sampling

Slice = TypeVar("Slice")


def peek(slices: Iterable[Slice]) -> tuple[Slice, Iterator[Slice]]:
    """A matrix's first slice, which shows its format, and all of its slices. They can be read only once."""
    rest = iter(slices)
    first = next(rest)
    return first, itertools.chain([first], rest)


class Matrix(Protocol):
    """An `[outputs, inputs]` weight."""

    @property
    def nbytes(self) -> int: ...

    def linear(self, x: Tensor) -> Tensor:
        """`[rows, inputs]` to `[rows, outputs]`."""

    def rows(self, ids: Tensor) -> Tensor:
        """An embedding lookup: `[count]` to `[count, inputs]`."""

    def grouped(self, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
        """Treat the weight as a stack of matrices with `outputs` rows each, and apply the chosen ones.

        `experts` is int32 `[rows, choices]`. `x` has a row for each of its rows, or for each choice. The result is
        `[rows * choices, outputs]`.
        """


class SideBySide:
    """Matrices of different formats that take the same input."""

    def __init__(self, matrices: list[Matrix], hstack: Callable[[list[Tensor]], Tensor]) -> None:
        self._matrices = matrices
        self._hstack = hstack

    def linear(self, x: Tensor) -> Tensor:
        return self._hstack([matrix.linear(x) for matrix in self._matrices])


class Head:
    """The output matrix and the draw. They are one object so that a back end can skip logits that cannot win."""

    def __init__(self, matrix: Matrix, softcap: float | None, draw: Callable[[Tensor, Sampling], Tensor]) -> None:
        self._matrix = matrix
        self._softcap = softcap
        self.draw = draw
        self.extra_bytes = 0  # held beside the matrix

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._matrix.linear(hidden).float()
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def sample(self, hidden: Tensor, sampling: Sampling) -> Tensor:
        """One token for each row."""
        return self.draw(self.logits(hidden), sampling)
