"""Gives running sequences drafts, as many as are likely to pay."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from transom.options import EngineOptions
from transom.runner.model import Model
from transom.runner.runner import Chunk, Draws
from transom.sequence import Sequence
from transom.sizing.devices import profile_of
from transom.speculation.mtp import MtpDrafter
from transom.speculation.ngram import NgramDrafter
from transom.speculation.tuning import RowCosts


class Drafter(Protocol):
    longest: int  # by default
    nbytes: int

    def propose(self, limits: dict[Sequence, int], bar: float) -> dict[Sequence, list[int]]:
        """Up to each sequence's limit, the tokens whose chance of being accepted reaches `bar`."""

    def observe(self, sequence: Sequence, tokens: int, hidden: Tensor) -> None:
        """The sequence has gained this many tokens, and the last came from this hidden state."""


class Drafting:
    def __init__(self, drafter: Drafter | None, longest: int | None, free_rows: int) -> None:
        self.drafter, self._free_rows = drafter, free_rows
        self.nbytes, self._longest = (drafter.nbytes, longest or drafter.longest) if drafter else (0, 0)
        self.forget()

    def forget(self) -> None:
        self.drafted = self.accepted = 0
        self.costs = RowCosts(self._free_rows)

    def propose(self, running: Iterable[Sequence]) -> None:
        if not self.drafter:
            return
        decoding = [sequence for sequence in running if sequence.gap == 1 and sequence.generated]
        limits, bar = {s: min(self._longest, s.room - 1) for s in decoding}, self.costs.bar(len(decoding))
        for sequence in decoding:
            sequence.drafts = []
        for sequence, drafts in self.drafter.propose(limits, bar).items() if bar < 1 else ():
            sequence.drafts = drafts[: sequence.constraint.allowed_prefix(drafts)] if sequence.constraint else drafts

    def observe(self, chunk: Chunk, tokens: int, draws: Draws) -> None:
        self.drafted += len(chunk.drafts)
        self.accepted += tokens - 1
        if self.drafter and chunk.sequence.computed:
            self.drafter.observe(chunk.sequence, tokens, draws.hidden[draws.first_rows[chunk.sequence] + tokens - 1])

    def record_step(self, decode_rows: int, seconds: float) -> None:
        if decode_rows:
            self.costs.record(decode_rows, seconds)


def open_drafting(model: Model, options: EngineOptions) -> Drafting:
    device = model.backend.device.type
    drafter: Drafter | None = None
    if options.spec_model:
        drafter = MtpDrafter(model, options.spec_model, options)
    elif options.spec_method == "ngram" or (options.spec_method == "auto" and not model.backend.asynchronous):
        drafter = NgramDrafter()  # not by default where it would stop steps from overlapping
    return Drafting(drafter, options.spec_tokens, profile_of(device).free_draft_rows)
