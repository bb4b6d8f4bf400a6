"""Whether a draft is worth its row: how likely it is to be right, and what a row costs."""

from collections.abc import Sequence

_PRIOR_TRIALS = 3.0
_MEMORY = 0.9  # of a chance, for each new trial
_STEP_MEMORY = 0.98
_PRIOR_SPREAD = 0.5  # the assumed cost of a row weighs as much as this variance in rows seen
_MARGIN = 1.25
_LOWEST_THRESHOLD = 0.15


class HitRates:
    """Recent hit rates, for each of a few kinds of guess."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._hits = [0.0] * len(priors)
        self._trials = [0.0] * len(priors)

    def __getitem__(self, kind: int) -> float:
        return (self._hits[kind] + self._priors[kind] * _PRIOR_TRIALS) / (self._trials[kind] + _PRIOR_TRIALS)

    def observe(self, kind: int, hit: bool) -> None:
        self.fade(kind, _MEMORY)
        if hit:
            self._hits[kind] += 1
        self._trials[kind] += 1

    def fade(self, kind: int, kept: float) -> None:
        self._hits[kind] *= kept
        self._trials[kind] *= kept


class RowCosts:
    """Fits `seconds = fixed + slope * rows` to recent decode steps."""

    def __init__(self, free_rows: int) -> None:
        """Until steps show otherwise, `free_rows` rows are taken to cost as much as reading the weights."""
        self._free_rows = free_rows
        self._rows = 0.0
        self._seconds = 0.0
        self._variance = 0.0
        self._covariance = 0.0

    def record(self, rows: int, seconds: float) -> None:
        if not self._seconds:
            self._rows = rows
            self._seconds = seconds
        more_rows = rows - self._rows
        share = 1 - _STEP_MEMORY
        more_seconds = min(seconds, 2 * self._seconds * max(1, rows / self._rows)) - self._seconds  # a stall is no cost
        self._rows += share * more_rows
        self._seconds += share * more_seconds
        self._variance = _STEP_MEMORY * (self._variance + share * more_rows**2)
        self._covariance = _STEP_MEMORY * (self._covariance + share * more_rows * more_seconds)

    def threshold(self, streams: int) -> float:
        """The chance above which one more row yields tokens faster than a step with no drafts does."""
        if not self._seconds:
            return _MARGIN * streams / (streams + self._free_rows)
        assumed = self._seconds / (self._rows + self._free_rows)
        slope = max(0, self._covariance + _PRIOR_SPREAD * assumed) / (self._variance + _PRIOR_SPREAD)
        fixed = max(self._seconds - slope * self._rows, 1e-9)
        return max(_LOWEST_THRESHOLD, _MARGIN * slope * streams / (fixed + slope * streams))


def worthwhile(chances: Sequence[float], threshold: float) -> int:
    """How many of a run of guesses to check. Each counts only if all before it were right."""
    reached = 1.0
    for length, chance in enumerate(chances):
        reached *= chance
        if reached < threshold:
            return length
    return len(chances)
