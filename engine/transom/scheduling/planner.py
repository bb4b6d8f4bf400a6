"""Shares one step's budget among running sequences."""

from collections.abc import Sequence

from transom.scheduling.budget import StepSizer
from transom.scheduling.cache.tables import PageCopy
from transom.scheduling.sequence import SequenceState
from transom.scheduling.step import Chunk, Step

_LONG_PREFILL_STEPS = 4  # a prompt with more full steps than this to go shares them with later arrivals


class StepPlanner:
    """The scheduler's draft of one step. It takes pages for each sequence's rows, and changes nothing else."""

    def __init__(self, sizer: StepSizer) -> None:
        self.budget = sizer.budget()
        self._long_prefill = _LONG_PREFILL_STEPS * sizer.max_tokens
        self._has_long_prefill = False
        self._rows: dict[SequenceState, int] = {}
        self._drafts: dict[SequenceState, Sequence[int]] = {}
        self._copies: list[PageCopy] = []

    def add_smallest(self, sequence: SequenceState, tokens: int) -> None:
        """These are owed whatever the budget, and their pages are taken already."""
        self._rows[sequence] = tokens
        self.budget.spend(sequence, tokens, on_prompt=False)

    def add_first_share(self, sequence: SequenceState) -> None:
        self._extend(sequence, self._first_share(sequence))

    def add_newcomer(self, sequence: SequenceState) -> None:
        self._copies += sequence.pages.copies
        self._extend(sequence, max(1, self._first_share(sequence)))

    def add_what_is_left(self, sequence: SequenceState) -> None:
        self._extend(sequence, self.budget.allows(sequence))

    def add_drafts(self, sequence: SequenceState, drafts: Sequence[int]) -> None:
        if drafts and sequence in self._rows:
            self._drafts[sequence] = drafts
            self._extend(sequence, self.budget.allows(sequence))

    def step(self) -> Step:
        chunks = [self._chunk(sequence, rows) for sequence, rows in self._rows.items()]
        return Step(chunks, self._copies, self.budget.work_spent)

    def _first_share(self, sequence: SequenceState) -> int:
        """All that the budget allows, except that the first long prompt gets half, and later ones nothing."""
        allowed = self.budget.allows(sequence)
        if sequence.uncomputed <= self._long_prefill:
            return allowed
        if self._has_long_prefill:
            return 0
        self._has_long_prefill = True
        return (allowed + 1) // 2

    def _extend(self, sequence: SequenceState, tokens: int) -> None:
        """Add up to `tokens` to a sequence's chunk, as far as pages allow, and stop short of splitting a span."""
        start = sequence.next_position
        planned = self._rows.get(sequence, 0)
        available = sequence.uncomputed + len(self._drafts.get(sequence, ()))
        stop = sequence.pages.grow(start + min(available, planned + tokens))
        if span := sequence.request.span_split_by(stop):
            stop = span.start
            sequence.pages.trim(stop)
        if stop > start:
            self._rows[sequence] = stop - start
            self.budget.spend(sequence, stop - start - planned)

    def _chunk(self, sequence: SequenceState, rows: int) -> Chunk:
        start = sequence.next_position
        known = min(rows, sequence.uncomputed)
        drafts = self._drafts.get(sequence, ())[: rows - known]
        samples = known == sequence.uncomputed and sequence.tokens_left > 0
        first_output = max(start, sequence.first_output)
        # A row scores the token after it, so the prompt's last row scores nothing.
        scored_stop = min(start + known, len(sequence.request.prompt) - 1) if sequence.scoring else 0
        return Chunk(
            sequence=sequence,
            start=start,
            known=known,
            drafts=drafts,
            output_rows=max(0, start + rows - first_output),
            scored_rows=max(0, scored_stop - first_output),
            sampled_rows=1 + len(drafts) if samples else 0,
        )
