"""Drawing a token from a row of logits without sorting it."""

from typing import Any

import numpy as np

from transom_kernels.cpu import team
from transom_kernels.cpu.compiling import in_order, serial
from transom_kernels.cpu.primitives import Array, at, bits_of_float, exp, largest
from transom_kernels.sampling import HASH_MULTIPLIERS, NOT_FINITE, Sampling

_GROUP = 64
_LARGEST_FLOAT = np.finfo(np.float32).max


@in_order
def edit(logit: Any, sampling: Sampling, index: int) -> Any:
    penalty = sampling.edit_penalties[index]
    scaled = logit / penalty if logit > 0 else logit * penalty
    return np.float32(np.float64(scaled) + sampling.edit_shifts[index])  # the detour stops a fused multiply-add


@serial
def apply_edits(scores: Array, sampling: Sampling, row: int) -> None:
    for index in range(sampling.edit_starts[row], sampling.edit_starts[row + 1]):
        token = sampling.edit_tokens[index]
        scores[token] = edit(scores[token], sampling, index)
    if sampling.mask_of[row] >= 0:
        mask = sampling.masks[sampling.mask_of[row]]
        for word in range(len(mask)):
            if mask[word] != -1:
                run = at(scores, 32 * word)
                bits = mask[word]
                for bit in range(min(32, len(scores) - 32 * word)):
                    run[bit] = run[bit] if bits >> bit & 1 else np.float32(-np.inf)


@serial
def all_finite(values: Array) -> bool:
    poison = np.float32(0)
    for i in range(len(values)):
        poison += values[i] * np.float32(0)
    return bool(poison == 0)


@serial
def push(heap: Array, value: Any) -> None:
    """Offer a value to a min-heap that keeps the largest ones seen. `heap[0]` is the least of them."""
    if value > heap[0]:
        slot = 0
        while 2 * slot + 1 < len(heap):
            child = 2 * slot + 1
            if child + 1 < len(heap) and heap[child + 1] < heap[child]:
                child += 1
            if heap[child] >= value:
                break
            heap[slot] = heap[child]
            slot = child
        heap[slot] = value


@serial
def empty_heap(size: int) -> Array:
    return np.full(size, -np.inf, np.float32)


