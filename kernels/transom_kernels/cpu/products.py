"""Shares a matrix product among threads."""

import numpy as np
import torch

from transom_kernels.cpu import team
from transom_kernels.cpu.chip import HOST, Chip
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.inputs import InputFormat, rounder
from transom_kernels.cpu.integer_tile import MOST_PANELS, MOST_ROWS, integer_multiplier
from transom_kernels.cpu.panels import PANEL, UNIT, Layout, holds_integers
from transom_kernels.cpu.primitives import Array, Pointer, at, call, copy, narrow
from transom_kernels.cpu.rowwise import cut_rows
from transom_kernels.cpu.tile import ABREAST, ABREAST_ROWS, MULTIPLIER, ONE_PIECE, multiplier, multiply

# How to multiply by one matrix. numba takes a record faster than a tuple or many arguments.
_RECIPE = np.dtype(
    [
        ("depth", np.int64),
        ("units", np.int64),  # the records that a rounded row is cut into
        ("record_words", np.int64),
        ("in_bfloat16", np.int64),
        ("abreast", np.int64),  # the panels that a tile takes at once
        ("abreast_rows", np.int64),  # with more rows than this, it takes one
        MULTIPLIER,  # for floating inputs
        ("rounder", np.int64),  # for int8 inputs, as are the rest; otherwise 0
        ("integer_tile", np.int64),
        ("lone_row_tile", np.int64),
    ]
)
_WORD = 4
_ROW_PADDING = 16  # words, which keep rows out of each other's cache sets
_ROW_BLOCK = 64 if HOST.has("avx512f") else 72  # whole tiles, which stay in the L2 cache as weights stream past
_ITEMS_PER_THREAD = 8
_ABREAST_BYTES = 1 << 20
assert _ROW_BLOCK <= MOST_ROWS


def recipe_for(layout: Layout, inputs: InputFormat, depth: int, chip: Chip) -> Array:
    recipe = np.zeros(1, _RECIPE)
    recipe["depth"] = depth
    if holds_integers(layout):
        recipe["units"] = depth // UNIT
        recipe["record_words"] = inputs.record_bytes // _WORD
        recipe["abreast"] = MOST_PANELS
        recipe["abreast_rows"] = MOST_ROWS
        recipe["rounder"] = rounder(inputs, chip)
        recipe["integer_tile"] = integer_multiplier(layout, inputs, chip)
        recipe["lone_row_tile"] = integer_multiplier(layout, inputs, chip, lone_row=True)
    else:
        recipe["units"] = 1
        recipe["record_words"] = depth * inputs.dtype.itemsize // _WORD + _ROW_PADDING
        recipe["in_bfloat16"] = inputs.dtype == torch.bfloat16
        recipe["abreast"] = ABREAST
        recipe["abreast_rows"] = ABREAST_ROWS
        recipe["multiplier"] = multiplier(layout, chip)
    return recipe


@serial
def _round_rows(item: int, rows: int, x: Array, sources: Array, recipe: Array, out: Array) -> None:
    r = recipe[0]
    for row in range(item * rows, min((item + 1) * rows, len(sources))):
        source = at(x, sources[row] * r.depth)
        target = at(out, row * r.record_words)
        if r.rounder:
            call(r.rounder, (source, r.units, target, out.strides[0]))
        elif r.in_bfloat16:
            narrow(source, target, r.depth)
        else:
            copy(source, target, r.depth)


@serial
def _rounded(x: Array, sources: Array, recipe: Array) -> Array:
    """The rows that `sources` lists."""
    r = recipe[0]
    out = np.empty((r.units, len(sources), r.record_words), np.float32)
    rows, items = cut_rows(len(sources), r.depth)
    team.share(_round_rows, items, (rows, x, sources, recipe, out))
    return out


@serial
def round_inputs(x: Array, recipe: Array) -> Array:
    """Rows in the matrix's `InputFormat`, as `[units, rows, words]`."""
    r = recipe[0]
    if not (r.rounder or r.in_bfloat16):
        return x.reshape(1, len(x), r.depth)
    sources = np.empty(len(x), np.int64)
    for row in range(len(x)):
        sources[row] = row
    rounded: Array = _rounded(x, sources, recipe)
    return rounded


@serial
def multiply_panels(
    x: Array, top: int, rows: int, recipe: Array, panels: tuple[Pointer, int, int], out: tuple[Pointer, int, int]
) -> None:
    """Some rounded rows times as many panels as go abreast, or fewer.

    panels: the first, their count, and the bytes from one to the next.
    out: its start, and the strides in floats of a row and of a panel's 16 columns.
    """
    r = recipe[0]
    first, count, stride = panels
    results, row_stride, column_stride = out
    left = at(x, top * x.shape[2])
    if r.rounder:
        tile = r.lone_row_tile if rows == 1 else r.integer_tile
        call(tile, (left, rows, x.strides[0], panels, r.units, results, _WORD * row_stride, _WORD * column_stride))
        return
    offsets = ONE_PIECE
    if count > 1:
        offsets = np.empty(count + 1, np.int64)
        for index in range(count + 1):
            offsets[index] = index * stride
    whole = (at(ONE_PIECE, 0), np.int64(1), r.depth)
    multiply(r.multiplier, (left, rows, x.shape[2]), (first, at(offsets, 0), count), whole, out)


