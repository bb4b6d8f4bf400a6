"""Guesses that a sequence goes on as it did the last time that it ended this way."""

import bisect
from array import array
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from transom.engine.speculation.tuning import HitRates, worthwhile
from transom.scheduling.sequence import SequenceState

# A longer match is a better guess. These are the kinds, and each one's chance before any is seen.
_MATCHES = (2, 3, 5, 8, 16)
_PRIORS = (0.15, 0.3, 0.55, 0.75, 0.9)


class NgramDrafter:
    """Finds each sequence's ending earlier in its tokens, and learns how often each length of match is right."""

    longest = 15
    nbytes = 0

    def __init__(self) -> None:
        self._hit_rates: WeakKeyDictionary[SequenceState, HitRates] = WeakKeyDictionary()
        self._guesses: WeakKeyDictionary[SequenceState, list[tuple[int, int]]] = WeakKeyDictionary()  # kind and token

    def propose(self, limits: dict[SequenceState, int], threshold: float) -> dict[SequenceState, list[int]]:
        drafts = {}
        for sequence, limit in limits.items():
            matched, tokens = continuation(sequence.tokens, limit)
            kinds = [bisect.bisect_right(_MATCHES, matched + i) - 1 for i in range(len(tokens))]
            hit_rates = self._hit_rates.setdefault(sequence, HitRates(_PRIORS))
            self._guesses[sequence] = list(zip(kinds, tokens, strict=True))
            drafts[sequence] = tokens[: worthwhile([hit_rates[kind] for kind in kinds], threshold)]
        return drafts

    def observe(self, sequence: SequenceState, tokens: Sequence[int], hidden: Tensor) -> None:
        """A guess that was not worth checking still shows whether it would have been right."""
        for (kind, guess), token in zip(self._guesses.pop(sequence, ()), tokens, strict=False):
            self._hit_rates[sequence].observe(kind, guess == token)
            if guess != token:
                return


def continuation(tokens: "array[int]", count: int) -> tuple[int, list[int]]:
    """The length of the longest earlier match for the end of `tokens`, and the `count` tokens that followed it."""
    data = tokens.tobytes()
    size = tokens.itemsize
    matched = 0
    end = len(tokens) - 1
    for length in _MATCHES:  # a longer match ends no later than the latest shorter one
        at = data.rfind(data[-length * size :], 0, end * size)
        while at > 0 and at % size:
            at = data.rfind(data[-length * size :], 0, at + length * size - 1)
        if at < 0:
            break
        matched = length
        end = at // size + length
    # What runs past the end repeats, as a loop would.
    return matched, [tokens[end + i % (len(tokens) - end)] for i in range(count if matched else 0)]
