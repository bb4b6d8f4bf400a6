"""An output head that reads half the bytes and draws the same tokens.

An int8 copy of the matrix gives each token an upper bound on its logit. Greedy and top-k draws then need the true
weights only of the few hundred tokens whose bound reaches the k-th best true logit. A draw with no filter
is a greedy one on logits plus noise.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from transom_kernels.cpu import draw, team
from transom_kernels.cpu.compiling import serial
from transom_kernels.cpu.inputs import SCALE_OFFSET
from transom_kernels.cpu.matrix import PackedMatrix
from transom_kernels.cpu.panels import PANEL, UNIT
from transom_kernels.cpu.primitives import Array, at, call, magnitude, soft_cap, viewed
from transom_kernels.cpu.products import multiply_panels, product, round_inputs
from transom_kernels.quantised import INT8, Quantised
from transom_kernels.sampling import NOT_FINITE, Sampling
from transom_kernels.weights import Head, Matrix

_MAX_SCREENED_TOP_K = 256
_ROWS_PER_WANTED = 400  # scoring the contenders for one place in a top-k costs about what this many rows save
_ERROR, _LENGTH = range(2)  # the norms of a row's rounding error, and of the row
_FLOAT_ERROR = 2.0**-22  # per term of a float32 sum, with room to spare
_PANELS_AT_ONCE = 256
_BLOCK = INT8.block


def _draw(logits: Tensor, sampling: Sampling) -> Tensor:
    tokens = np.empty(len(logits), np.int64)
    draw.draw_rows(logits.numpy(), tuple(sampling), tokens)
    return torch.from_numpy(tokens)


class CpuHead(Head):
    """Draws from every logit."""

    def __init__(self, matrix: Matrix, softcap: float | None) -> None:
        super().__init__(matrix, softcap, _draw)


class ScreenedHead(CpuHead):
    """Draws from the few logits whose bounds let them win."""

    def __init__(self, matrix: PackedMatrix, softcap: float | None) -> None:
        super().__init__(matrix, softcap)
        self._true = matrix
        self._norms = np.empty((2, len(matrix.panels) * PANEL), np.float32)
        self._coarse = PackedMatrix(self._norms.shape[1], matrix.inputs, self._rounded(), torch.int8, matrix.workspace)
        self._norms = np.ascontiguousarray(self._norms[:, : matrix.outputs])
        self._finite = bool(np.isfinite(self._norms).all())
        self._bounds = np.empty((0, len(matrix.panels) * PANEL), np.float32)  # kept: fresh pages are slow
        # Where the true weights multiply fast too, the copy saves little, and a large batch's contenders outweigh it.
        self.most_wanted = matrix.outputs / _ROWS_PER_WANTED if matrix.input_format.dtype == torch.bfloat16 else np.inf
        self.extra_bytes = self._coarse.nbytes + self._norms.nbytes

    def sample(self, hidden: Tensor, sampling: Sampling) -> Tensor:
        narrow = (sampling.temperature == 0) | ((sampling.top_k > 0) & (sampling.top_k <= _MAX_SCREENED_TOP_K))
        unfiltered = (sampling.top_k == 0) & (sampling.top_p >= 1) & (sampling.min_p == 0)
        wanted = sampling.top_k[sampling.temperature > 0].sum()
        if not (self._finite and (narrow | unfiltered).all() and wanted <= self.most_wanted):
            return super().sample(hidden, sampling)
        true = self._true
        coarse = self._coarse
        hidden = hidden.to(true.input_format.dtype).float()  # the bounds must be for what the true product takes
        if len(hidden) > len(self._bounds):
            self._bounds = np.empty((len(hidden), self._bounds.shape[1]), np.float32)
        x = coarse.padded(hidden)
        product(x, coarse.panels, coarse.recipe, self._bounds[: len(hidden)])
        x_norms = _input_norms(x, round_inputs(x, coarse.recipe))
        rounded = round_inputs(true.padded(hidden), true.recipe)
        tokens = np.empty(len(hidden), np.int64)
        cap = float(self._softcap or 0)
        fields = tuple(sampling)
        _draw_screened(x_norms, rounded, true.panels, true.recipe, self._norms, self._bounds, cap, fields, tokens)
        return torch.from_numpy(tokens)

    def _rounded(self) -> Iterator[Quantised]:
        matrix = self._true
        for start in range(0, len(matrix.panels), _PANELS_AT_ONCE):
            panels = matrix.panels[start : start + _PANELS_AT_ONCE]
            codes = np.empty((len(panels) * PANEL, matrix.inputs), np.int8)
            scales = np.empty((len(codes), -(-matrix.inputs // INT8.block)), np.float32)
            norms = np.empty((2, len(codes)), np.float32)
            _round_panels(panels, matrix.expander, matrix.depth, codes, scales, norms)
            self._norms[:, start * PANEL : start * PANEL + len(codes)] = norms
            yield Quantised(INT8, torch.from_numpy(codes), torch.from_numpy(scales))


@serial
def _round_row(weights: Array, codes: Array, scales: Array) -> tuple[float, float]:
    error = length = np.float32(0)
    for start in range(0, len(codes), _BLOCK):
        run = at(weights, start)
        whole = at(codes, start)
        count = min(_BLOCK, len(codes) - start)
        scale = scales[start // _BLOCK] = magnitude(run, count) / np.float32(127)
        for k in range(count):
            level = np.rint(run[k] / scale)
            whole[k] = np.int32(level)
            error += (level * scale - run[k]) * (level * scale - run[k])
            length += run[k] * run[k]
    return np.sqrt(error) * (1 + _FLOAT_ERROR * len(codes)), np.sqrt(length)


@serial
def _round_panel(index: int, panels: Array, expand: int, depth: int, codes: Array, scales: Array, norms: Array) -> None:
    wide = np.empty((depth, PANEL), np.float32)
    weights = np.empty(depth, np.float32)
    call(expand, (at(panels[index], 0), depth, at(wide, 0)))
    for column in range(PANEL):
        row = index * PANEL + column
        for k in range(depth):
            weights[k] = wide[k, column]
        norms[_ERROR, row], norms[_LENGTH, row] = _round_row(weights, codes[row], scales[row])


@serial
def _round_panels(panels: Array, expand: int, depth: int, codes: Array, scales: Array, norms: Array) -> None:
    team.share(_round_panel, len(panels), (panels, expand, depth, codes, scales, norms))


@serial
def _true_score(
    x: Array, panels: Array, recipe: Array, token: int, cap: float, sampling: Sampling, row: int
) -> np.float32:
    logits = np.empty((1, PANEL), np.float32)
    one = np.int64(1)
    multiply_panels(x, row, one, recipe, (at(panels[token // PANEL], 0), one, one), (at(logits, 0), one, one))
    soft_cap(at(logits, 0), logits.size, cap)
    score: np.float32 = logits[0, token % PANEL]
    for index in range(sampling.edit_starts[row], sampling.edit_starts[row + 1]):
        if sampling.edit_tokens[index] == token:
            score = draw.edit(score, sampling, index)
    return score


@serial
def _input_norms(x: Array, records: Array) -> Array:
    """For each row, the norms of its rounding error and of itself. The error is measured on the records themselves."""
    norms = np.empty((len(x), 2))
    for row in range(len(x)):
        error = length = 0.0
        for unit in range(len(records)):
            values = at(x[row], unit * UNIT)
            levels = viewed(at(records[unit, row], 0), np.int8)
            scale = np.float64(viewed(at(levels, SCALE_OFFSET), np.float32)[0])
            for k in range(UNIT):
                error += (levels[k] * scale - values[k]) ** 2
                length += np.float64(values[k]) ** 2
        norms[row, _ERROR] = np.sqrt(error)
        norms[row, _LENGTH] = np.sqrt(length)
    return norms


@serial
def _raise_to_bounds(sums: Array, x_norms: Array, depth: int, norms: Array) -> None:
    """|w.x - w'.x'| <= |w - w'| |x'| + |w| |x - x'|, by Cauchy-Schwarz."""
    per_error = np.float32(x_norms[_LENGTH] + x_norms[_ERROR])
    per_length = np.float32(x_norms[_ERROR] + per_error * _FLOAT_ERROR * (depth + 4))
    errors = norms[_ERROR]
    lengths = norms[_LENGTH]
    for i in range(len(sums)):
        sums[i] += errors[i] * per_error + lengths[i] * per_length


