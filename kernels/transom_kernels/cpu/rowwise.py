"""Norms and gated activations."""

from typing import Any

import numpy as np
from numba import prange

from transom_kernels.cpu.compiling import parallel, serial
from transom_kernels.cpu.primitives import Array, Pointer, at, exp


@serial
def rms_norm(x: Pointer, gain: Pointer, width: int, eps: float) -> None:
    """In place."""
    squares = np.float32(0)
    for i in range(width):
        squares += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(squares / width + eps))
    for i in range(width):
        x[i] = x[i] * scale * gain[i]


@serial
def copy(source: Pointer, target: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@serial
def _add_norm_row(stream: Pointer, update: Pointer, update_gain: Array, gain: Array, eps: float, out: Pointer) -> None:
    width = len(gain)
    copy(update, out, width)
    if len(update_gain):
        rms_norm(out, at(update_gain, 0), width, eps)
    for i in range(width):
        out[i] += stream[i]
    copy(out, stream, width)
    rms_norm(out, at(gain, 0), width, eps)


@parallel
def add_norm(stream: Array, update: Array, update_gain: Array, gain: Array, eps: float, out: Array) -> None:
    """An empty `update_gain` leaves the update as it is."""
    rows, width = stream.shape
    if rows == 1:  # waking the other threads would take longer than the work
        _add_norm_row(at(stream, 0), at(update, 0), update_gain, gain, eps, at(out, 0))
        return
    for row in prange(rows):
        _add_norm_row(at(stream, row * width), at(update, row * width), update_gain, gain, eps, at(out, row * width))


@serial
def _gated_row(gate: Pointer, width: int, linear: Any, cubic: Any, out: Pointer) -> None:
    up = at(gate, width)
    for i in range(width):
        x = gate[i]
        out[i] = x * up[i] / (np.float32(1) + exp(-x * (linear + cubic * x * x)))


@parallel
def gated(x: Array, linear: float, cubic: float, out: Array) -> None:
    rows, width = out.shape
    if rows == 1:
        _gated_row(at(x, 0), width, np.float32(linear), np.float32(cubic), at(out, 0))
        return
    for row in prange(rows):
        _gated_row(at(x, 2 * row * width), width, np.float32(linear), np.float32(cubic), at(out, row * width))
