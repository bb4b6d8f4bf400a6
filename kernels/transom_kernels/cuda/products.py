"""Matrix products that cuBLAS lacks: with packed weights, by expert, and in fp8."""

import triton
import triton.language as tl

from transom_kernels.cuda.launch import locate
from transom_kernels.cuda.packing import STRIP, load_strip
from transom_kernels.cuda.rowwise import code_scale, to_code


@triton.jit
def _load_columns(
    starts: tl.tensor, wanted: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    column = first + tl.arange(0, COUNT)[None, :]
    return tl.load(starts[:, None] + column, mask=wanted[:, None] & (column < WIDTH), other=0.0)


@triton.jit(do_not_specialize=["rows", "reuse"])
def product(
    x: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    spans: tl.tensor,
    reuse: tl.tensor,
    P: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STRIPS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """`out` is `[rows, SPLITS, OUTPUTS]`: each split sums over its own columns.

    With `order` and `spans`, a tile of rows belongs to one expert, and `reuse` result rows share each row of `x`.
    Weights are the left operand, which tensor cores take from registers, so a tile may have few rows.
    """
    TILES: tl.constexpr = (OUTPUTS + TILE - 1) // TILE
    row_tiles = tl.num_programs(0) // TILES  # programs that read the same weights run together
    row_tile = tl.program_id(0) % row_tiles
    lane = tl.arange(0, ROWS)
    output = tl.program_id(0) // row_tiles * TILE + tl.arange(0, TILE)
    weight_row = output % OUTPUTS
    if order is None:
        row = row_tile * ROWS + lane
        live = row < rows
        source = row
    else:
        each = tl.arange(0, EXPERT_BLOCK)
        counts = tl.load(spans + 2 * each + 1, mask=each < P.rows // OUTPUTS, other=0)
        expert, own_tile = locate(tl.cdiv(counts, ROWS), row_tile)
        if expert >= P.rows // OUTPUTS:
            return
        live = own_tile * ROWS + lane < tl.load(spans + 2 * expert + 1)
        row = tl.load(order + tl.load(spans + 2 * expert) + own_tile * ROWS + lane, mask=live, other=0)
        source = row // reuse
        weight_row += expert * OUTPUTS

    STEPS: tl.constexpr = (P.inputs + STRIPS * STRIP - 1) // (STRIPS * STRIP)
    split = tl.program_id(1)
    inputs = x + source.to(tl.int64) * P.inputs
    total = tl.zeros([TILE, ROWS], tl.float32)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        if P.bits:
            for index in tl.static_range(STRIPS):
                weights = load_strip(parts, step * (STRIPS * P.bits // 8), step * STRIPS, index, weight_row, P)
                columns = _load_columns(inputs, live, (step * STRIPS + index) * STRIP, STRIP, P.inputs)
                total = tl.dot(weights.to(columns.dtype), tl.trans(columns), total, input_precision="ieee")
        else:
            first = step * STRIPS * STRIP
            dense_rows = parts.codes + weight_row.to(tl.int64) * P.inputs
            weights = _load_columns(dense_rows, output < OUTPUTS, first, STRIPS * STRIP, P.inputs)
            columns = _load_columns(inputs, live, first, STRIPS * STRIP, P.inputs)
            total = tl.dot(weights, tl.trans(columns), total, input_precision="ieee")
    at = (row.to(tl.int64) * SPLITS + split)[None, :] * OUTPUTS + output[:, None]
    tl.store(out + at, total, mask=live[None, :] & (output < OUTPUTS)[:, None])


@triton.jit
def round_to_fp8(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """With a scale for each row."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    wide = tl.load(x + row * WIDTH + column, mask=column < WIDTH, other=0).to(tl.float32)
    scale = code_scale(tl.abs(wide), tl.float8e4nv)
    tl.store(scales + row + tl.arange(0, 1), scale)
    tl.store(codes + row * WIDTH + column, to_code(wide / scale, tl.float8e4nv), mask=column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def fp8_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    rows: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    P: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Both sides are fp8, with a scale for each row."""
    BAND: tl.constexpr = 16  # row tiles that go through the weights together, and stay in the L2 cache meanwhile
    TILES: tl.constexpr = (P.rows + TILE - 1) // TILE
    band = tl.program_id(0) // (BAND * TILES)
    within = tl.program_id(0) % (BAND * TILES)
    height = tl.minimum(tl.cdiv(rows, TILE) - band * BAND, BAND)
    lane = tl.arange(0, TILE)
    row = (band * BAND + within % height) * TILE + lane
    output = within // height * TILE + lane
    inputs = x + row.to(tl.int64) * P.inputs
    first_strips = codes + output[:, None] * STRIP + ((lane // STRIP).to(tl.int64) * (P.rows * STRIP) + lane % STRIP)
    total = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, P.inputs, TILE):
        wanted = (output < P.rows)[:, None] & (first + lane < P.inputs)[None, :]
        weights = tl.load(first_strips + tl.cast(first, tl.int64) * P.rows, mask=wanted, other=0.0)
        columns = _load_columns(inputs, row < rows, first, TILE, P.inputs)
        total = tl.dot(columns, tl.trans(weights), total, max_num_imprecise_acc=TILE)
    total *= tl.load(x_scales + row, mask=row < rows)[:, None]
    total *= tl.load(scales + output, mask=output < P.rows).to(tl.float32)[None, :]
    at = row.to(tl.int64)[:, None] * P.rows + output[None, :]
    tl.store(out + at, total, mask=(row < rows)[:, None] & (output < P.rows)[None, :])
