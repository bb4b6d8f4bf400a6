"""Drawing tokens without sorting the vocabulary.

Many programs *survey* a row. From their summaries one finds the winner if there is no filter, and otherwise a *floor*
that no token that matters is below. Many programs *collect* the tokens that reach it, which are few, and one lets
those *race* under the exact filters.
"""

import triton
import triton.language as tl

from transom_kernels.sampling import HASH_MULTIPLIERS, NOT_FINITE

SEGMENT = tl.constexpr(128)  # tokens that share a summary
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (tl.constexpr(multiplier) for multiplier in HASH_MULTIPLIERS)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_NO_TOKEN = tl.constexpr(2**31 - 1)
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(-3.4028234663852886e38)
_TURN = tl.constexpr(1024)  # values in a turn of a loop


@triton.jit
def _load_settings(settings: tl.tensor) -> tuple[tl.tensor, ...]:
    """This row's temperature, top-k, top-p, log of min-p and two noise keys."""
    own = settings + tl.program_id(0) * 6
    temperature = tl.load(own).to(tl.float32)
    top_k = tl.load(own + 1).to(tl.int32)
    top_p = tl.load(own + 2).to(tl.float32)
    log_min_p = tl.load(own + 3).to(tl.float32)
    return temperature, top_k, top_p, log_min_p, tl.load(own + 4).to(tl.uint32), tl.load(own + 5).to(tl.uint32)


@triton.jit
def _hash(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 16)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(token: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = _hash(_hash(token.to(tl.uint32) ^ first_key) + second_key)
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform / 4)))  # for where `rest` rounds to nearly 1
    return -tl.log(tl.where(uniform < 0.03, series, -tl.log(rest)))


