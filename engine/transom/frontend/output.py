"""A reply, and the pieces that it arrives in."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from transom.protocol.events import Logprobs


@dataclass
class ToolCall:
    """A call, or a piece of one. Only its first piece has the id and the name."""

    index: int
    arguments: str = ""  # JSON text
    id: str | None = None
    name: str | None = None


@dataclass
class Output:
    """A choice's reply, or a piece of it. Pieces add up to the whole."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # where each token starts in the whole text
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None
    stop_string: str | None = None  # the one that ended the reply


def joined(pieces: Sequence[Output]) -> Output:
    calls = itertools.groupby((call for piece in pieces for call in piece.tool_calls), key=lambda call: call.index)
    return Output(
        "".join(piece.text for piece in pieces),
        "".join(piece.reasoning for piece in pieces),
        [_joined_call(list(parts)) for _, parts in calls],
        [token for piece in pieces for token in piece.token_ids],
        [offset for piece in pieces for offset in piece.text_offsets],
        [entry for piece in pieces for entry in piece.logprobs],
        pieces[0].prompt_logprobs,
        pieces[-1].finish_reason,
        pieces[-1].stop_string,
    )


def _joined_call(parts: list[ToolCall]) -> ToolCall:
    return dataclasses.replace(parts[0], arguments="".join(part.arguments for part in parts))