@serial
def _multiply_part(
    item: int, part_panels: int, x: Array, panels: Array, recipe: Array, jobs: Array, out: Array
) -> None:
    """One job's rows times one run of its panels. Those that go abreast lie far apart, so each is a long stream."""
    width = out.shape[1] // PANEL
    size = panels.shape[1]
    job, part = divmod(item, -(-width // part_panels))
    top, bottom, first = jobs[job]
    rows = bottom - top
    low = part * part_panels
    high = min(low + part_panels, width, len(panels) - first)
    abreast = recipe[0].abreast if rows <= recipe[0].abreast_rows else 1
    apart = max(0, high - low) // abreast
    for panel in range(low, high):
        leads = panel < low + apart
        if leads or panel >= low + abreast * apart:  # or is left over
            weights = (at(panels, (first + panel) * size), abreast if leads else 1, apart * size)
            results = (at(out[top], panel * PANEL), out.shape[1], apart * PANEL)
            multiply_panels(x, top, rows, recipe, weights, results)


@serial
def _run(x: Array, panels: Array, recipe: Array, jobs: Array, out: Array) -> None:
    """A job is a range of rows and its first panel."""
    if not len(jobs):
        return
    threads = team.size()
    width = out.shape[1] // PANEL
    parts = -(-threads * _ITEMS_PER_THREAD // min(len(jobs), 4))
    if len(out) <= ABREAST_ROWS * len(jobs):  # streams that are read abreast should be long
        parts = min(parts, -(-width * panels.shape[1] // (threads * _ABREAST_BYTES)) * threads)
    part_panels = -(-width // (parts * recipe[0].abreast)) * recipe[0].abreast
    team.share(_multiply_part, len(jobs) * -(-width // part_panels), (part_panels, x, panels, recipe, jobs, out))


@serial
def _add_jobs(jobs: Array, count: int, top: int, bottom: int, first: int) -> int:
    """Appends to the first `count` jobs, and gives their new count."""
    for start in range(top, bottom, _ROW_BLOCK):
        jobs[count, 0] = start
        jobs[count, 1] = min(start + _ROW_BLOCK, bottom)
        jobs[count, 2] = first
        count += 1
    return count


@serial
def product(x: Array, panels: Array, recipe: Array, out: Array) -> None:
    """`out[rows, panels * 16] = x[rows, depth] @ panels`."""
    jobs = np.empty((-(-len(x) // _ROW_BLOCK), 3), np.int64)
    zero = np.int64(0)  # a literal would be compiled for separately
    _add_jobs(jobs, zero, zero, len(x), zero)
    _run(round_inputs(x, recipe), panels, recipe, jobs, out)


@serial
def _unsort(item: int, rows: int, results: Array, places: Array, experts: Array, out: Array) -> None:
    outputs = out.shape[1]
    for i in range(item * rows, min((item + 1) * rows, len(out))):
        copy(at(results[places[i]], at(experts, 0)[i] * outputs % PANEL), at(out[i], 0), outputs)


@serial
def grouped(x: Array, panels: Array, recipe: Array, experts: Array, out: Array) -> None:
    """Rows are sorted by expert, so that each expert's weights are read once."""
    count, outputs = out.shape
    chosen = at(experts, 0)
    starts = np.zeros(len(panels) * PANEL // outputs + 2, np.int64)
    for i in range(count):
        starts[chosen[i] + 2] += 1
    jobs = np.empty((count, 3), np.int64)
    job_count = np.int64(0)
    for expert in range(len(starts) - 2):
        starts[expert + 2] += starts[expert + 1]
        job_count = _add_jobs(jobs, job_count, starts[expert + 1], starts[expert + 2], expert * outputs // PANEL)
    places = np.empty(count, np.int64)
    sources = np.empty(count, np.int64)
    for i in range(count):
        places[i] = starts[chosen[i] + 1]
        starts[chosen[i] + 1] += 1
        sources[places[i]] = i * len(x) // count
    width = outputs // PANEL + 2 if outputs % PANEL else outputs // PANEL  # an expert may start inside a panel
    results = np.empty((count, width * PANEL), np.float32)
    _run(_rounded(x, sources, recipe), panels, recipe, jobs[:job_count], results)
    rows, items = cut_rows(count, outputs)
    team.share(_unsort, items, (rows, results, places, experts, out))


@serial
def _gather_row(i: int, panels: Array, expand: int, depth: int, ids: Array, out: Array) -> None:
    wide = np.empty((depth, PANEL), np.float32)
    call(expand, (at(panels[ids[i] // PANEL], 0), depth, at(wide, 0)))
    source = at(wide, ids[i] % PANEL)
    target = at(out[i], 0)
    for k in range(out.shape[1]):
        target[k] = source[k * PANEL]


@serial
def gather(panels: Array, expand: int, depth: int, ids: Array, out: Array) -> None:
    """The matrix's rows, in float32."""
    team.share(_gather_row, len(ids), (panels, expand, depth, ids, out))
