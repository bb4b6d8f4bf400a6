"""An output head that reads half the bytes and draws the same tokens.

An int8 copy of the matrix gives each token an upper bound on its logit. Greedy and top-k draws then need the true
weights only of the few hundred tokens whose bound reaches the k-th best true logit. A draw with no filter
is a greedy one on logits plus noise.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from transom_kernels.cpu import draw
from transom_kernels.cpu.compiling import parallel, serial
from transom_kernels.cpu.matrix import PackedMatrix, product, unpack_row
from transom_kernels.cpu.primitives import Array, at, soft_cap
from transom_kernels.cpu.tile import PANEL, multiply, panel_index
from transom_kernels.sampling import NOT_FINITE, Sampling
from transom_kernels.weights import Head

_MAX_SCREENED_TOP_K = 256
_SCALE, _ERROR, _LENGTH = range(3)  # of a rounded vector: its step, and the norms of its error and of itself
_FLOAT_ERROR = 2.0**-22  # per term of a float32 sum, with room to spare


def _draw(logits: Tensor, sampling: Sampling) -> Tensor:
    tokens = np.empty(len(logits), np.int64)
    draw.draw_rows(logits.numpy(), tuple(sampling), tokens)
    return torch.from_numpy(tokens)


class ScreenedHead(Head):
    def __init__(self, matrix: PackedMatrix, softcap: float | None) -> None:
        super().__init__(matrix, softcap, _draw)
        self._packed = matrix
        self._coarse = matrix.workspace.slabs.zeros(matrix.panels.shape, torch.int8).numpy()
        self._rounding = np.empty((3, matrix.outputs), np.float32)
        _round_weights(matrix.panels, self._coarse, self._rounding)
        self._finite = bool(np.isfinite(self._rounding).all())
        self._bounds = np.empty((0, len(matrix.panels) * PANEL), np.float32)  # kept: fresh pages are slow
        self.extra_bytes = self._coarse.nbytes + self._rounding.nbytes

    def sample(self, hidden: Tensor, sampling: Sampling) -> Tensor:
        narrow = (sampling.temperature == 0) | ((sampling.top_k > 0) & (sampling.top_k <= _MAX_SCREENED_TOP_K))
        unfiltered = (sampling.top_k == 0) & (sampling.top_p >= 1) & (sampling.min_p == 0)
        if not (self._finite and (narrow | unfiltered).all()):
            return super().sample(hidden, sampling)
        x, matrix = self._packed.padded(hidden), self._packed
        if len(x) > len(self._bounds):
            self._bounds = np.empty((len(x), self._bounds.shape[1]), np.float32)
        coarse_x, x_rounding = _round_inputs(x)
        product(coarse_x, self._coarse, self._bounds[: len(x)], matrix.workspace.threads)
        tokens = np.empty(len(x), np.int64)
        cap = float(self._softcap or 0)
        _draw_screened(x, x_rounding, matrix.panels, self._rounding, self._bounds, cap, tuple(sampling), tokens)
        return torch.from_numpy(tokens)


@serial
def _round(x: Array, limit: float, rounding: Array) -> Array:
    """Round `x` to whole numbers no larger than `limit`."""
    peak = np.float32(1e-30)
    for value in x:
        peak = max(peak, abs(value))
    scale = np.float32(peak / limit)
    whole = np.empty_like(x)
    error = length = 0.0
    for i in range(len(x)):
        whole[i] = np.rint(x[i] / scale)
        error += (np.float64(whole[i]) * scale - x[i]) ** 2
        length += np.float64(x[i]) ** 2
    rounding[_SCALE], rounding[_ERROR], rounding[_LENGTH] = scale, np.sqrt(error), np.sqrt(length)
    return whole


@serial
def _round_weights(panels: Array, coarse: Array, rounding: Array) -> None:
    row = np.empty(panels.shape[1] // PANEL, np.float32)
    for token in range(rounding.shape[1]):
        unpack_row(panels, token, row)
        whole, panel = _round(row, 127.0, rounding[:, token]), at(coarse[token // PANEL], 0)
        for k in range(len(row)):
            panel[panel_index(k, token % PANEL, np.int64(2))] = np.int8(whole[k])


@serial
def _round_inputs(x: Array) -> tuple[Array, Array]:
    coarse, rounding = np.empty(x.shape, np.int16), np.empty((3, len(x)), np.float32)
    limit = min(32767.0, np.floor(2**31 / 128 / x.shape[1]))  # no sum can overflow
    for row in range(len(x)):
        whole = _round(x[row], limit, rounding[:, row])
        for k in range(len(whole)):
            coarse[row, k] = np.int16(whole[k])
    return coarse, rounding


@serial
def _true_score(x: Array, panels: Array, token: int, cap: float, sampling: Sampling, row: int) -> np.float32:
    logits, start = np.empty(PANEL, np.float32), np.full(1, token // PANEL * panels.shape[1])
    one, depth = len(start), len(x)
    multiply(
        one, at(x, 0), depth, at(panels, 0), at(start, 0), one, depth, 64 * len(logits), at(logits, 0), len(logits)
    )
    soft_cap(at(logits, 0), len(logits), cap)
    score: np.float32 = logits[token % PANEL]
    for index in range(sampling.edit_starts[row], sampling.edit_starts[row + 1]):
        if sampling.edit_tokens[index] == token:
            score = draw.edit(score, sampling, index)
    return score


@serial
def _draw_screened_row(
    x: Array, x_rounding: Array, panels: Array, rounding: Array, sums: Array, cap: float, sampling: Sampling, row: int
) -> int:
    if not draw.all_finite(x):
        return NOT_FINITE
    # |w.x - w'.x'| <= |w - w'| |x'| + |w| |x - x'|, by Cauchy-Schwarz.
    step, per_error = x_rounding[_SCALE, row], x_rounding[_LENGTH, row] + x_rounding[_ERROR, row]
    per_length = np.float32(x_rounding[_ERROR, row] + per_error * _FLOAT_ERROR * (len(x) + 4))
    bounds, scales, errors, lengths = sums[: rounding.shape[1]], rounding[_SCALE], rounding[_ERROR], rounding[_LENGTH]
    for i in range(len(bounds)):
        bounds[i] = bounds[i] * scales[i] * step + errors[i] * per_error + lengths[i] * per_length
    soft_cap(at(bounds, 0), len(bounds), cap)
    draw.apply_edits(bounds, sampling, row)  # caps and edits keep order, so these are still bounds

    k, key, noise = min(draw.wanted(sampling, row), len(bounds)), sampling.noise_key[row], np.float32(0)
    if k == 0:
        k, noise = 1, sampling.temperature[row]
        draw.add_noise_bounds(bounds, key, noise)

    # The k highest bounds give a floor; it rises as the other contenders are scored.
    peaks, top = draw.group_peaks(bounds), draw.empty_heap(k)
    leaders = draw.best(bounds, peaks, k)
    leading = np.empty(len(leaders), np.float32)
    for i in range(len(leaders)):
        leading[i] = _true_score(x, panels, leaders[i], cap, sampling, row)
        draw.push(top, np.float32(leading[i] + noise * draw.gumbel_noise(leaders[i], key)))
    tokens = draw.at_least(bounds, peaks, top[0])
    scores, leader = draw.empty_heap(len(tokens)), 0
    for i in range(len(tokens)):
        if leader < len(leaders) and tokens[i] == leaders[leader]:
            scores[i] = leading[leader]
            leader += 1
        elif bounds[tokens[i]] >= top[0]:
            scores[i] = _true_score(x, panels, tokens[i], cap, sampling, row)
            draw.push(top, np.float32(scores[i] + noise * draw.gumbel_noise(tokens[i], key)))
    return int(draw.draw(scores, tokens, sampling, row)) if len(tokens) else NOT_FINITE


@parallel
def _draw_screened(
    x: Array,
    x_rounding: Array,
    panels: Array,
    rounding: Array,
    sums: Array,
    cap: float,
    fields: tuple[Array, ...],
    out: Array,
) -> None:
    for i in prange(len(x)):
        out[i] = _draw_screened_row(x[i], x_rounding, panels, rounding, sums[i], cap, Sampling(*fields), np.int64(i))
