"""Decides each step: which sequences run, and how many tokens each computes."""

from collections import OrderedDict
from typing import TypeAlias

from transom.cache.layout import CacheLayout
from transom.cache.pool import PagePool
from transom.cache.tables import SequencePages
from transom.request import Request
from transom.sequence import Sequence

Plan: TypeAlias = dict[Sequence, int]

_LONG_PREFILL_STEPS = 4  # a prompt with more steps than this to go shares them with later arrivals


class Scheduler:
    def __init__(self, layout: CacheLayout, pages: int, max_sequences: int, max_step_tokens: int) -> None:
        self.pool = PagePool(pages)
        self.running: dict[int, Sequence] = {}  # oldest first
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.preemptions = 0
        self._layout = layout
        self._max_sequences = max_sequences
        self._max_step_tokens = max_step_tokens

    def add(self, request: Request) -> None:
        assert self._layout.pages_for(len(request.prompt) + request.max_tokens) <= self.pool.capacity
        self.waiting[request.id] = Sequence(request)

    def remove(self, request_id: int) -> None:
        """For a request that has ended or was cancelled. An unknown id has ended already."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            sequence.stop()

    def schedule(self) -> Plan:
        """Every running sequence gets one token. What is left of the budget goes to prompts, oldest first."""
        preempted = self._secure_one_token_each()
        plan = dict.fromkeys(self.running.values(), 1)
        spare = self._max_step_tokens - len(plan)
        prefilling = [sequence for sequence in plan if sequence.gap > 1]
        for sequence in prefilling:
            spare -= self._extend(plan, sequence, self._share(sequence, spare))
        while spare > 0 and not preempted and (newcomer := self._admit()):
            prefilling.append(newcomer)
            spare -= self._extend(plan, newcomer, self._share(newcomer, spare))
        for sequence in prefilling:
            spare -= self._extend(plan, sequence, spare)
        return plan

    def advance(self, plan: Plan) -> None:
        """Record that a step has run."""
        for sequence, count in plan.items():
            sequence.computed += count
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

    def _share(self, sequence: Sequence, spare: int) -> int:
        return (spare + 1) // 2 if sequence.gap > _LONG_PREFILL_STEPS * self._max_step_tokens else spare

    def _extend(self, plan: Plan, sequence: Sequence, tokens: int) -> int:
        """Add up to `tokens` to a sequence's chunk, as far as pages allow. Return how many were added."""
        planned = plan.get(sequence, 0)
        plan[sequence] = (
            sequence.pages.grow(sequence.computed + min(sequence.gap, planned + tokens)) - sequence.computed
        )
        return plan[sequence] - planned

    def _admit(self) -> Sequence | None:
        """Start the first in line if its whole prompt fits beside what running prompts still need."""
        if not self.waiting or len(self.running) >= self._max_sequences:
            return None
        request_id, sequence = next(iter(self.waiting.items()))
        owed = sum(self._still_needs(other) for other in self.running.values() if other.gap > 1)
        if self._layout.pages_for(len(sequence.tokens)) + owed > self.pool.available:
            return None
        self.running[request_id] = self.waiting.pop(request_id)
        sequence.start(SequencePages(self._layout, self.pool, self._max_step_tokens))
        return sequence

    def _still_needs(self, sequence: Sequence) -> int:
        return max(0, self._layout.pages_for(len(sequence.tokens)) - len(sequence.pages))