@serial
def group_peaks(scores: Array) -> Array:
    """A summary that lets later passes skip most of the vocabulary."""
    peaks = np.empty(-(-len(scores) // _GROUP), np.float32)
    for group in range(len(peaks)):
        peaks[group] = largest(at(scores, group * _GROUP), min(_GROUP, len(scores) - group * _GROUP))
    return peaks


@serial
def at_least(scores: Array, peaks: Array, floor: Any) -> Array:
    """The indices of scores that reach `floor` and are not ruled out, in rising order."""
    count = 0
    groups = 0
    floor = max(floor, np.float32(-_LARGEST_FLOAT))
    for peak in peaks:
        if peak >= floor:
            groups += 1
    found = np.empty(groups * _GROUP, np.int64)
    for group in range(len(peaks)):
        if peaks[group] >= floor:
            for index in range(group * _GROUP, min((group + 1) * _GROUP, len(scores))):
                found[count] = index
                count += scores[index] >= floor  # a branch here would be mispredicted
    return found[:count]


@serial
def _kth_largest(values: Array, k: int) -> Any:
    heap = empty_heap(k)
    for value in values:
        if value > heap[0]:
            push(heap, value)
    return heap[0]


@serial
def best(scores: Array, peaks: Array, k: int) -> Array:
    """The indices of the `k` highest scores and any that tie with them, in rising order."""
    contenders = at_least(scores, peaks, _kth_largest(peaks, k))
    chosen: Array = at_least(scores, peaks, _kth_largest(gather(scores, contenders), k))
    return chosen


@serial
def gather(values: Array, indices: Array) -> Array:
    taken = np.empty(len(indices), values.dtype)
    for i in range(len(indices)):
        taken[i] = values[indices[i]]
    return taken


@serial
def _mix(bits: int) -> int:
    bits &= 0xFFFFFFFF
    for multiplier in HASH_MULTIPLIERS:
        bits = ((bits ^ (bits >> 16)) * multiplier) & 0xFFFFFFFF
    return bits ^ (bits >> 16)


@serial
def _noise_bits(token: int, first_key: int, second_key: int) -> int:
    return int(_mix(_mix(token ^ first_key) + second_key))


@serial
def gumbel_noise(token: int, key: Array) -> float:
    return float(-np.log(-np.log1p(-(_noise_bits(token, key[0], key[1]) + 0.5) / 2**32)))


@serial
def add_noise_bounds(scores: Array, key: Array, temperature: Any) -> None:
    """Add at least each token's noise. That is below `-log(uniform)`, which a float's own bits bound from above."""
    first_key = key[0]
    second_key = key[1]
    per_step = np.float32(temperature * np.log(2) / 2**23)
    one = np.int32((127 + 31) << 23)
    for token in range(len(scores)):
        steps = one - bits_of_float(np.float32(np.int32(_noise_bits(token, first_key, second_key) >> 1)))
        scores[token] += per_step * np.float32(np.int32(steps + 2**12))  # with room for rounding


@serial
def _mass_above(weights: Array, floor: Any) -> float:
    mass = 0.0
    for i in range(len(weights)):
        mass += weights[i] * (weights[i] > floor)  # with no branch, so that it vectorises
    return mass


@serial
def _race(weights: Array, tokens: Array, key: Array, min_p: Any, floor: Any) -> int:
    """Gumbel-max among weights above `floor`, in its exponential form: the highest `weight / noise` wins."""
    winner = 0
    lead = 0.0
    for i in range(len(weights)):
        if weights[i] > floor and weights[i] >= min_p:
            uniform = (_noise_bits(tokens[i], key[0], key[1]) + 0.5) / 2**32
            if weights[i] > lead * uniform:  # noise exceeds its uniform, so most tokens need no logarithm
                pace = weights[i] / -np.log1p(-uniform)
                if pace > lead:
                    winner = i
                    lead = pace
    return winner


@serial
def wanted(sampling: Sampling, row: int) -> int:
    """How many of the best tokens a row's draw depends on; 0 for all."""
    return 1 if sampling.temperature[row] == 0 else int(sampling.top_k[row])


@serial
def draw(scores: Array, tokens: Array, sampling: Sampling, row: int) -> int:
    """Choose among `tokens`, which are in rising order, by their edited `scores`."""
    k = wanted(sampling, row)
    if 0 < k < len(scores):
        kept = best(scores, group_peaks(scores), k)
        scores = gather(scores, kept)
        tokens = gather(tokens, kept)
    if not len(scores):
        return NOT_FINITE
    peak = largest(at(scores, 0), len(scores))
    temperature = sampling.temperature[row]
    if not np.isfinite(peak):
        return NOT_FINITE
    if temperature == 0:
        return int(tokens[0])
    weights = np.empty_like(scores)
    for i in range(len(scores)):
        weights[i] = exp((scores[i] - peak) / temperature)
    floor = np.float32(0)
    top_p = sampling.top_p[row]
    nucleus = top_p * _mass_above(weights, floor)
    while True:  # a winner outside the nucleus rules out itself and all below it
        winner = _race(weights, tokens, sampling.noise_key[row], sampling.min_p[row], floor)
        floor = weights[winner]
        if top_p >= 1 or floor >= 1 or _mass_above(weights, floor) < nucleus:
            return int(tokens[winner])


@serial
def _draw_row(logits: Array, sampling: Sampling, row: int) -> int:
    if not all_finite(logits):
        return NOT_FINITE
    scores = logits
    if sampling.edit_starts[row] < sampling.edit_starts[row + 1] or sampling.mask_of[row] >= 0:
        scores = logits.copy()
        apply_edits(scores, sampling, row)
    k = wanted(sampling, row)
    peaks = group_peaks(scores)
    tokens = best(scores, peaks, k) if 0 < k < len(scores) else at_least(scores, peaks, np.float32(-np.inf))
    return int(draw(gather(scores, tokens), tokens, sampling, row))


@serial
def _draw_into(row: int, logits: Array, sampling: Sampling, out: Array) -> None:
    out[row] = _draw_row(logits[row], sampling, row)


@serial
def draw_rows(logits: Array, fields: tuple[Array, ...], out: Array) -> None:
    """`fields` are those of a `Sampling`, which numba takes faster as a plain tuple."""
    team.share(_draw_into, len(logits), (logits, Sampling(*fields), out))
