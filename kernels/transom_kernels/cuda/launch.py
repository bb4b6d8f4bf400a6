"""Launching kernels, and sharing work among their programs."""

from typing import Any

import triton
import triton.language as tl

from transom_kernels.geometry import ceil_div


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """An empty grid only compiles the kernel, so that the first step to need it does not wait."""
    kernel.run(*args, grid=grid, warmup=not all(grid), enable_fp_fusion=True, **constants)


def block_for(width: int) -> int:
    """The narrowest block that holds `width`. Triton's own helper takes microseconds."""
    return 1 << (width - 1).bit_length()


def element_tiles(rows: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """A grid, and the constants for `own_elements`, that give each program up to 1,024 elements."""
    block = min(1024, block_for(width))
    own_rows = 1024 // block
    grid = (ceil_div(rows, own_rows), ceil_div(width, block))
    return grid, {"WIDTH": width, "BLOCK": block, "ROWS": own_rows}


@triton.jit
def own_elements(BLOCK: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    return row.to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def locate(shares: tl.tensor, program: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Jobs take `shares` programs each, in order. Return a program's job, and its place among that job's programs.

    A program that is left over gets the job after the last.
    """
    done = tl.cumsum(shares, axis=0) <= program
    return tl.sum(done.to(tl.int32), axis=0), program - tl.sum(tl.where(done, shares, 0), axis=0)