@serial
def _draw_screened_row(
    x_norms: Array,
    rounded: Array,
    panels: Array,
    recipe: Array,
    norms: Array,
    sums: Array,
    cap: float,
    sampling: Sampling,
    row: int,
) -> int:
    if not np.isfinite(x_norms[_LENGTH]):
        return NOT_FINITE
    bounds = sums[: norms.shape[1]]
    _raise_to_bounds(bounds, x_norms, recipe[0].depth, norms)
    soft_cap(at(bounds, 0), len(bounds), cap)
    draw.apply_edits(bounds, sampling, row)  # caps and edits keep order, so these are still bounds

    k = min(draw.wanted(sampling, row), len(bounds))
    key = sampling.noise_key[row]
    noise = np.float32(0)
    if k == 0:
        k = 1
        noise = sampling.temperature[row]
        draw.add_noise_bounds(bounds, key, noise)

    # The k highest bounds give a floor; it rises as the other contenders are scored.
    peaks = draw.group_peaks(bounds)
    top = draw.empty_heap(k)
    leaders = draw.best(bounds, peaks, k)
    leading = np.empty(len(leaders), np.float32)
    for i in range(len(leaders)):
        leading[i] = _true_score(rounded, panels, recipe, leaders[i], cap, sampling, row)
        draw.push(top, np.float32(leading[i] + noise * draw.gumbel_noise(leaders[i], key)))
    tokens = draw.at_least(bounds, peaks, top[0])
    scores = draw.empty_heap(len(tokens))
    leader = 0
    for i in range(len(tokens)):
        if leader < len(leaders) and tokens[i] == leaders[leader]:
            scores[i] = leading[leader]
            leader += 1
        elif bounds[tokens[i]] >= top[0]:
            scores[i] = _true_score(rounded, panels, recipe, tokens[i], cap, sampling, row)
            draw.push(top, np.float32(scores[i] + noise * draw.gumbel_noise(tokens[i], key)))
    return int(draw.draw(scores, tokens, sampling, row))


@serial
def _draw_screened_into(
    row: int,
    x_norms: Array,
    rounded: Array,
    panels: Array,
    recipe: Array,
    norms: Array,
    sums: Array,
    cap: float,
    sampling: Sampling,
    out: Array,
) -> None:
    out[row] = _draw_screened_row(x_norms[row], rounded, panels, recipe, norms, sums[row], cap, sampling, row)


@serial
def _draw_screened(
    x_norms: Array,
    rounded: Array,
    panels: Array,
    recipe: Array,
    norms: Array,
    sums: Array,
    cap: float,
    fields: tuple[Array, ...],
    out: Array,
) -> None:
    arguments = (x_norms, rounded, panels, recipe, norms, sums, cap, Sampling(*fields), out)
    team.share(_draw_screened_into, len(out), arguments)
