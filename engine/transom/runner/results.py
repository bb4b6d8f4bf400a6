"""A step's results, on their way from the device."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.protocol.events import Logprobs
from transom.scheduling.sequence import SequenceState
from transom.scheduling.step import Chunk, ChunkResult, Sample
from transom_kernels.sampling import NOT_FINITE
from transom_kernels.transfer import download, upload

_NOT_FINITE = "The model's logits were not finite for this request."


class Scores(NamedTuple):
    """Log-probabilities for some rows."""

    chosen: Tensor  # [rows]
    top_tokens: Tensor  # [rows, alternatives], best first
    top: Tensor


def scores_of(logits: Tensor, tokens: Tensor, alternatives: int) -> Scores:
    logprobs = logits.log_softmax(dim=1)
    top, top_tokens = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return Scores(logprobs.gather(1, tokens[:, None].long())[:, 0], top_tokens, top)


class PendingResults:
    """Starts one copy of everything that the host needs from a step. Each list runs through the chunks in order."""

    def __init__(
        self,
        *,
        chunks: list[Chunk],
        hidden: Tensor,
        tokens: list[Tensor],
        scores: list[Scores],
        prompt_scores: list[Scores],
        not_finite: Tensor | None,
        step_rows: dict[SequenceState, range],
    ) -> None:
        self._chunks = chunks
        self._hidden = hidden
        self._tokens = tokens
        self._step_rows = step_rows
        starts = itertools.accumulate((chunk.sampled_rows for chunk in chunks), initial=0)
        self._first_samples = dict(zip((chunk.sequence for chunk in chunks), starts, strict=False))
        parts = [
            tokens,
            [tensor for each in scores for tensor in each],
            [tensor for each in prompt_scores for tensor in each],
            [] if not_finite is None else [not_finite],
        ]
        self._part_sizes = list(map(len, parts))
        self._download = download([tensor for part in parts for tensor in part])

    def tokens_on_device(self, sequences: list[SequenceState]) -> Tensor:
        """The first token that was sampled for each. One that failed reads as 0; its row will be dropped."""
        rows = upload(np.array([self._first_samples[sequence] for sequence in sequences]), self._hidden.device)
        return torch.cat(self._tokens)[rows].clamp(min=0).int()

    def hidden_state(self, sequence: SequenceState, sample: int) -> Tensor:
        """What one of a sequence's samples was drawn from."""
        return self._hidden[self._first_samples[sequence] + sample]

    def wait(self) -> list[ChunkResult]:
        """For each chunk, its samples as far as they are finite. Drafts are not verified yet."""
        lists = iter(self._download())
        token_parts, score_parts, prompt_parts, flags = (list(itertools.islice(lists, n)) for n in self._part_sizes)
        tokens = itertools.chain.from_iterable(token_parts)
        scores = _entries(score_parts)
        prompt_scores = _entries(prompt_parts)
        results = []
        for chunk in self._chunks:
            samples = _samples(chunk, tokens, scores)
            prompt_logprobs = list(itertools.islice(prompt_scores, chunk.scored_rows))
            rows = self._step_rows[chunk.sequence]
            # A row that is not finite also spoils the rows before it in its block, through weights of zero.
            spoiled = bool(flags) and any(flags[0][rows.start : rows.stop])
            if spoiled or not all(math.isfinite(entry.chosen) for entry in prompt_logprobs):
                results.append(ChunkResult(error=_NOT_FINITE))
                continue
            finite = list(itertools.takewhile(lambda sample: sample.token != NOT_FINITE, samples))
            results.append(ChunkResult(finite, prompt_logprobs, error=_NOT_FINITE if finite != samples else None))
        return results


def _samples(chunk: Chunk, tokens: Iterator[int], scores: Iterator[Logprobs]) -> list[Sample]:
    own = itertools.islice(tokens, chunk.sampled_rows)
    alternatives = chunk.sequence.request.decoding.logprobs
    if alternatives is None:
        return [Sample(token) for token in own]
    # A batch is scored with as many alternatives as any of its rows wants.
    return [
        Sample(token, Logprobs(chosen, top[:alternatives])) for token, (chosen, top) in zip(own, scores, strict=False)
    ]


def _entries(lists: list[list[Any]]) -> Iterator[Logprobs]:
    """From the fields of any number of `Scores`, end to end."""
    width = len(Scores._fields)
    for start in range(0, len(lists), width):
        for chosen, top_tokens, top in zip(*lists[start : start + width], strict=True):
            yield Logprobs(chosen, list(zip(top_tokens, top, strict=True)))
