"""A step as arrays on the host. This is all that a rank needs in order to run it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from transom.protocol.request import Span
from transom.scheduling.sequence import SequenceState
from transom.scheduling.step import Chunk, Step

Ints: TypeAlias = NDArray[np.int32]

# It stands for a token that is still on the device. Encoded rows also look up its per-layer embeddings.
_PAD_TOKEN = 0


class EncodedRows(NamedTuple):
    """Embeddings that replace those of a run of rows."""

    first_row: int
    embeddings: Tensor


@dataclass(frozen=True, kw_only=True)
class StepInputs:
    """The first five fields have an entry for each row. A *run* is one sequence's rows."""

    tokens: Ints
    sequence: Ints  # its place in the tables
    position: Ints
    newest: Ints  # the last position that it sees, looking only backwards
    span_end: Ints  # the same, on layers where a bidirectional span's tokens see each other
    tables: dict[str, Ints]  # by group
    run_lengths: list[int]
    output_counts: list[int]  # how many rows, at the end of each run, need hidden states
    replayable: bool  # every row is sampled from, and may be computed apart from the rest of its run
    encoded: list[EncodedRows] = field(default_factory=list)


def step_inputs(step: Step, embeddings: Mapping[Span, Tensor]) -> StepInputs:
    token_list: list[int] = []
    position_list: list[int] = []
    for chunk in step.chunks:
        known = chunk.sequence.tokens[chunk.start : chunk.start + chunk.known]
        token_list += known
        token_list += [_PAD_TOKEN] * (chunk.known - len(known))
        token_list += chunk.drafts
        position_list += range(chunk.start, chunk.stop)
    tokens = np.array(token_list, np.int32)
    position = np.array(position_list, np.int32)

    span_end = position.copy()
    encoded = []
    for span, rows, within in _spans_in(step.chunks):
        if span.bidirectional:
            span_end[rows] = span.stop - 1
        if span.encoder_inputs is not None:
            tokens[rows] = _PAD_TOKEN
            encoded.append(EncodedRows(rows.start, embeddings[span][within]))

    run_lengths = [chunk.rows for chunk in step.chunks]
    return StepInputs(
        tokens=tokens,
        sequence=_run_numbers(run_lengths),
        position=position,
        newest=position,
        span_end=span_end,
        tables=page_tables(chunk.sequence for chunk in step.chunks),
        run_lengths=run_lengths,
        output_counts=[chunk.output_rows for chunk in step.chunks],
        replayable=step.is_decode and not encoded,
        encoded=encoded,
    )


def page_tables(sequences: Iterable[SequenceState]) -> dict[str, Ints]:
    """For each group, `[sequences, entries]`."""
    held = [sequence.pages.tables for sequence in sequences]
    tables = {}
    for name in held[0]:
        entries = [own[name].entries for own in held]
        tables[name] = np.zeros((len(held), max(map(len, entries))), np.int32)
        for row, own_entries in zip(tables[name], entries, strict=True):
            row[: len(own_entries)] = own_entries
    return tables


def idle_inputs(run_lengths: list[int], widths: dict[str, int], page: int, replayable: bool) -> StepInputs:
    """A step of this shape that touches only one page."""
    zeros = np.zeros(sum(run_lengths), np.int32)
    return StepInputs(
        tokens=zeros,
        sequence=_run_numbers(run_lengths),
        position=zeros,
        newest=zeros,
        span_end=zeros,
        tables={name: np.full((len(run_lengths), width), page, np.int32) for name, width in widths.items()},
        run_lengths=run_lengths,
        output_counts=run_lengths,
        replayable=replayable,
    )


def _run_numbers(run_lengths: list[int]) -> Ints:
    return np.arange(len(run_lengths), dtype=np.int32).repeat(run_lengths)


def _spans_in(chunks: list[Chunk]) -> Iterator[tuple[Span, slice, slice]]:
    """Each span that a chunk overlaps, with the overlap as rows of the step and as rows of the span."""
    first_row = 0
    for chunk in chunks:
        for span in chunk.sequence.request.spans:
            start = max(span.start, chunk.start)
            stop = min(span.stop, chunk.stop)
            if start < stop:
                rows = slice(first_row + start - chunk.start, first_row + stop - chunk.start)
                yield span, rows, slice(start - span.start, stop - span.start)
        first_row += chunk.rows
