"""The events that answer a request."""

from typing import Literal, NamedTuple, TypeAlias

FinishReason = Literal["stop", "length", "error"]


class Logprobs(NamedTuple):
    """The model's own log-probabilities at one position, before temperature and penalties."""

    chosen: float
    top: list[tuple[int, float]]  # (token, log-probability), best first


class PromptReport(NamedTuple):
    """How a request's prompt was read. Its first event carries this."""

    queue_seconds: float
    prefill_seconds: float
    cached_tokens: int
    prompt_logprobs: list[Logprobs]  # from the prompt's second token on


class Event(NamedTuple):
    """One token of a request, its end, or both."""

    request_id: int
    token: int | None = None
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None
    prompt: PromptReport | None = None
    error: str | None = None


class Admitted(NamedTuple):
    """A request has left the queue, for the first time or after it was preempted."""

    request_id: int
    at: float  # by the monotonic clock, which the processes share
    cached_tokens: int  # of its prompt, when it first ran


class Preempted(NamedTuple):
    """A request has given up its pages, and is in the queue again."""

    request_id: int


Move: TypeAlias = Admitted | Preempted
