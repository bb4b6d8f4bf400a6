"""Runs a planned step in two halves, neither of which waits for the device: the forward pass, and then the draws."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.errors import GenerationError
from transom.request import Logprobs
from transom.runner.inputs import step_inputs
from transom.runner.model import Model
from transom.runner.sampling import DrawRow, SamplingBuilder, sampling_of
from transom.scheduler import Plan
from transom.sequence import Sequence
from transom.sizing.devices import profile_of
from transom_kernels.sampling import NOT_FINITE
from transom_kernels.transfer import download, upload

_NOT_FINITE = "The model's logits were not finite for this request."


class Chunk(NamedTuple):
    """A sequence's part of a forward pass."""

    sequence: Sequence
    known: int  # tokens computed, drafts aside
    drafts: list[int]
    scored: Tensor | None  # hidden states that score its prompt
    drawing: range  # the rows of the hidden states to draw from


class Draw(NamedTuple):
    token: int | None
    logprobs: Logprobs | None = None
    error: str | None = None  # with no token


@dataclass(frozen=True)
class Draws:
    """Tokens on their way from the device."""

    chunks: list[Chunk]
    first_rows: dict[Sequence, int]  # of `tokens` and `hidden`
    errors: dict[Sequence, str]
    hidden: Tensor
    tokens: list[Tensor]
    scored: list[int]  # the rows that asked for log-probabilities
    wait: Callable[[], list[list[Any]]]

    def results(self) -> Iterator[tuple[Chunk, list[Draw]]]:
        """For each chunk, its next token and the one after each draft."""
        lists = self.wait()
        tokens = [token for part in lists[: len(self.tokens)] for token in part]
        scores = dict(zip(self.scored, _entries(lists[len(self.tokens) :]), strict=True))
        for chunk in self.chunks:
            if chunk.sequence in self.errors:
                yield chunk, [Draw(None, error=self.errors[chunk.sequence])]
                continue
            first, alternatives = self.first_rows[chunk.sequence], chunk.sequence.request.decoding.logprobs
            yield (
                chunk,
                [
                    Draw(None, error=_NOT_FINITE)
                    if tokens[row] == NOT_FINITE
                    else Draw(tokens[row], None if alternatives is None else _cut(scores[row], alternatives))
                    for row in range(first, first + len(chunk.drawing))
                ],
            )


class Runner:
    def __init__(self, model: Model) -> None:
        self._model, self._device = model, model.backend.device
        self.head = model.backend.head(model.decoder.output, model.spec.logit_softcap)
        self.head_rows = profile_of(self._device.type).head_rows
        self._sampling = SamplingBuilder()

    def forward(self, plan: Plan, awaited: Draws | None) -> tuple[list[Chunk], Tensor]:
        inputs, carried, row = step_inputs(plan), [], 0
        for sequence, count in plan.items():
            if awaited and sequence.awaiting:
                carried.append((row, awaited.first_rows.get(sequence, 0)))
            row += count

        def fill(tokens: Tensor) -> None:
            assert awaited
            targets, sources = upload(np.array(carried).T.copy(), self._device)
            tokens[targets] = torch.cat(awaited.tokens)[sources].clamp(min=0).int()

        hidden = self._model.forward(inputs, fill if carried and awaited and awaited.tokens else None)
        chunks, end = [], 0
        for (sequence, count), wanted in zip(plan.items(), inputs.logit_counts, strict=True):
            drawn, end = max(0, count - sequence.gap + 1), end + wanted
            scored = hidden[end - wanted : end - drawn] if wanted > drawn else None
            drafts = sequence.drafts[: max(0, drawn - 1)]
            chunks.append(Chunk(sequence, min(count, sequence.gap), drafts, scored, range(end - drawn, end)))
        return chunks, hidden

    @torch.inference_mode()
    def draw(self, chunks: list[Chunk], hidden: Tensor) -> Draws:
        """Every token of these sequences must be known by now: penalties and grammars depend on them."""
        rows: list[DrawRow] = []
        places: list[int] = []
        first_rows, errors = {}, {}
        for chunk in chunks:
            try:
                if chunk.scored is not None:
                    self._score_prompt(chunk.sequence, chunk.scored)
                if chunk.drawing:
                    own = self._sampling.rows(chunk.sequence, chunk.drafts)
                    first_rows[chunk.sequence] = len(rows)
                    rows += own
                    places += chunk.drawing
            except GenerationError as error:
                errors[chunk.sequence] = str(error)
        hidden = hidden if len(places) == len(hidden) else hidden[upload(np.array(places, np.int64), self._device)]
        parts = [
            self.draw_rows(rows[i : i + self.head_rows], hidden[i : i + self.head_rows])
            for i in range(0, len(rows), self.head_rows)
        ]
        tokens, scores = [part[0] for part in parts], [tensor for part in parts for tensor in part[1:]]
        scored = [index for index, row in enumerate(rows) if row.request.decoding.logprobs is not None]
        answered = [chunk for chunk in chunks if chunk.drawing or chunk.sequence in errors]
        return Draws(answered, first_rows, errors, hidden, tokens, scored, download(tokens + scores))

    def draw_rows(self, rows: list[DrawRow], hidden: Tensor) -> tuple[Tensor, ...]:
        """Tokens, and the `_scores` of the rows that want them."""
        wanted = {index: n for index, row in enumerate(rows) if (n := row.request.decoding.logprobs) is not None}
        if not wanted:
            return (self.head.sample(hidden, sampling_of(rows)),)
        logits, chosen = self.head.logits(hidden), upload(np.array(list(wanted)), self._device)
        tokens = self.head.draw(logits, sampling_of(rows))
        return tokens, *_scores(logits[chosen], tokens[chosen].clamp(min=0), max(wanted.values()))

    def _score_prompt(self, sequence: Sequence, hidden: Tensor) -> None:
        for rows in hidden.split(self.head_rows):
            first = len(sequence.prompt_logprobs) + 1
            tokens = upload(np.array(sequence.tokens[first : first + len(rows)], np.int64), self._device)
            scores = _scores(self.head.logits(rows), tokens, sequence.request.decoding.prompt_logprobs or 0)
            sequence.prompt_logprobs += _entries(download(list(scores))())
            if not all(math.isfinite(entry.chosen) for entry in sequence.prompt_logprobs[first - 1 :]):
                raise GenerationError(_NOT_FINITE)


def _scores(logits: Tensor, tokens: Tensor, alternatives: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's log-probability, and the best alternatives' ids and log-probabilities."""
    scores = logits.log_softmax(dim=1)
    values, ids = scores.topk(min(alternatives, scores.shape[1]))
    return scores.gather(1, tokens[:, None].long())[:, 0], ids, values


def _entries(lists: list[list[Any]]) -> Iterator[Logprobs]:
    """From any number of `_scores`, end to end."""
    for start in range(0, len(lists), 3):
        for chosen, ids, values in zip(*lists[start : start + 3], strict=True):
            yield Logprobs(chosen, list(zip(ids, values, strict=True)))


def _cut(entry: Logprobs, alternatives: int) -> Logprobs:
    return Logprobs(entry.chosen, entry.top[:alternatives])
