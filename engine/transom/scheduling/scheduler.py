"""Decides each step, and takes its results back."""

import itertools
import time
from array import array
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence

from transom.description.cache_layout import CacheLayout
from transom.protocol.events import Admitted, Event, Move, Preempted, PromptReport
from transom.protocol.request import Request, Span
from transom.scheduling.budget import StepSizer
from transom.scheduling.cache.path import PrefixPath
from transom.scheduling.cache.pool import PagePool
from transom.scheduling.cache.prefix import block_key
from transom.scheduling.cache.tables import SequencePages
from transom.scheduling.planner import StepPlanner
from transom.scheduling.sequence import SequenceState
from transom.scheduling.step import Chunk, ChunkResult, Step
from transom_kernels.geometry import BLOCK_TOKENS, round_down


class Scheduler:
    """Owns the queue, the page pool and every sequence's state. Nothing else changes any of them.

    A step goes through `schedule`, `launch` and `commit`. The next may be scheduled before this one is committed.
    """

    def __init__(
        self,
        *,
        layout: CacheLayout,
        pages: int,
        max_sequences: int,
        largest_chunk: int,
        sizer: StepSizer,
        reuse_prefixes: bool,
    ) -> None:
        self.pool = PagePool(pages)
        self.running: dict[int, SequenceState] = {}  # oldest first
        self.waiting: OrderedDict[int, SequenceState] = OrderedDict()
        self.preemptions = 0
        self.moves: list[Move] = []  # into and out of the queue, in scheduling the latest step
        self.stalls: Counter[str] = Counter()  # steps that left a request waiting, by what it lacked
        self.wanted_span: tuple[SequenceState, Span] | None = None  # the first whose lack keeps a sequence waiting
        self._layout = layout
        self._ring_slots = layout.ring_slots(largest_chunk)
        self._max_sequences = max_sequences
        self._sizer = sizer
        self._reuse_prefixes = reuse_prefixes

    def add(self, request: Request) -> SequenceState:
        longest = len(request.prompt) + request.task.max_tokens
        assert self._layout.pages_for(longest, request.largest_indivisible) <= self.pool.capacity
        sequence = SequenceState(request, request.prompt)
        self.waiting[request.id] = sequence
        return sequence

    def holds(self, sequence: SequenceState) -> bool:
        """False once it has ended or was cancelled."""
        return sequence in (self.running.get(sequence.request.id), self.waiting.get(sequence.request.id))

    def remove(self, request_id: int) -> None:
        """For a request that has ended or was cancelled. An unknown id has ended already."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            self._release_pages(sequence)

    def mark_encoded(self, sequence: SequenceState, span: Span) -> None:
        sequence.encoded.add(span)

    def schedule(self, drafts: Mapping[SequenceState, Sequence[int]] | None = None) -> Step:
        """Describe the next step, and take the pages that it needs. This may preempt and admit sequences.

        Every running sequence gets one token. The rest of the budget goes to prompts, oldest first, except that long
        prompts together take only half until the others have had their turn. Drafts take what is left.
        """
        self.wanted_span = None
        self.moves = []
        planner = StepPlanner(self._sizer)
        preemptions_before = self.preemptions
        self._plan_smallest_chunks(planner)
        prefilling = [sequence for sequence in self.running.values() if sequence.uncomputed > 1]
        for sequence in prefilling:
            planner.add_first_share(sequence)
        if self.preemptions == preemptions_before:  # or a newcomer would take the pages that were just freed
            self._admit_waiting(planner, prefilling)
        for sequence in prefilling:
            planner.add_what_is_left(sequence)
        for sequence, guesses in (drafts or {}).items():
            planner.add_drafts(sequence, guesses)
        return planner.step()

    def launch(self, step: Step) -> None:
        """Note that these chunks are being computed. One that was scheduled and is left out comes again."""
        for chunk in step.chunks:
            chunk.sequence.in_flight = chunk.known
            chunk.sequence.awaiting = chunk.sampled_rows > 0

    def commit(self, results: Sequence[tuple[Chunk, ChunkResult]]) -> list[Event]:
        """Give sequences their tokens, publish their new blocks, and remove those that have ended."""
        events = []
        for chunk, result in results:
            if self.holds(chunk.sequence):
                events += self._commit_chunk(chunk, result)
        return events

    def preempt(self, sequence: SequenceState) -> None:
        """Take a running sequence's pages, and put it at the head of the queue."""
        request_id = sequence.request.id
        self._release_pages(self.running.pop(request_id))
        self.waiting[request_id] = sequence
        self.waiting.move_to_end(request_id, last=False)
        self.preemptions += 1
        self.moves.append(Preempted(request_id))

    def _plan_smallest_chunks(self, planner: StepPlanner) -> None:
        """A token for each running sequence, or an indivisible span for one of them."""
        has_span = False
        for sequence in list(self.running.values()):
            if sequence.held_pages is None or not sequence.needs_a_step:
                continue
            tokens = sequence.smallest_chunk
            if tokens > 1 and has_span:
                continue
            if self._make_room(sequence, sequence.next_position + tokens):
                planner.add_smallest(sequence, tokens)
                has_span = has_span or tokens > 1

    def _make_room(self, sequence: SequenceState, length: int) -> bool:
        """Grow a sequence, or return False. The newest gives way when pages run out, so the oldest always advances."""
        while sequence.pages.grow(length) < length:
            if sequence.in_flight:  # its window will slide when that chunk is committed, which may be enough
                return False
            newest = next(reversed(self.running.values()))
            self.preempt(newest)
            if newest is sequence:
                return False
        return True

    def _admit_waiting(self, planner: StepPlanner, prefilling: list[SequenceState]) -> None:
        """Start waiting sequences in order, while each whole prompt fits beside what running prompts still need."""
        # Those that may yet publish blocks of their prompts, which a newcomer could wait for and then reuse.
        leaders = [sequence for sequence in self.running.values() if len(sequence.tokens) - sequence.computed > 1]
        for sequence in list(itertools.islice(self.waiting.values(), 2 * self._max_sequences)):
            if len(self.running) >= self._max_sequences:
                self.stalls["slots"] += 1
                return
            if not planner.budget.allows(sequence):
                self.stalls["compute"] += 1
                return
            if self._reuse_prefixes and any(_next_block_is_shared(leader, sequence) for leader in leaders):
                continue
            path = PrefixPath(self._layout, self.pool, sequence.request, sequence.tokens, sequence.first_output)
            if span := sequence.span_to_encode(path.resumes_at):
                self.wanted_span = self.wanted_span or (sequence, span)
                continue
            needed = self._pages_for(sequence) - path.shared_pages()
            if needed + sum(map(self._still_needs, prefilling)) > self.pool.available:
                self.stalls["cache"] += 1
                return
            self._admit(sequence, path)
            prefilling.append(sequence)
            leaders.append(sequence)
            planner.add_newcomer(sequence)

    def _admit(self, sequence: SequenceState, path: PrefixPath) -> None:
        request_id = sequence.request.id
        self.running[request_id] = self.waiting.pop(request_id)
        sequence.held_pages = SequencePages(self._layout, self.pool, self._ring_slots, path)
        sequence.computed = path.resumes_at
        now = time.monotonic()
        if sequence.started_at is None:  # what a preempted sequence finds again is its own work, not a hit
            sequence.started_at = now
            sequence.cached_tokens = path.resumes_at
            sequence.tokens = array("i", sequence.tokens)
        self.moves.append(Admitted(request_id, now, sequence.cached_tokens))

    def _still_needs(self, sequence: SequenceState) -> int:
        return max(0, self._pages_for(sequence) - len(sequence.pages))

    def _pages_for(self, sequence: SequenceState) -> int:
        return self._layout.pages_for(len(sequence.tokens), sequence.request.largest_indivisible)

    def _commit_chunk(self, chunk: Chunk, result: ChunkResult) -> list[Event]:
        sequence = chunk.sequence
        is_first = not sequence.generated
        sequence.in_flight = 0
        sequence.awaiting = False
        sequence.prompt_logprobs += result.prompt_logprobs
        sequence.tokens.extend(sample.token for sample in result.samples)
        # It may have been preempted while the chunk was in flight.
        if sequence.held_pages is not None and not result.error:
            accepted_drafts = max(0, len(result.samples) - 1)
            self._advance(sequence, chunk.start + chunk.known + accepted_drafts)
            if chunk.drafts:
                sequence.pages.trim(sequence.computed)
        if result.finish_reason:
            self.remove(sequence.request.id)
        return _events(sequence, result, is_first)

    def _advance(self, sequence: SequenceState, computed: int) -> None:
        """Only here is work published, once it is known to be finite and will never be rolled back."""
        sequence.computed = computed
        if self._reuse_prefixes:
            sequence.pages.publish(sequence.tokens, computed)
        sequence.pages.slide(computed)

    def _release_pages(self, sequence: SequenceState) -> None:
        sequence.pages.release()
        sequence.held_pages = None
        sequence.computed = 0
        sequence.in_flight = 0


