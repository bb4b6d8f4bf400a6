"""Each sequence's sampling settings and history, as the arrays that a draw takes."""

import hashlib
import math
from array import array
from weakref import WeakKeyDictionary

import numpy as np

from transom.request import Request
from transom.sequence import Sequence
from transom_kernels.sampling import Sampling


class _Edits:
    """One sequence's logit edits, kept up to date a token at a time."""

    def __init__(self, request: Request) -> None:
        self.tokens, self.penalties, self.shifts = array("q"), array("f"), array("f")
        self._decoding = decoding = request.decoding
        self._slots: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._seen = len(request.prompt)
        self._stops_held = decoding.min_tokens > 0
        self._penalised = bool(
            decoding.repetition_penalty != 1 or decoding.presence_penalty or decoding.frequency_penalty
        )
        if decoding.repetition_penalty != 1:
            for token in set(request.prompt):
                self.penalties[self._slot(token)] = decoding.repetition_penalty
        for token in [*decoding.logit_bias, *(decoding.stop_ids if self._stops_held else ())]:
            self._set_shift(token)

    def catch_up(self, sequence: Sequence) -> None:
        if self._penalised:
            for token in sequence.tokens[self._seen :]:
                self._counts[token] = self._counts.get(token, 0) + 1
                self.penalties[self._slot(token)] = self._decoding.repetition_penalty
                self._set_shift(token)
            self._seen = len(sequence.tokens)
        if self._stops_held and sequence.generated >= self._decoding.min_tokens:
            self._stops_held = False
            for token in self._decoding.stop_ids:
                self._set_shift(token)

    def _slot(self, token: int) -> int:
        if token not in self._slots:
            self._slots[token] = len(self.tokens)
            self.tokens.append(token)
            self.penalties.append(1)
            self.shifts.append(0)
        return self._slots[token]

    def _set_shift(self, token: int) -> None:
        decoding, count = self._decoding, self._counts.get(token, 0)
        shift = (
            decoding.logit_bias.get(token, 0)
            - count * decoding.frequency_penalty
            - bool(count) * decoding.presence_penalty
        )
        self.shifts[self._slot(token)] = -math.inf if self._stops_held and token in decoding.stop_ids else shift


class SamplingBuilder:
    def __init__(self) -> None:
        self._edits: WeakKeyDictionary[Sequence, _Edits] = WeakKeyDictionary()

    def build(self, sequences: list[Sequence]) -> Sampling:
        edits = [self._edits_of(sequence) for sequence in sequences]
        decodings = [sequence.request.decoding for sequence in sequences]
        return Sampling(
            edit_starts=np.cumsum([0] + [len(own.tokens) for own in edits]),
            edit_tokens=np.concatenate([own.tokens for own in edits]),
            edit_penalties=np.concatenate([own.penalties for own in edits]),
            edit_shifts=np.concatenate([own.shifts for own in edits]),
            temperature=np.array([decoding.temperature for decoding in decodings], np.float32),
            top_k=np.array([decoding.top_k for decoding in decodings], np.int64),
            top_p=np.array([decoding.top_p for decoding in decodings], np.float32),
            min_p=np.array([decoding.min_p for decoding in decodings], np.float32),
            noise_key=np.frombuffer(b"".join(map(_noise_key, sequences)), "<u4").reshape(-1, 2).astype(np.int64),
        )

    def _edits_of(self, sequence: Sequence) -> _Edits:
        if sequence not in self._edits:
            self._edits[sequence] = _Edits(sequence.request)
        edits = self._edits[sequence]
        edits.catch_up(sequence)
        return edits


def _noise_key(sequence: Sequence) -> bytes:
    """It depends on nothing else, so a seed survives batching and preemption."""
    place = f"{sequence.request.seed} {sequence.request.choice} {len(sequence.tokens)}"
    return hashlib.blake2b(place.encode(), digest_size=8).digest()
