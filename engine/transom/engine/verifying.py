"""Decides which of a chunk's samples count, and whether one ends its request."""

import dataclasses
from typing import TYPE_CHECKING

from transom.protocol.events import FinishReason
from transom.scheduling.step import Chunk, ChunkResult

if TYPE_CHECKING:  # llguidance is loaded with the first grammar
    from transom.engine.constraints.constraint import Constraint


def verify(chunk: Chunk, sampled: ChunkResult, constraint: "Constraint | None") -> ChunkResult:
    """A sample after the first counts only if the draft before it was the very token that was sampled there.

    `sampled` has a sample for each row up to any that failed. The constraint takes the tokens that count.
    """
    sequence = chunk.sequence
    request = sequence.request
    tokens_left = request.task.max_tokens - sequence.generated

    def first(count: int, finish_reason: FinishReason | None) -> ChunkResult:
        return ChunkResult(sampled.samples[:count], sampled.prompt_logprobs, finish_reason)

    for index, (token, _) in enumerate(sampled.samples):
        if constraint:
            constraint.accept(token)
        if token in request.decoding.stop_ids or (constraint and constraint.finished):
            return first(index + 1, "stop")
        if index + 1 == tokens_left:
            return first(index + 1, "length")
        if index == len(chunk.drafts) or token != chunk.drafts[index]:
            return first(index + 1, None)
    if sampled.error:
        return dataclasses.replace(sampled, finish_reason="error")
    prompt_is_read = chunk.stop == len(request.prompt) and not tokens_left
    return first(0, "length" if prompt_is_read else None)
