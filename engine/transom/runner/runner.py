"""Runs a step in two halves, neither of which waits for the device: the forward pass, and then the sampling."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.description.devices import profile_of
from transom.protocol.request import Request, Span
from transom.runner.inputs import step_inputs
from transom.runner.model import Model
from transom.runner.results import PendingResults, Scores, scores_of
from transom.runner.sampling import Mask, SampleRow, SamplingBuilder, sampling_of
from transom.scheduling.sequence import SequenceState
from transom.scheduling.step import Chunk, Step
from transom_kernels.transfer import upload


class StepOutput(NamedTuple):
    """What a forward pass leaves on the device, and which rows of it are whose."""

    hidden: Tensor
    not_finite: Tensor | None
    output_rows: dict[SequenceState, range]  # of `hidden`
    step_rows: dict[SequenceState, range]  # of `not_finite`


class Runner:
    """Turns a step into work on the device. It reads sequences, and changes only the cache's contents."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._device = model.backend.device
        self._sampling = SamplingBuilder()
        self.head = model.backend.head(model.decoder.output, model.spec.logit_softcap)
        self.head_rows = profile_of(self._device.type).head_rows

    def forward(self, step: Step, embeddings: Mapping[Span, Tensor], previous: PendingResults | None) -> StepOutput:
        """Tokens that the host has not seen are taken from `previous`, on the device."""
        step_rows = _consecutive({chunk.sequence: chunk.rows for chunk in step.chunks})
        awaiting = [sequence for sequence in step_rows if sequence.awaiting]

        def fill_tokens(tokens: Tensor) -> None:
            assert previous
            targets = upload(np.array([step_rows[sequence].start for sequence in awaiting]), self._device)
            tokens[targets] = previous.tokens_on_device(awaiting)

        hidden, not_finite = self._model.forward(step_inputs(step, embeddings), fill_tokens if awaiting else None)
        output_rows = _consecutive({chunk.sequence: chunk.output_rows for chunk in step.chunks})
        return StepOutput(hidden, not_finite, output_rows, step_rows)

    @torch.inference_mode()
    def sample(self, step: Step, output: StepOutput, masks: Callable[[Request], Sequence[Mask]]) -> PendingResults:
        """Every token of these sequences must be known by now: penalties and grammars depend on them."""
        rows: list[SampleRow] = []
        places: list[int] = []
        prompt_scores = []
        for chunk in step.chunks:
            own = output.output_rows[chunk.sequence]
            if chunk.scored_rows:
                prompt_scores += self._score_prompt(chunk, output.hidden[own.start : own.start + chunk.scored_rows])
            if chunk.sampled_rows:
                rows += self._sampling.rows(chunk.sequence, chunk.drafts, masks(chunk.sequence.request))
                places += own[-chunk.sampled_rows :]
        hidden = output.hidden
        if len(places) < len(hidden):
            hidden = hidden[upload(np.array(places, np.int64), self._device)]
        tokens, scores = self.sample_rows(rows, hidden)
        return PendingResults(
            chunks=step.chunks,
            hidden=hidden,
            tokens=tokens,
            scores=scores,
            prompt_scores=prompt_scores,
            not_finite=output.not_finite,
            step_rows=output.step_rows,
        )

    def sample_rows(self, rows: list[SampleRow], hidden: Tensor) -> tuple[list[Tensor], list[Scores]]:
        """Every row's token, and the scores of the rows that want them, both in parts. Logits are too large to keep."""
        tokens = []
        scores = []
        for start in range(0, len(rows), self.head_rows):
            part = rows[start : start + self.head_rows]
            states = hidden[start : start + self.head_rows]
            wanted = {index: n for index, row in enumerate(part) if (n := row.task.decoding.logprobs) is not None}
            if wanted:
                logits = self.head.logits(states)
                tokens.append(self.head.draw(logits, sampling_of(part)))
                chosen = upload(np.array(list(wanted)), self._device)
                scores.append(scores_of(logits[chosen], tokens[-1][chosen].clamp(min=0), max(wanted.values())))
            else:
                tokens.append(self.head.sample(states, sampling_of(part)))
        return tokens, scores

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[Scores]:
        request = chunk.sequence.request
        first_scored = chunk.stop - chunk.output_rows + 1
        following = np.array(request.prompt[first_scored : first_scored + chunk.scored_rows], np.int64)
        parts = zip(hidden.split(self.head_rows), upload(following, self._device).split(self.head_rows), strict=True)
        return [scores_of(self.head.logits(rows), tokens, request.task.prompt_logprobs or 0) for rows, tokens in parts]


def _consecutive(counts: dict[SequenceState, int]) -> dict[SequenceState, range]:
    ranges = {}
    start = 0
    for sequence, count in counts.items():
        ranges[sequence] = range(start, start + count)
        start += count
    return ranges
