"""Runs a planned step."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from transom.models.decoder import Decoder
from transom.request import Logprobs
from transom.runner.batch import BatchBuilder
from transom.runner.replay import Replayer
from transom.runner.sampling import SamplingBuilder
from transom.scheduler import Plan
from transom.sequence import Sequence
from transom_kernels.reference.backend import Backend
from transom_kernels.sampling import NOT_FINITE

HEAD_ROWS = 64  # logits are made this many rows at a time: each row is a megabyte


class Draw(NamedTuple):
    """What a sequence gets once all its tokens are computed."""

    sequence: Sequence
    token: int | None  # None if its logits were not finite
    logprobs: Logprobs | None = None


class Runner:
    def __init__(self, decoder: Decoder, backend: Backend, arena: Tensor, batches: BatchBuilder) -> None:
        self._decoder, self._arena, self._batches = decoder, arena, batches
        self._forward = Replayer(decoder, backend)
        self._sampling = SamplingBuilder()

    @torch.inference_mode()
    def run(self, plan: Plan, copies: list[tuple[int, int]]) -> list[Draw]:
        for source, target in copies:
            self._arena[target] = self._arena[source]
        logit_counts = [_rows_needing_logits(sequence, count) for sequence, count in plan.items()]
        hidden = self._forward(self._batches.build(plan, logit_counts))
        drawing, rows, end = [], [], 0
        for (sequence, count), wanted in zip(plan.items(), logit_counts, strict=True):
            end += wanted
            complete = count == sequence.gap
            if wanted > complete:
                self._score_prompt(sequence, hidden[end - wanted : end - complete])
            if complete:
                drawing.append(sequence)
                rows.append(end - 1)
        last = hidden if len(rows) == len(hidden) else hidden[rows]
        return [
            draw
            for start in range(0, len(rows), HEAD_ROWS)
            for draw in self._draw(drawing[start : start + HEAD_ROWS], last[start : start + HEAD_ROWS])
        ]

    def _score_prompt(self, sequence: Sequence, hidden: Tensor) -> None:
        for rows in hidden.split(HEAD_ROWS):
            first = len(sequence.prompt_logprobs) + 1
            tokens = sequence.tokens[first : first + len(rows)].tolist()
            alternatives = [sequence.request.decoding.prompt_logprobs or 0] * len(rows)
            sequence.prompt_logprobs += _logprobs(self._decoder.head.logits(rows), tokens, alternatives)

    def _draw(self, sequences: list[Sequence], hidden: Tensor) -> Iterator[Draw]:
        head, sampling = self._decoder.head, self._sampling.build(sequences)
        wanted = {row: n for row, s in enumerate(sequences) if (n := s.request.decoding.logprobs) is not None}
        reports = {}
        if wanted:
            logits = head.logits(hidden)
            tokens = head.draw(logits, sampling).tolist()
            chosen = [max(tokens[row], 0) for row in wanted]
            reports = dict(zip(wanted, _logprobs(logits[list(wanted)], chosen, list(wanted.values())), strict=True))
        else:
            tokens = head.sample(hidden, sampling).tolist()
        for row, (sequence, token) in enumerate(zip(sequences, tokens, strict=True)):
            scores = sequence.prompt_logprobs if sequence.scoring else ()
            finite = token != NOT_FINITE and all(math.isfinite(score.chosen) for score in scores)
            yield Draw(sequence, token, reports.get(row)) if finite else Draw(sequence, None)


def _rows_needing_logits(sequence: Sequence, count: int) -> int:
    return max(0, sequence.computed + count - sequence.reusable)


def _logprobs(logits: Tensor, tokens: list[int], alternatives: list[int]) -> list[Logprobs]:
    scores = logits.log_softmax(dim=1)
    chosen = scores.gather(1, torch.tensor(tokens, device=scores.device)[:, None])[:, 0].tolist()
    values, ids = (part.tolist() for part in scores.topk(min(max(alternatives), scores.shape[1])))
    return [
        Logprobs(chosen[row], list(zip(ids[row][:count], values[row][:count], strict=True)))
        for row, count in enumerate(alternatives)
    ]
