"""Guesses drafts for running sequences, as many as are likely to pay."""

import logging
from collections.abc import Iterable, Sequence
from typing import Protocol

from torch import Tensor

from transom.description.devices import profile_of
from transom.engine.speculation.mtp import MtpDrafter
from transom.engine.speculation.ngram import NgramDrafter
from transom.engine.speculation.tuning import RowCosts
from transom.errors import describe_fault
from transom.options import EngineOptions
from transom.runner.model import Model
from transom.runner.results import PendingResults
from transom.scheduling.sequence import SequenceState
from transom.scheduling.step import Chunk, ChunkResult, Step

logger = logging.getLogger(__name__)


class Drafter(Protocol):
    """A way of guessing. It keeps what it learns of each sequence to itself."""

    longest: int  # by default
    nbytes: int

    def propose(self, limits: dict[SequenceState, int], threshold: float) -> dict[SequenceState, list[int]]:
        """Up to each sequence's limit, the tokens whose chance of being accepted reaches `threshold`."""

    def observe(self, sequence: SequenceState, tokens: Sequence[int], hidden: Tensor) -> None:
        """The sequence is about to gain these tokens, and the last came from this hidden state."""


class Drafting:
    """Asks a drafter for guesses, and keeps the counts and timings that decide how many. It changes no sequence."""

    def __init__(self, drafter: Drafter | None, longest: int | None, free_rows: int) -> None:
        self.drafter = drafter
        self.nbytes = drafter.nbytes if drafter else 0
        self.drafted = 0
        self.accepted = 0
        self.costs = RowCosts(free_rows)
        self._longest = longest or (drafter.longest if drafter else 0)
        self._free_rows = free_rows

    def forget(self) -> None:
        """Drop what the steps so far have shown."""
        self.drafted = 0
        self.accepted = 0
        self.costs = RowCosts(self._free_rows)

    def propose(self, running: Iterable[SequenceState]) -> dict[SequenceState, list[int]]:
        if not self.drafter:
            return {}
        decoding = [sequence for sequence in running if sequence.uncomputed == 1 and sequence.generated]
        threshold = self.costs.threshold(len(decoding))
        if threshold >= 1:
            return {}
        limits = {sequence: min(self._longest, sequence.tokens_left - 1) for sequence in decoding}
        try:
            proposed = self.drafter.propose(limits, threshold)
        except Exception as error:  # no request needs a guess, so none fails for want of one
            logger.error("Drafts are now off: %s", describe_fault(error, logger))
            self.drafter = None
            return {}
        return {sequence: drafts for sequence, drafts in proposed.items() if drafts}

    def observe(self, chunk: Chunk, result: ChunkResult, pending: PendingResults) -> None:
        if not result.samples:
            return
        accepted = len(result.samples) - 1
        self.drafted += len(chunk.drafts)
        self.accepted += accepted
        if self.drafter and not result.finish_reason:
            tokens = [sample.token for sample in result.samples]
            self.drafter.observe(chunk.sequence, tokens, pending.hidden_state(chunk.sequence, accepted))

    def record_step(self, step: Step, seconds: float) -> None:
        if step.chunks and step.is_decode:
            self.costs.record(step.rows, seconds)


def open_drafting(model: Model, options: EngineOptions) -> Drafting:
    drafter: Drafter | None = None
    if options.spec_model:
        drafter = MtpDrafter(model, options.spec_model, options)
    elif options.spec_method == "ngram" or (options.spec_method == "auto" and not model.backend.asynchronous):
        drafter = NgramDrafter()  # not by default where it would stop steps from overlapping
    return Drafting(drafter, options.spec_tokens, profile_of(model.backend.device.type).free_draft_rows)
