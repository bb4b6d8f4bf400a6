"""Shares a matrix product among threads."""

import numpy as np

from transom_kernels.cpu import team
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.panels import PANEL
from transom_kernels.cpu.primitives import (
    Array,
    Pointer,
    at,
    call,
    copy,
    magnitude,
    narrow,
    viewed,
)
from transom_kernels.cpu.rowwise import cut_rows
from transom_kernels.cpu.tile import ABREAST, ABREAST_ROWS, MULTIPLIER, ONE_PIECE, multiply
from transom_kernels.cpu.vectors import FEATURES

# numba takes a record faster than a tuple or many arguments.
RECIPE = np.dtype([MULTIPLIER, *((name, np.int64) for name in ("depth", "integer", "pairs", "sum_depth"))])
HIGHEST_INPUT = 32767

_ROW_BLOCK = 64 if "+avx512f" in FEATURES else 72  # whole tiles, which stay in the L2 cache as weights stream past
_ITEMS_PER_THREAD = 8
_ABREAST_BYTES = 1 << 20


@serial
def _round_row(x: Array, recipe: Array, out: Array) -> None:
    depth, sum_depth, source, whole = len(x), recipe[0].sum_depth, at(x, 0), viewed(at(out, 0), np.int16)
    if recipe[0].pairs:
        narrow(source, at(out, 0), depth)
        return
    peak = magnitude(source, depth)
    inverse = np.float32(HIGHEST_INPUT) / peak
    for k in range(depth):
        whole[k] = np.int32(np.rint(source[k] * inverse))
    out[depth // 2] = peak / np.float32(HIGHEST_INPUT)
    if sum_depth:
        for start in range(0, depth, sum_depth):
            total, run = 0, at(whole, start)
            for k in range(min(sum_depth, depth - start)):
                total += run[k]
            out[depth // 2 + 1 + start // sum_depth] = total


@serial
def _round_rows(item: int, rows: int, x: Array, recipe: Array, out: Array) -> None:
    for row in range(item * rows, min((item + 1) * rows, len(x))):
        _round_row(x[row], recipe, out[row])


@serial
def round_inputs(x: Array, recipe: Array) -> Array:
    """To the layout's `input_dtype`. A row of 16-bit integers ends with their scale and their sums, as float32."""
    r = recipe[0]
    if not (r.integer or r.pairs):
        return x
    sum_depth = r.sum_depth
    out = np.empty((len(x), r.depth // 2 + 16 + (r.depth // sum_depth if sum_depth else 0)), np.float32)
    rows, items = cut_rows(len(x), r.depth)
    team.share(_round_rows, items, (rows, x, recipe, out))
    return out


@serial
def _times_panels(x: Array, recipe: Array, first: Pointer, offsets: Array, out: tuple[Pointer, int, int]) -> None:
    whole = (at(ONE_PIECE, 0), np.int64(1), recipe[0].depth)
    multiply(
        recipe[0].multiplier, (at(x, 0), len(x), x.shape[1]), (first, at(offsets, 0), len(offsets) - 1), whole, out
    )


@serial
def panel_product(x: Array, panels: Array, recipe: Array, index: int, out: Array, column: int) -> None:
    """`out[:, column : column + 16]`, from one panel and rounded inputs."""
    _times_panels(x, recipe, at(panels, index * panels.shape[1]), ONE_PIECE, (at(out, column), out.shape[1], 0))


@serial
def _multiply_part(
    item: int, part_panels: int, x: Array, panels: Array, recipe: Array, jobs: Array, out: Array
) -> None:
    """One job's rows times one run of its panels."""
    width = out.shape[1] // PANEL
    size = panels.shape[1]
    job, part = divmod(item, -(-width // part_panels))
    top, bottom, first = jobs[job]
    left = x[top:bottom]
    result = out[top:bottom]
    low = part * part_panels
    high = min(low + part_panels, width, len(panels) - first)
    apart = (high - low) // ABREAST if len(left) <= ABREAST_ROWS else 0
    offsets = np.zeros(ABREAST + 1, np.int64)
    for stream in range(ABREAST):
        offsets[stream] = stream * apart * size
    for index in range(low, low + apart):
        columns = (at(result, index * PANEL), out.shape[1], apart * PANEL)
        _times_panels(left, recipe, at(panels, (first + index) * size), offsets, columns)
    for index in range(low + ABREAST * apart, high):
        panel_product(left, panels, recipe, first + index, result, index * PANEL)


@serial
def _run(x: Array, panels: Array, recipe: Array, jobs: Array, out: Array) -> None:
    """A job is a range of rows and its first panel."""
    if not len(jobs):
        return
    threads = team.size()
    width = out.shape[1] // PANEL
    parts = -(-threads * _ITEMS_PER_THREAD // min(len(jobs), 4))
    if len(x) <= ABREAST_ROWS * len(jobs):  # streams that are read abreast should be long
        parts = min(parts, -(-width * panels.shape[1] // (threads * _ABREAST_BYTES)) * threads)
    part_panels = -(-width // parts)
    team.share(_multiply_part, len(jobs) * -(-width // part_panels), (part_panels, x, panels, recipe, jobs, out))


@serial
def _add_jobs(jobs: Array, count: int, top: int, bottom: int, first: int) -> int:
    for start in range(top, bottom, _ROW_BLOCK):
        jobs[count, 0], jobs[count, 1], jobs[count, 2] = start, min(start + _ROW_BLOCK, bottom), first
        count += 1
    return count


@serial
def product(x: Array, panels: Array, recipe: Array, out: Array) -> None:
    """`out[rows, panels * 16] = x[rows, depth] @ panels`."""
    jobs, none = np.empty((-(-len(x) // _ROW_BLOCK), 3), np.int64), np.int64(0)
    _add_jobs(jobs, none, none, len(x), none)
    _run(round_inputs(x, recipe), panels, recipe, jobs, out)


@serial
def grouped(x: Array, panels: Array, recipe: Array, experts: Array, out: Array) -> None:
    """Rows are sorted by expert, so that each expert's weights are read once."""
    count, outputs = out.shape
    chosen, rounded = at(experts, 0), round_inputs(x, recipe)
    starts = np.zeros(len(panels) * PANEL // outputs + 2, np.int64)
    for i in range(count):
        starts[chosen[i] + 2] += 1
    jobs, job_count = np.empty((count, 3), np.int64), np.int64(0)
    for expert in range(len(starts) - 2):
        starts[expert + 2] += starts[expert + 1]
        job_count = _add_jobs(jobs, job_count, starts[expert + 1], starts[expert + 2], expert * outputs // PANEL)
    places, left = np.empty(count, np.int64), np.empty((count, rounded.shape[1]), np.float32)
    for i in range(count):
        places[i] = starts[chosen[i] + 1]
        starts[chosen[i] + 1] += 1
        copy(at(rounded[i * len(x) // count], 0), at(left[places[i]], 0), left.shape[1])
    # An expert may start inside a panel.
    results = np.empty((count, (outputs // PANEL + 2 * (outputs % PANEL > 0)) * PANEL), np.float32)
    _run(left, panels, recipe, jobs[:job_count], results)
    for i in range(count):
        copy(at(results[places[i]], chosen[i] * outputs % PANEL), at(out[i], 0), outputs)


@serial
def gather(panels: Array, expand: int, depth: int, ids: Array, out: Array) -> None:
    wide = np.empty((depth, PANEL), np.float32)
    for i in range(len(ids)):
        call(expand, (at(panels[ids[i] // PANEL], 0), depth, at(wide, 0)))
        source, target = at(wide, ids[i] % PANEL), at(out[i], 0)
        for k in range(out.shape[1]):
            target[k] = source[k * PANEL]
