"""Weight matrices: which product runs for how many rows."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from transom_kernels.cuda.chips import Chip
from transom_kernels.cuda.launch import block_for, launch
from transom_kernels.cuda.packing import STRIP, MatrixConstants, Parts, pack, unpack_rows
from transom_kernels.cuda.products import fp8_product, product, round_to_fp8
from transom_kernels.cuda.routing import mix, sort_by_expert
from transom_kernels.geometry import ceil_div, round_up
from transom_kernels.quantised import Quantised, Rows
from transom_kernels.reference.matrix import PlainMatrix
from transom_kernels.replay import operation

_MOST_PACKED_ROWS = 256  # with more, widening the weights once costs less than doing so for each tile of rows
_WIDENED_ELEMENTS = 32 << 20  # at a time
_FP8_TILE = 128


class ProductTiling(NamedTuple):
    """The constants that size a product's programs."""

    ROWS: int
    TILE: int  # of outputs
    STRIPS: int  # in a turn of the loop; they must fill whole bytes
    num_warps: int
    num_stages: int


@functools.cache
def _tilings(bits: int, itemsize: int) -> tuple[ProductTiling, ProductTiling]:
    """For few rows, and for many."""
    strips = 8 if bits % 2 else 4
    stages = 3 if itemsize == 2 else 1
    few = ProductTiling(ROWS=16, TILE=512 // strips, STRIPS=strips, num_warps=4, num_stages=stages)
    many = ProductTiling(
        ROWS=64, TILE=128, STRIPS=strips if bits else 2, num_warps=8, num_stages=min(stages, 2 if bits % 2 else 3)
    )
    return few, many


def _grouped(constants: MatrixConstants, parts: Parts, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
    count = constants.rows // outputs
    pairs = experts.numel()
    order, spans = sort_by_expert(experts, count)
    out = x.new_empty(pairs, outputs)
    few, many = _tilings(constants.bits, x.itemsize)
    few = few._replace(TILE=64)  # columns are not split here, so narrower tiles must fill the chip
    for tiling in (few, many):
        used = tiling is (few if pairs <= few.ROWS * count else many)
        row_tiles = min(pairs, pairs // tiling.ROWS + count) if used else 0  # the most that any choices can need
        launch(
            product,
            (row_tiles * ceil_div(outputs, tiling.TILE),),
            x,
            pairs,
            parts,
            out,
            order,
            spans,
            1 if len(x) == pairs else experts.shape[1],
            P=constants,
            OUTPUTS=outputs,
            EXPERT_BLOCK=block_for(count),
            SPLITS=1,
            **tiling._asdict(),
        )
    return out


class DenseMatrix(PlainMatrix):
    """A `Matrix` that is not quantised. torch sends its plain products to cuBLAS."""

    def __init__(self, outputs: int, slices: Iterable[Rows], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(outputs, slices, device, dtype)
        assert isinstance(self.weight, Tensor)
        self._constants = MatrixConstants(rows=outputs, inputs=self.weight.shape[1])
        self._parts = Parts(self.weight)

    @operation
    def grouped(self, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
        return _grouped(self._constants, self._parts, x, experts, outputs)


class PackedMatrix:
    """A quantised `Matrix`, which picks a product by the number of rows."""

    def __init__(
        self,
        outputs: int,
        inputs: int,
        slices: Iterable[Quantised],
        device: torch.device,
        dtype: torch.dtype,
        chip: Chip,
    ) -> None:
        constants, parts = pack(outputs, inputs, slices, device)
        self._constants = constants
        self._parts = parts
        self._dtype = dtype
        self._chip = chip
        self.nbytes = sum(part.nbytes for part in parts if part is not None)
        self._compiled = False
        few, many = _tilings(constants.bits, dtype.itemsize)
        plain_fp8 = (
            constants.floating
            and (constants.bits, constants.block, constants.group) == (8, 0, 0)
            and parts.offsets is None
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
        out = ids.new_empty(len(ids), self._constants.inputs, dtype=self._dtype)
        grid = (ceil_div(len(ids), 64), ceil_div(self._constants.inputs, 8 * STRIP.value))
        launch(unpack_rows, grid, self._parts, ids.int(), len(ids), out, P=self._constants, ROWS=64)
        return out

    @operation
    def grouped(self, x: Tensor, experts: Tensor, outputs: int) -> Tensor:
        return _grouped(self._constants, self._parts, x, experts, outputs)

    def _unpacking(self, tiling: ProductTiling, x: Tensor) -> Tensor:
        outputs = self._constants.rows
        inputs = self._constants.inputs
        tiles = ceil_div(outputs, tiling.TILE)
        # A matrix with few outputs is also split by columns, or it would leave multiprocessors idle.
        splits = max(1, min(16 * self._chip.multiprocessors // (tiles * tiling.num_warps), inputs // 512, 16))
        out = x.new_empty(len(x) * splits, outputs, dtype=x.dtype if splits == 1 else torch.float32)
        launch(
            product,
            (ceil_div(len(x), tiling.ROWS) * tiles, splits),
            x,
            len(x),
            self._parts,
            out,
            None,  # no experts: no order,
            None,  # no spans,
            1,  # and no row is used twice
            P=self._constants,
            OUTPUTS=outputs,
            EXPERT_BLOCK=1,
            SPLITS=splits,
            **tiling._asdict(),
        )
        return out if splits == 1 else mix(out, None, splits, x.dtype)

    def _widening(self, x: Tensor) -> Tensor:
        outputs = self._constants.rows
        inputs = self._constants.inputs
        out = x.new_empty(len(x), outputs)
        step = round_up(ceil_div(_WIDENED_ELEMENTS, inputs), 256)
        ids = torch.arange(outputs if len(x) else 0, dtype=torch.int32, device=x.device)
        for index, own in enumerate(ids.split(step)):
            torch.mm(x, self.rows(own).T, out=out[:, index * step : index * step + len(own)])
        return out

    def _in_fp8(self, x: Tensor) -> Tensor:
        outputs = self._constants.rows
        inputs = self._constants.inputs
        codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(len(x), dtype=torch.float32)
        block = block_for(inputs)
        launch(
            round_to_fp8, (len(x),), x, codes, scales, WIDTH=inputs, BLOCK=block, num_warps=16 if block > 4096 else 4
        )
        out = x.new_empty(len(x), outputs)
        launch(
            fp8_product,
            (ceil_div(len(x), _FP8_TILE) * ceil_div(outputs, _FP8_TILE),),
            codes,
            scales,
            len(x),
            self._parts.codes.view(codes.dtype),
            self._parts.scales,
            out,
            P=self._constants,
            TILE=_FP8_TILE,
            num_warps=8,
            num_stages=4 if self._chip.roomy else 3,
        )
        return out
