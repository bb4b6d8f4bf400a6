"""Weight matrices: which product runs for how many rows."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from transom_kernels.cuda.chips import Chip
from transom_kernels.cuda.launch import block_for, launch
from transom_kernels.cuda.packing import STRIP, Packing, Parts, pack, unpack_rows
from transom_kernels.cuda.products import fp8_product, product, round_to_fp8
from transom_kernels.cuda.routing import mix, sort_by_expert
from transom_kernels.geometry import ceil_div, round_up
from transom_kernels.quantised import Quantised, Rows
from transom_kernels.reference.matrix import PlainMatrix
from transom_kernels.replay import operation

_MOST_PACKED_ROWS = 256  # with more, widening the weights once costs less than doing so for each tile of rows
_WIDENED_ELEMENTS = 32 << 20  # at a time
_FP8_TILE = 128


class Tiling(NamedTuple):
    ROWS: int
    TILE: int  # of outputs
    STRIPS: int  # in a turn of the loop; they must fill whole bytes
    num_warps: int
    num_stages: int


@functools.cache
def _tilings(bits: int, itemsize: int) -> tuple[Tiling, Tiling]:
    """For few rows, and for many."""
    strips, stages = 8 if bits % 2 else 4, 3 if itemsize == 2 else 1
    many = Tiling(64, 128, strips if bits else 2, 8, min(stages, 2 if bits % 2 else 3))
    return Tiling(16, 512 // strips, strips, 4, stages), many


def _grouped(packing: Packing, parts: Parts, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
    count, pairs = packing.rows // outputs, experts.numel()
    order, spans = sort_by_expert(experts, count)
    out = x.new_empty(pairs, outputs)
    few, many = _tilings(packing.bits, x.itemsize)
    few = few._replace(TILE=64)  # columns are not split here, so narrower tiles must fill the chip
    for tiling in (few, many):
        used = tiling is (few if pairs <= few.ROWS * count else many)
        row_tiles = min(pairs, pairs // tiling.ROWS + count) if used else 0  # the most that any choices can need
        launch(
            product,
            (row_tiles * ceil_div(outputs, tiling.TILE),),
            *(x, pairs, parts, out, order, spans, 1 if len(x) == pairs else experts.shape[1]),
            P=packing,
            OUTPUTS=outputs,
            EXPERT_BLOCK=block_for(count),
            SPLITS=1,
            **tiling._asdict(),
        )
    return out


class DenseMatrix(PlainMatrix):
    """torch sends plain products to cuBLAS."""

    def __init__(self, outputs: int, slices: Iterable[Rows], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(outputs, slices, device, dtype)
        assert isinstance(self.weight, Tensor)
        self._packed = Packing(outputs, self.weight.shape[1]), Parts(self.weight)

    @operation
    def grouped(self, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
        return _grouped(*self._packed, x, experts, outputs)


class PackedMatrix:
    def __init__(
        self,
        outputs: int,
        inputs: int,
        slices: Iterable[Quantised],
        device: torch.device,
        dtype: torch.dtype,
        chip: Chip,
    ) -> None:
        self._packing, self._parts = packing, parts = pack(outputs, inputs, slices, device)
        self._dtype, self._chip = dtype, chip
        self.nbytes = sum(part.nbytes for part in parts if part is not None)
        self._compiled = False
        few, many = _tilings(packing.bits, dtype.itemsize)
        plain_fp8 = (
            packing.floating and (packing.bits, packing.block, packing.group) == (8, 0, 0) and parts.offsets is None
        )
        in_fp8 = plain_fp8 and chip.has_fp8 and dtype.itemsize == 2
        self._products: list[tuple[float, Callable[[Tensor], Tensor]]] = [  # each with the most rows that it takes
            (few.ROWS, functools.partial(self._unpacking, few)),
            (many.ROWS if in_fp8 else _MOST_PACKED_ROWS, functools.partial(self._unpacking, many)),
            (torch.inf, self._in_fp8 if in_fp8 else self._widening),
        ]

    @operation
    def linear(self, x: Tensor) -> Tensor:
        if not self._compiled:
            self._compiled = True
            for _, multiply in self._products:
                multiply(x[:0])
        return next(multiply for most, multiply in self._products if len(x) <= most)(x)

    @operation
    def rows(self, ids: Tensor) -> Tensor:
        out = ids.new_empty(len(ids), self._packing.inputs, dtype=self._dtype)
        grid = (ceil_div(len(ids), 64), ceil_div(self._packing.inputs, 8 * STRIP.value))
        launch(unpack_rows, grid, self._parts, ids.int(), len(ids), out, P=self._packing, ROWS=64)
        return out

    @operation
    def grouped(self, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
        return _grouped(self._packing, self._parts, x, experts, outputs)

    def _unpacking(self, tiling: Tiling, x: Tensor) -> Tensor:
        outputs, inputs = self._packing.rows, self._packing.inputs
        tiles = ceil_div(outputs, tiling.TILE)
        # A matrix with few outputs is also split by columns, or it would leave multiprocessors idle.
        splits = max(1, min(16 * self._chip.multiprocessors // (tiles * tiling.num_warps), inputs // 512, 16))
        out = x.new_empty(len(x) * splits, outputs, dtype=x.dtype if splits == 1 else torch.float32)
        launch(
            product,
            (ceil_div(len(x), tiling.ROWS) * tiles, splits),
            *(x, len(x), self._parts, out, None, None, 1),
            P=self._packing,
            OUTPUTS=outputs,
            EXPERT_BLOCK=1,
            SPLITS=splits,
            **tiling._asdict(),
        )
        return out if splits == 1 else mix(out, None, splits, x.dtype)

    def _widening(self, x: Tensor) -> Tensor:
        outputs, inputs = self._packing.rows, self._packing.inputs
        out, step = x.new_empty(len(x), outputs), round_up(ceil_div(_WIDENED_ELEMENTS, inputs), 256)
        ids = torch.arange(outputs if len(x) else 0, dtype=torch.int32, device=x.device)
        for index, own in enumerate(ids.split(step)):
            torch.mm(x, self.rows(own).T, out=out[:, index * step : index * step + len(own)])
        return out

    def _in_fp8(self, x: Tensor) -> Tensor:
        outputs, inputs = self._packing.rows, self._packing.inputs
        codes, scales = torch.empty_like(x, dtype=torch.float8_e4m3fn), x.new_empty(len(x), dtype=torch.float32)
        block = block_for(inputs)
        launch(
            round_to_fp8, (len(x),), x, codes, scales, WIDTH=inputs, BLOCK=block, num_warps=16 if block > 4096 else 4
        )
        out = x.new_empty(len(x), outputs)
        launch(
            fp8_product,
            (ceil_div(len(x), _FP8_TILE) * ceil_div(outputs, _FP8_TILE),),
            *(codes, scales, len(x), self._parts.codes.view(codes.dtype), self._parts.scales, out),
            P=self._packing,
            TILE=_FP8_TILE,
            num_warps=8,
            num_stages=4 if self._chip.roomy else 3,
        )
        return out
