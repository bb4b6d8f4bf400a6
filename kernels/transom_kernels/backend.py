"""The operations that models are written in. `reference` defines what each one computes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, final

import torch
from torch import Tensor

from transom_kernels.geometry import Activation, HeadNorms
from transom_kernels.paging import LayerPages, PagedRows
from transom_kernels.quantised import Rows
from transom_kernels.replay import ReplayGuard
from transom_kernels.weights import Head, Matrix

Tensors = TypeVar("Tensors", Tensor, tuple[Tensor, ...])


class Recording(NamedTuple):
    result: Tensor
    replay: Callable[[], None]  # computes `result` again, in place, from what the same input tensors now hold


class Backend(ABC):
    """One kind of device's way to run a model. It changes only the cache, and tensors that it is told to.

    Tensors are contiguous and have one row for each token; there may be none. Gains and rotations are float32.
    No operation has a default, since only a back end knows how its work is replayed.
    """

    asynchronous = False  # whether operations return before they have run, so that steps can overlap
    replay_sizes: tuple[int, ...] = ()  # decode steps are padded to one of these row counts, and recorded
    recordings_kept: int | None = None  # None keeps one for each size

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights that are not quantised
        self.activation_dtype = dtype

    def stepping(self) -> contextlib.AbstractContextManager[None]:
        """Entered around each step, on the thread that runs it. Loading and media encoders stay outside."""
        return contextlib.nullcontext()

    @final
    def record(self, forward: Callable[[], Tensor]) -> Recording:
        """Run `forward`, so that it can be replayed. Raises `ReplayError` if it computes outside the back end."""

        def guarded() -> Tensor:
            with ReplayGuard():
                return forward()

        return self._record(guarded)

    @abstractmethod
    def _record(self, forward: Callable[[], Tensor]) -> Recording: ...

    @abstractmethod
    def arena(self, pages: int, page_elements: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised cache memory."""

    @abstractmethod
    def matrix(self, outputs: int, inputs: int, slices: Iterable[Rows]) -> Matrix:
        """Build a weight from consecutive slices of its rows, all of one format, so that it is never held twice."""

    @abstractmethod
    def head(self, matrix: Matrix, softcap: float | None) -> Head: ...

    @abstractmethod
    def plain(self, function: Callable[..., Tensors], *args: Any) -> Tensors:
        """Run torch code that has no kernel of its own. It must never read a device's values on the host."""

    @abstractmethod
    def hstack(self, parts: list[Tensor], /) -> Tensor:
        """Each row's parts, side by side."""

    @abstractmethod
    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """RMS norm of each row."""

    @abstractmethod
    def add_norm(
        self, stream: Tensor, update: Tensor, update_gain: Tensor | None, gain: Tensor, eps: float, scale: float = 1.0
    ) -> Tensor:
        """In place, add `update`, normed first if it has a gain, to `stream` and scale the sum. Return its norm."""

    @abstractmethod
    def gated(self, x: Tensor, activation: Activation, up: Tensor | None = None) -> Tensor:
        """`x` is the gate. With no `up`, it is each row's second half."""

    @abstractmethod
    def route(self, scores: Tensor, choices: int, scales: Tensor | None) -> tuple[Tensor, ...]:
        """Each row's best experts, as int32, and in float32 the softmax of their scores times their own `scales`."""

    @abstractmethod
    def mix(self, y: Tensor, shares: Tensor) -> Tensor:
        """Each row's weighted sum over its experts: `[rows * choices, width]` and `[rows, choices]` to one row each."""

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, norms: HeadNorms | None, rotation: Tensor, pages: LayerPages, rows: PagedRows | None
    ) -> Tensor:
        """Norm and rotate queries and keys, write keys and values, and return the queries.

        `rotation` is `[rows, key width]`: cosines, then sines. The result is `[rows, query heads, query width]`. With
        no `rows`, the layer reads another's pages, and `qkv` holds only queries. A block is always written from its
        first token on.
        """

    @abstractmethod
    def attend(
        self,
        q: Tensor,
        pages: LayerPages,
        rows: PagedRows,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention over pages alone: `[rows, query heads, query width]` to `[rows, query heads * value width]`.

        A sink is a query head's extra score, in float32. It is neither scaled nor capped, and has no value.
        """
