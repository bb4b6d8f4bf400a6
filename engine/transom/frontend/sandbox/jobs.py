"""What passes between a worker and its owner."""

from typing import Any, NamedTuple

from transom.errors import TransomError
from transom.system.units import format_size

CANCEL = b""  # sent in place of a job, it ends the one that is running


class Limits(NamedTuple):
    """What one job may use. Time is the processor's, so that a busy or paused machine fails nobody."""

    seconds: float
    nbytes: int


class Job(NamedTuple):
    call: bytes  # a function and its arguments, pickled, so that they are unpacked under the limits
    limits: Limits


class JobError(TransomError):
    """A job's process ended without an answer. The message is a clause about the job's input."""


class LimitError(JobError):
    """The job might succeed under wider limits."""

    @classmethod
    def of_time(cls, limits: Limits) -> "LimitError":
        return cls(f"it takes longer than the limit of {limits.seconds:g} seconds")

    @classmethod
    def of_memory(cls, limits: Limits) -> "LimitError":
        return cls(f"it needs more than the limit of {format_size(limits.nbytes)} of memory")


class Answer(NamedTuple):
    """What a job returned, or what its owner is to raise."""

    value: Any = None
    error: Exception | None = None
