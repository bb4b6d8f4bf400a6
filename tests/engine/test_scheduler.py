"""Scheduler and cache together, with a stand-in for the arena that records what each slot holds."""

import itertools
from array import array
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from transom.cache.layout import CacheLayout
from transom.models.spec import LayerSpec
from transom.request import Request
from transom.scheduler import Scheduler
from transom_kernels.geometry import KVShape, ceil_div


def make_layout(local, global_, window, kv=KVShape(1, 16, 16)):  # noqa: B008
    return CacheLayout([LayerSpec(window, 1, kv, ())] * local + [LayerSpec(None, 1, kv, ())] * global_, 2)


def submit(scheduler, request_id, length, max_tokens):
    scheduler.add(Request(request_id, array("i", [request_id] * length), max_tokens))


def run_step(scheduler, plan=None):
    plan = plan or scheduler.schedule()
    scheduler.advance(plan)
    for sequence in plan:
        if not sequence.gap:
            sequence.tokens.append(0)
            if sequence.generated >= sequence.request.max_tokens:
                scheduler.remove(sequence.request.id)
    return {sequence.request.id: count for sequence, count in plan.items()}


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        layers=st.sampled_from([(5, 1), (1, 1), (11, 2), (0, 2), (2, 0)]),
        window=st.sampled_from([1, 16, 21, 50]),
        pages=st.integers(6, 24),
        sequences=st.integers(1, 6),
        budget=st.sampled_from([1, 5, 16, 70]),
    )
    def start(self, layers, window, pages, sequences, budget):
        self.layout = make_layout(*layers, window)
        self.scheduler = Scheduler(self.layout, pages, sequences, budget)
        self.longest = self.layout.longest_sequence(pages, 200)
        self.limits, self.ids, self.slots = (sequences, budget), itertools.count(), {}

    @rule(lengths=st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=4))
    def add(self, lengths):
        for prompt_share, reply_share in lengths:
            length = max(1, int(prompt_share * (self.longest - 1)))
            submit(self.scheduler, next(self.ids), length, max(1, int(reply_share * (self.longest - length))))

    @precondition(lambda self: self.scheduler.running or self.scheduler.waiting)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.remove(data.draw(st.sampled_from([*self.scheduler.running, *self.scheduler.waiting])))

    @rule(count=st.integers(1, 25))
    def steps(self, count):
        for _ in range(count):
            self.step()

    def step(self):
        scheduler = self.scheduler
        oldest = min([*scheduler.running.items(), *scheduler.waiting.items()], default=(0, None))[1]
        plan = scheduler.schedule()
        assert oldest is None or plan[oldest] > 0
        assert len(plan) <= self.limits[0]
        assert sum(plan.values()) <= self.limits[1]
        for write in (True, False):
            for sequence, count in plan.items():
                assert 0 < count <= sequence.gap
                for kind, table in sequence.pages.tables.items():
                    seen_from = max(0, sequence.computed - self.layout.window + 1) if kind == "local" else 0
                    for position in range(sequence.computed if write else seen_from, sequence.computed + count):
                        number, offset = divmod(position, table.page_tokens)
                        slot = table.entries[number % len(table.entries)], offset
                        if write:
                            self.slots[slot] = (sequence.request.id, kind, position)
                        assert self.slots[slot] == (sequence.request.id, kind, position), "a live key was lost"
        if plan:
            run_step(scheduler, plan)
        self.pages_are_accounted_for()

    @invariant()
    def pages_are_accounted_for(self):
        pool = self.scheduler.pool
        tables = [table for sequence in self.scheduler.running.values() for table in sequence.pages.tables.values()]
        held = [(table.page(number), table.kind) for table in tables for number in range(table.start, table.stop)]
        assert len({page for page, _ in held}) == len(held), "a page has two writers"
        assert len(held) + pool.available == pool.capacity, "a page was lost"
        assert +pool.used == Counter(kind for _, kind in held)
        for table in tables:
            assert table.kind == "global" or len(table) <= ceil_div(self.layout.window, table.page_tokens) + 1

    def teardown(self):
        if hasattr(self, "scheduler"):
            for _ in range(50_000):
                if not (self.scheduler.running or self.scheduler.waiting):
                    assert self.scheduler.pool.available == self.scheduler.pool.capacity
                    return
                self.step()
            pytest.fail("a request never ended")


TestSchedulerMachine = SchedulerMachine.TestCase
TestSchedulerMachine.settings = settings(max_examples=60, stateful_step_count=20, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    ("local", "global_", "page_tokens"),
    [
        (15, 3, (16, 80)),
        (52, 10, (16, 80)),
        (13, 13, (16, 16)),
        (22, 4, (32, 176)),
        (29, 5, (16, 96)),
        (0, 30, (16, 16)),
    ],
)
def test_page_runs_of_released_shapes(local, global_, page_tokens):
    layout = make_layout(local, global_, 512)
    assert tuple(layout.page_tokens.values()) == page_tokens
    for place in layout.layers:
        assert place.offset + place.page_tokens * place.token_bytes <= layout.page_bytes


def test_as_many_sequences_run_as_the_layout_says():
    layout = make_layout(5, 1, 64)
    scheduler = Scheduler(layout, 7 * layout.pages_for(400), 256, 512)
    for request_id in range(7):
        submit(scheduler, request_id, 300, 100)
    most = 0
    while scheduler.running or scheduler.waiting:
        most = max(most, len(run_step(scheduler)))
    assert (most, scheduler.preemptions) == (7, 0)


def test_the_longest_prompt_finishes_alone_without_evicting_itself():
    layout = make_layout(5, 1, 64)
    scheduler = Scheduler(layout, 12, 4, 512)
    submit(scheduler, 0, layout.longest_sequence(12, 10_000) - 1, 1)
    while scheduler.running or scheduler.waiting:
        assert run_step(scheduler)[0] > 0
    assert scheduler.preemptions == 0


def test_a_long_prompt_shares_steps_with_streams_and_later_prompts():
    scheduler = Scheduler(make_layout(5, 1, 64), 1000, 4, 100)
    submit(scheduler, 0, 5, 50)
    run_step(scheduler)
    submit(scheduler, 1, 5000, 1)
    assert run_step(scheduler) == {0: 1, 1: 99}
    submit(scheduler, 2, 30, 1)
    assert run_step(scheduler) == {0: 1, 1: 69, 2: 30}
