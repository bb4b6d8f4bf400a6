"""Each sequence's sampling settings and history, as the arrays that the sampling kernels take."""

import copy
import hashlib
import itertools
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from transom.protocol.request import Generate, Request
from transom.scheduling.sequence import SequenceState
from transom_kernels.sampling import Sampling

Mask: TypeAlias = NDArray[np.uint32]  # a bit for each token that is allowed


class LogitEdits:
    """One sequence's biases and penalties, kept up to date a token at a time."""

    def __init__(self, request: Request) -> None:
        decoding = request.decoding
        self.tokens = array("q")
        self.penalties = array("f")  # each divides a positive logit, and multiplies a negative one
        self.shifts = array("f")
        self.generated = 0
        self._decoding = decoding
        self._slots: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._stops_held = decoding.min_tokens > 0
        self._penalised = bool(
            decoding.repetition_penalty != 1 or decoding.presence_penalty or decoding.frequency_penalty
        )
        if decoding.repetition_penalty != 1:
            for token in set(request.prompt):
                self.penalties[self._slot(token)] = decoding.repetition_penalty
        for token in [*decoding.logit_bias, *(decoding.stop_ids if self._stops_held else ())]:
            self._set_shift(token)

    def add(self, token: int) -> None:
        self.generated += 1
        if self._penalised:
            self._counts[token] = self._counts.get(token, 0) + 1
            self.penalties[self._slot(token)] = self._decoding.repetition_penalty
            self._set_shift(token)
        if self._stops_held and self.generated >= self._decoding.min_tokens:
            self._stops_held = False
            for stop in self._decoding.stop_ids:
                self._set_shift(stop)

    def after(self, draft: int) -> "LogitEdits":
        """The edits as they would be if a draft were right."""
        if not (self._penalised or self._stops_held):
            return self
        edits = copy.copy(self)
        for name in ("tokens", "penalties", "shifts", "_slots", "_counts"):
            setattr(edits, name, copy.copy(getattr(self, name)))
        edits.add(draft)
        return edits

    def _slot(self, token: int) -> int:
        if token not in self._slots:
            self._slots[token] = len(self.tokens)
            self.tokens.append(token)
            self.penalties.append(1)
            self.shifts.append(0)
        return self._slots[token]

    def _set_shift(self, token: int) -> None:
        decoding = self._decoding
        shift = decoding.logit_bias.get(token, 0)
        if count := self._counts.get(token):
            shift = shift - count * decoding.frequency_penalty - decoding.presence_penalty
        if self._stops_held and token in decoding.stop_ids:
            shift = -math.inf
        self.shifts[self._slot(token)] = shift


class SampleRow(NamedTuple):
    """One token to sample."""

    task: Generate
    choice: int
    position: int
    edits: LogitEdits
    mask: Mask | None


class SamplingBuilder:
    """Keeps each sequence's edits, for as long as the sequence lives."""

    def __init__(self) -> None:
        self._edits: WeakKeyDictionary[SequenceState, LogitEdits] = WeakKeyDictionary()

    def rows(self, sequence: SequenceState, drafts: Sequence[int], masks: Sequence[Mask]) -> list[SampleRow]:
        """A row for its next token, and one for the token after each draft. With no grammar there are no masks."""
        request = sequence.request
        assert isinstance(request.task, Generate)
        if sequence not in self._edits:
            self._edits[sequence] = LogitEdits(request)
        current = self._edits[sequence]
        for token in sequence.tokens[len(request.prompt) + current.generated :]:
            current.add(token)
        return [
            SampleRow(
                request.task, request.choice, len(sequence.tokens) + index, edits, masks[index] if masks else None
            )
            for index, edits in enumerate(itertools.accumulate(drafts, LogitEdits.after, initial=current))
        ]


def sampling_of(rows: list[SampleRow]) -> Sampling:
    edits = [row.edits for row in rows]
    decodings = [row.task.decoding for row in rows]
    masks = [row.mask for row in rows if row.mask is not None]
    mask_numbers = itertools.count()
    return Sampling(
        edit_starts=np.cumsum([0] + [len(own.tokens) for own in edits]),
        edit_tokens=np.concatenate([own.tokens for own in edits]),
        edit_penalties=np.concatenate([own.penalties for own in edits]),
        edit_shifts=np.concatenate([own.shifts for own in edits]),
        mask_of=np.array([-1 if row.mask is None else next(mask_numbers) for row in rows], np.int64),
        masks=np.stack(masks).view(np.int32) if masks else np.empty((0, 0), np.int32),
        temperature=np.array([decoding.temperature for decoding in decodings], np.float32),
        top_k=np.array([decoding.top_k for decoding in decodings], np.int64),
        top_p=np.array([decoding.top_p for decoding in decodings], np.float32),
        min_p=np.array([decoding.min_p for decoding in decodings], np.float32),
        noise_key=np.frombuffer(b"".join(map(_noise_key, rows)), "<u4").reshape(-1, 2).astype(np.int64),
    )


def _noise_key(row: SampleRow) -> bytes:
    """It depends on nothing else, so a seed survives batching, preemption and drafts."""
    return hashlib.blake2b(f"{row.task.seed} {row.choice} {row.position}".encode(), digest_size=8).digest()