def _next_block_is_shared(leader: SequenceState, follower: SequenceState) -> bool:
    block = leader.computed // BLOCK_TOKENS
    end = round_down(leader.computed, BLOCK_TOKENS) + BLOCK_TOKENS
    if end > min(leader.first_output, follower.first_output) or leader.request.scope != follower.request.scope:
        return False
    if block_key(leader.tokens, leader.request.spans, block) != block_key(
        follower.tokens, follower.request.spans, block
    ):
        return False
    return leader.tokens[:end].tobytes() == follower.tokens[:end].tobytes()


def _events(sequence: SequenceState, result: ChunkResult, is_first: bool) -> list[Event]:
    """An event for each sample. The last also ends the request, unless an error does, or there is no sample."""
    request_id = sequence.request.id
    events = [Event(request_id, sample.token, sample.logprobs) for sample in result.samples]
    if result.error or (result.finish_reason and not events):
        events.append(Event(request_id, error=result.error))
    if result.finish_reason:
        events[-1] = events[-1]._replace(finish_reason=result.finish_reason)
    if is_first and events and not events[0].error:
        assert sequence.started_at is not None
        report = PromptReport(
            queue_seconds=sequence.started_at - sequence.arrived_at,
            prefill_seconds=time.monotonic() - sequence.started_at,
            cached_tokens=sequence.cached_tokens,
            prompt_logprobs=sequence.prompt_logprobs,
        )
        events[0] = events[0]._replace(prompt=report)
    return events
