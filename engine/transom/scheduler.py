"""Decides each step: which sequences run, and how many tokens each computes."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from typing import TypeAlias

from transom.cache.layout import CacheLayout
from transom.cache.pool import PagePool
from transom.cache.tables import SequencePages
from transom.cache.trail import Trail
from transom.pace import Budget, Pace
from transom.request import Request
from transom.sequence import Sequence
from transom_kernels.geometry import BLOCK_TOKENS, round_down

Plan: TypeAlias = dict[Sequence, int]

_LONG_PREFILL_STEPS = 4  # a prompt with more full steps than this to go shares them with later arrivals


class Scheduler:
    def __init__(self, layout: CacheLayout, pages: int, max_sequences: int, pace: Pace, reuse_prefixes: bool) -> None:
        self.pool = PagePool(pages)
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.preemptions = 0
        self.stalls: Counter[str] = Counter()  # steps that left a request waiting, by what it lacked
        self._layout, self._pace = layout, pace
        self._max_sequences = max_sequences
        self._reuse_prefixes = reuse_prefixes

    def add(self, request: Request) -> None:
        assert self._layout.pages_for(len(request.prompt) + request.max_tokens) <= self.pool.capacity
        self.waiting[request.id] = Sequence(request)

    def remove(self, request_id: int) -> None:
        """For a request that has ended or was cancelled. An unknown id has ended already."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            sequence.stop()

    def schedule(self) -> tuple[Plan, list[tuple[int, int]]]:
        """The step, and the (source, target) page copies to make before it, in order.

        Every running sequence gets one token. The rest of the budget goes to prompts, oldest first, except that long
        prompts together take only half until the others have had their turn.
        """
        preempted = self._secure_one_token_each()
        plan, budget, copies = dict.fromkeys(self.running.values(), 1), self._pace.budget(), []
        for sequence in plan:
            budget.spend(sequence, 1, on_prompt=False)
        prefilling = [sequence for sequence in plan if sequence.gap > 1]
        long_ones: list[Sequence] = []

        def first_share(sequence: Sequence) -> int:
            allowed = budget.allows(sequence)
            if sequence.gap <= _LONG_PREFILL_STEPS * self._pace.max_tokens:
                return allowed
            long_ones.append(sequence)
            return (allowed + 1) // 2 if len(long_ones) == 1 else 0

        for sequence in prefilling:
            self._extend(plan, budget, sequence, first_share(sequence))
        for newcomer in () if preempted else self._admissions(budget, prefilling):
            copies += newcomer.pages.copies
            self._extend(plan, budget, newcomer, max(1, first_share(newcomer)))
        for sequence in prefilling:
            self._extend(plan, budget, sequence, budget.allows(sequence))
        return plan, copies

    def advance(self, plan: Plan, seconds: float) -> None:
        """Record that a step has run."""
        self._pace.record(plan, seconds)
        for sequence, count in plan.items():
            sequence.computed += count
            if self._reuse_prefixes:
                sequence.pages.publish(sequence.tokens, sequence.computed)
            sequence.pages.slide(sequence.computed)

    def _secure_one_token_each(self) -> bool:
        """When pages run out the newest sequence gives way, so the oldest always advances."""
        before = self.preemptions
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and sequence.pages.grow(sequence.computed + 1) <= sequence.computed:
                newest_id, newest = self.running.popitem()
                newest.stop()
                self.waiting[newest_id] = newest
                self.waiting.move_to_end(newest_id, last=False)
                self.preemptions += 1
        return self.preemptions > before

    def _extend(self, plan: Plan, budget: Budget, sequence: Sequence, tokens: int) -> None:
        """Add up to `tokens` to a sequence's chunk, as far as pages allow."""
        planned = plan.get(sequence, 0)
        length = sequence.computed + min(sequence.gap, planned + tokens)
        plan[sequence] = sequence.pages.grow(length) - sequence.computed
        budget.spend(sequence, plan[sequence] - planned)

    def _admissions(self, budget: Budget, prefilling: list[Sequence]) -> Iterator[Sequence]:
        """Start waiting sequences in order, while each whole prompt fits beside what running prompts still need."""
        for sequence in list(itertools.islice(self.waiting.values(), 2 * self._max_sequences)):
            if len(self.running) >= self._max_sequences or not budget.allows(sequence):
                self.stalls["slots" if len(self.running) >= self._max_sequences else "compute"] += 1
                return
            if self._reuse_prefixes and any(_is_computing_for(other, sequence) for other in prefilling):
                continue
            trail = Trail(self._layout, self.pool, sequence.request, sequence.tokens, sequence.reusable)
            needed = self._layout.pages_for(len(sequence.tokens)) - trail.shared_pages()
            if needed + sum(map(self._still_needs, prefilling)) > self.pool.available:
                self.stalls["cache"] += 1
                return
            self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
            sequence.start(SequencePages(self._layout, self.pool, self._pace.max_tokens, trail), trail.resumes_at)
            prefilling.append(sequence)
            yield sequence

    def _still_needs(self, sequence: Sequence) -> int:
        return max(0, self._layout.pages_for(len(sequence.tokens)) - len(sequence.pages))


def _is_computing_for(leader: Sequence, follower: Sequence) -> bool:
    """Whether the leader's next block is one that the follower could reuse, and so should wait for."""
    end = round_down(leader.computed, BLOCK_TOKENS) + BLOCK_TOKENS
    return (
        end <= min(leader.reusable, follower.reusable)
        and leader.request.cache_salt == follower.request.cache_salt
        and leader.tokens[end - BLOCK_TOKENS : end] == follower.tokens[end - BLOCK_TOKENS : end]
        and leader.tokens[:end].tobytes() == follower.tokens[:end].tobytes()
    )