@triton.jit
def _lowest_best(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The token of the greatest value, and the lowest among equals."""
    return tl.min(tl.where(values == tl.max(values, axis=-1, keep_dims=True), tokens, _NO_TOKEN), axis=-1)


@triton.jit
def _kth_greatest(values: tl.tensor, count: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Found four bits at a time. With fewer than `k` finite values, it is the lowest finite number."""
    digit = tl.arange(0, 16).to(tl.uint32)
    found = tl.zeros([], tl.uint32)
    for done in range(8):
        trials = found | (digit << tl.cast(28 - 4 * done, tl.uint32))  # in an order that ranks floats as integers
        floors = tl.where(trials >> 31 == 1, trials ^ 0x80000000, trials ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)
        reaching = tl.zeros([16], tl.float32)
        for start in range(0, count, _TURN):
            place = start + tl.arange(0, _TURN)
            value = tl.load(values + place, mask=place < count, other=-_INFINITY)
            reaching += tl.sum(tl.where(value[None, :] >= floors[:, None], 1.0, 0.0), axis=1)
        found = tl.max(tl.where(reaching >= k, trials, found), axis=0)
    kth = tl.where(found >> 31 == 1, found ^ 0x80000000, found ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)
    return tl.where(kth > _LOWEST, kth, _LOWEST)


@triton.jit
def survey(
    logits: tl.tensor,
    scores: tl.tensor,
    settings: tl.tensor,
    summaries: tl.tensor,
    VOCABULARY: tl.constexpr,
    SEGMENTS: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """For each segment: its peak, and relative to that its mass and best noisy score, then that score's token."""
    temperature, top_k, _, _, first_key, second_key = _load_settings(settings)
    row = tl.program_id(0).to(tl.int64)
    segment = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    token = segment[:, None] * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    score = tl.load(scores + row * VOCABULARY + token, mask=token < VOCABULARY, other=-_INFINITY)
    logit = tl.load(logits + row * VOCABULARY + token, mask=token < VOCABULARY, other=0)
    peak = tl.max(tl.where((tl.abs(logit) < _INFINITY) & (score == score), score, _INFINITY), axis=1)
    own = summaries + row * 4 * SEGMENTS + segment
    inside = segment < SEGMENTS
    tl.store(own, peak, mask=inside)
    if top_k == 0:
        if temperature > 0:
            score = (score - tl.maximum(peak, _LOWEST)[:, None]) / temperature
            tl.store(own + SEGMENTS, tl.sum(tl.exp(score), axis=1), mask=inside)
            score += _gumbel_noise(token, first_key, second_key)
            tl.store(own + 2 * SEGMENTS, tl.max(score, axis=1), mask=inside)
        tl.store(own + 3 * SEGMENTS, _lowest_best(score, token).to(tl.float32), mask=inside)


@triton.jit
def find_floor(
    scores: tl.tensor,
    settings: tl.tensor,
    summaries: tl.tensor,
    bounds: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
    SEGMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`bounds` takes the row's floor, peak and mass. A row that is decided here has an infinite floor."""
    temperature, top_k, top_p, log_min_p, _, _ = _load_settings(settings)
    row = tl.program_id(0).to(tl.int64)
    segment = tl.arange(0, BLOCK)
    own = summaries + row * 4 * SEGMENTS
    inside = segment < SEGMENTS
    peaks = tl.load(own + segment, mask=inside, other=-_INFINITY)
    peak = tl.max(peaks, axis=0)
    winner = tl.full([], _NOT_FINITE, tl.int32)
    floor = tl.full([], _INFINITY, tl.float32)
    mass = 0.0
    if tl.abs(peak) < _INFINITY:
        if top_k > 0:
            floor = _kth_greatest(own, SEGMENTS, top_k)
        else:
            if temperature > 0:
                peaks = (peaks - peak) / temperature
                mass = tl.sum(tl.exp(peaks) * tl.load(own + SEGMENTS + segment, mask=inside, other=0), axis=0)
                peaks += tl.load(own + 2 * SEGMENTS + segment, mask=inside, other=0)
            winner = tl.load(own + 3 * SEGMENTS + _lowest_best(peaks, segment)).to(tl.int32)
            if (top_p < 1) | (log_min_p > -_INFINITY):  # if they rule this winner out, the next has a higher score
                floor = tl.maximum(tl.load(scores + row * VOCABULARY + winner), peak + log_min_p * temperature)
    tl.store(out + row, winner)
    tl.store(counts + row, 0)
    tl.store(bounds + 3 * row, floor)
    tl.store(bounds + 3 * row + 1, peak)
    tl.store(bounds + 3 * row + 2, mass)


@triton.jit
def collect(
    scores: tl.tensor,
    bounds: tl.tensor,
    counts: tl.tensor,
    kept_scores: tl.tensor,
    kept_tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In no fixed order."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    floor = tl.load(bounds + 3 * row)
    if floor < _INFINITY:
        score = tl.load(scores + row * VOCABULARY + token, mask=token < VOCABULARY, other=-_INFINITY)
        kept = (score >= floor).to(tl.int32)
        count = tl.sum(kept, axis=0)
        if count > 0:
            place = row * VOCABULARY + tl.atomic_add(counts + row, count, sem="relaxed") + tl.cumsum(kept, axis=0) - 1
            tl.store(kept_scores + place, score, mask=kept > 0)
            tl.store(kept_tokens + place, token, mask=kept > 0)


@triton.jit
def _mass_above(
    scores: tl.tensor, count: tl.tensor, floor: tl.tensor, peak: tl.tensor, temperature: tl.tensor, TIES: tl.constexpr
) -> tl.tensor:
    """Summed in float64, so that the order of the tokens does not matter."""
    mass = tl.zeros([_TURN], tl.float64)
    for start in range(0, count, _TURN):
        place = start + tl.arange(0, _TURN)
        score = tl.load(scores + place, mask=place < count, other=-_INFINITY)
        mass += tl.where(score >= floor if TIES else score > floor, tl.exp((score - peak) / temperature), 0)
    return tl.sum(mass, axis=0).to(tl.float32)


@triton.jit
def race(
    settings: tl.tensor,
    bounds: tl.tensor,
    counts: tl.tensor,
    kept_scores: tl.tensor,
    kept_tokens: tl.tensor,
    out: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """A winner outside the nucleus rules out itself and all below it, and the rest race again."""
    temperature, top_k, top_p, log_min_p, first_key, second_key = _load_settings(settings)
    row = tl.program_id(0).to(tl.int64)
    scores = kept_scores + row * VOCABULARY
    tokens = kept_tokens + row * VOCABULARY
    count = tl.load(counts + row)
    floor = tl.load(bounds + 3 * row)
    peak = tl.load(bounds + 3 * row + 1)
    mass = tl.load(bounds + 3 * row + 2)
    racing = count > 0
    beaten = tl.full([], -_INFINITY, tl.float32)
    if racing & (top_k > 0):
        kth = _kth_greatest(scores, count, top_k)
        mass = _mass_above(scores, count, kth, peak, temperature, True)
        floor = tl.maximum(kth, peak + log_min_p * temperature)
    while racing:
        leads = tl.full([_TURN], -_INFINITY, tl.float32)
        leaders = tl.zeros([_TURN], tl.int32)
        lead_scores = leads
        for start in range(0, count, _TURN):
            place = start + tl.arange(0, _TURN)
            score = tl.load(scores + place, mask=place < count, other=-_INFINITY)
            token = tl.load(tokens + place, mask=place < count, other=0)
            noisy = (score - peak) / temperature + _gumbel_noise(token, first_key, second_key)
            ahead = (score >= floor) & (score > beaten) & (noisy > leads)
            leads = tl.where(ahead, noisy, leads)
            leaders = tl.where(ahead, token, leaders)
            lead_scores = tl.where(ahead, score, lead_scores)
        winner = _lowest_best(leads, leaders)
        tl.store(out + row, winner)
        beaten = tl.max(tl.where(leaders == winner, lead_scores, -_INFINITY), axis=0)
        racing = (top_p < 1) & (beaten < peak)
        if racing:
            racing = _mass_above(scores, count, beaten, peak, temperature, False) >= top_p * mass
