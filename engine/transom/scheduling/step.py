"""One step, as the scheduler describes it, and the results that come back to it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from transom.protocol.events import FinishReason, Logprobs
from transom.scheduling.cache.tables import PageCopy
from transom.scheduling.sequence import SequenceState


class Chunk(NamedTuple):
    """One sequence's rows in a step: `known` tokens from position `start`, and then its drafts.

    Its last `output_rows` rows need hidden states. Of those, the first `scored_rows` score the prompt, and the last
    `sampled_rows` each give a token.
    """

    sequence: SequenceState
    start: int
    known: int
    drafts: Sequence[int]
    output_rows: int
    scored_rows: int
    sampled_rows: int

    @property
    def rows(self) -> int:
        return self.known + len(self.drafts)

    @property
    def stop(self) -> int:
        return self.start + self.rows

    @property
    def prompt_rows(self) -> int:
        left = len(self.sequence.request.prompt) - self.start
        return min(left, self.known) if left > 0 else 0

    @property
    def is_decode(self) -> bool:
        return self.sampled_rows == self.rows


@dataclass(frozen=True)
class Step:
    """All that one forward pass computes. It is fixed once it is scheduled."""

    chunks: list[Chunk]
    copies: Sequence[PageCopy] = ()  # to be made first, in order
    work: float = 0  # in the budget's units

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    @property
    def is_decode(self) -> bool:
        return all(chunk.is_decode for chunk in self.chunks)

    def only(self, chunks: Iterable[Chunk]) -> "Step":
        return replace(self, chunks=list(chunks))


class Sample(NamedTuple):
    token: int
    logprobs: Logprobs | None = None


@dataclass
class ChunkResult:
    """What a chunk gave. Its first sample follows its known tokens, and each later one an accepted draft."""

    samples: list[Sample] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None  # what ended it after those samples; then nothing that the chunk computed is kept
