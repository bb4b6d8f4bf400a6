"""The kernels that treat each row alone: norms, gated activations and copies."""

from typing import Any

import numpy as np

from transom_kernels.cpu import team
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.primitives import Array, Pointer, at, copy, exp

_ITEM_ELEMENTS = 4096  # fewer take less time than handing them to another thread
_ITEMS_PER_THREAD = 8


@serial
def cut_rows(count: int, width: int) -> tuple[int, int]:
    """For light work on each element: how many rows make an item, and how many items there are."""
    rows = max(-(-_ITEM_ELEMENTS // width), count // (_ITEMS_PER_THREAD * team.size()))
    return rows, -(-count // rows)


@serial
def rms_scale(x: Pointer, width: int, eps: float) -> Any:
    squares = np.float32(0)
    for i in range(width):
        squares += x[i] * x[i]
    return np.float32(1 / np.sqrt(squares / width + eps))


@serial
def _add_norm_row(
    row: int, streams: Array, updates: Array, update_gain: Array, gain: Array, eps: float, scale: float, outs: Array
) -> None:
    width = len(gain)
    stream = at(streams, row * width)
    update = at(updates, row * width)
    out = at(outs, row * width)
    if len(update_gain):
        size = rms_scale(update, width, eps)
        for i in range(width):
            stream[i] = (stream[i] + update[i] * size * update_gain[i]) * np.float32(scale)
    elif len(updates):
        for i in range(width):
            stream[i] = (stream[i] + update[i]) * np.float32(scale)
    size = rms_scale(stream, width, eps)
    for i in range(width):
        out[i] = stream[i] * size * gain[i]


@serial
def _add_norm_rows(
    item: int,
    rows: int,
    stream: Array,
    update: Array,
    update_gain: Array,
    gain: Array,
    eps: float,
    scale: float,
    out: Array,
) -> None:
    for row in range(item * rows, min((item + 1) * rows, len(out))):
        _add_norm_row(row, stream, update, update_gain, gain, eps, scale, out)


@serial
def add_norm(
    stream: Array, update: Array, update_gain: Array, gain: Array, eps: float, scale: float, out: Array
) -> None:
    """An empty `update` adds nothing, and an empty `update_gain` leaves the update as it is."""
    rows, items = cut_rows(len(out), len(gain))
    team.share(_add_norm_rows, items, (rows, stream, update, update_gain, gain, eps, scale, out))


@serial
def _gated_part(item: int, rows: int, runs: int, gates: Array, ups: Array, activation: Array, outs: Array) -> None:
    """Some rows of one run of columns."""
    linear, cubic, limit, up_offset = activation
    width = outs.shape[1]
    band, run = divmod(item, runs)
    start = run * _ITEM_ELEMENTS
    for row in range(band * rows, min((band + 1) * rows, len(outs))):
        gate = at(gates, row * gates.shape[1] + start)
        up = at(ups, (row + 1) * ups.shape[1] - width + start)
        out = at(outs, row * width + start)
        for i in range(min(_ITEM_ELEMENTS, width - start)):
            x = limit if gate[i] > limit else gate[i]
            y = limit if up[i] > limit else -limit if up[i] < -limit else up[i]
            out[i] = x * (y + up_offset) / (np.float32(1) + exp(-x * (linear + cubic * x * x)))


@serial
def gated(gates: Array, ups: Array, activation: Array, out: Array) -> None:
    """Takes the first columns of `gates` and the last of `ups`."""
    rows, bands = cut_rows(len(out), out.shape[1])
    runs = -(-out.shape[1] // _ITEM_ELEMENTS)
    team.share(_gated_part, bands * runs, (rows, runs, gates, ups, activation, out))


@serial
def _place_rows(item: int, rows: int, part: Array, column: int, out: Array) -> None:
    for row in range(item * rows, min((item + 1) * rows, len(out))):
        copy(at(part[row], 0), at(out[row], column), part.shape[1])


@serial
def place_columns(part: Array, column: int, out: Array) -> None:
    """Copy `part` into `out`, from `column` on."""
    rows, items = cut_rows(len(out), part.shape[1])
    team.share(_place_rows, items, (rows, part, column, out))
