"""A request's state inside the engine."""

import time
from array import array
from dataclasses import dataclass, field

from transom.protocol.events import Logprobs
from transom.protocol.request import Request, Span
from transom.scheduling.cache.tables import SequencePages


@dataclass(eq=False)
class SequenceState:
    """It knows `tokens`, and has cached the first `computed` of them. A step closes that gap.

    Only the scheduler writes these fields.
    """

    request: Request
    tokens: "array[int]"  # the prompt's own array, shared among choices, until this one first runs
    computed: int = 0
    in_flight: int = 0  # tokens after those, in a step whose results are not back
    awaiting: bool = False  # that step samples its next token
    held_pages: SequencePages | None = None  # while it runs
    encoded: set[Span] = field(default_factory=set)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    cached_tokens: int = 0  # of its prompt, when it first ran
    arrived_at: float = field(default_factory=time.monotonic)
    started_at: float | None = None

    @property
    def pages(self) -> SequencePages:
        assert self.held_pages is not None, "only a running sequence has pages"
        return self.held_pages

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def length(self) -> int:
        """Its tokens, with any that is still on the device."""
        return len(self.tokens) + 1 if self.awaiting else len(self.tokens)

    @property
    def next_position(self) -> int:
        """Where its next chunk starts."""
        return self.computed + self.in_flight

    @property
    def uncomputed(self) -> int:
        return self.length - self.next_position

    @property
    def tokens_left(self) -> int:
        """How many more may be sampled for it."""
        return len(self.request.prompt) + self.request.task.max_tokens - self.length

    @property
    def needs_a_step(self) -> bool:
        """False once the step that ends it is in flight."""
        return self.tokens_left > 0 if self.awaiting else self.uncomputed > 0

    @property
    def scoring(self) -> bool:
        """Whether its prompt's log-probabilities are still being computed."""
        return self.request.task.prompt_logprobs is not None and self.length == len(self.request.prompt)

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. Only the tokens before it may come from the cache."""
        return len(self.prompt_logprobs) if self.scoring else self.length - 1

    @property
    def smallest_chunk(self) -> int:
        """One token, or the whole of an indivisible span."""
        span = self.request.span_split_by(self.next_position + 1)
        return span.length if span else 1

    def span_to_encode(self, resumes_at: int) -> Span | None:
        """The first whose rows it needs and lacks, if it resumes from here."""
        for span in self.request.spans:
            if span.encoder_inputs is not None and span.stop > resumes_at and span not in self.encoded:
                return span
        return None
