"""Scheduler and cache together, with a stand-in for the arena that records what each slot holds."""

import itertools
import random
from collections import Counter, defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from simulation import Simulation, make_layout
from transom.pace import Costs, Pace
from transom_kernels.geometry import ceil_div

SHARE = st.floats(0, 1)


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        layers=st.sampled_from([(5, 1), (1, 1), (11, 2), (0, 2), (2, 0)]),
        window=st.sampled_from([1, 16, 21, 50]),
        pages=st.integers(6, 24),
        sequences=st.integers(1, 5),
        budget=st.sampled_from([5, 16, 70]),
        reuse=st.sampled_from([True, True, False]),
    )
    def start(self, layers, window, pages, sequences, budget, reuse):
        self.layout = make_layout(*layers, window)
        self.simulation = Simulation(self.layout, pages, sequences, budget, reuse)
        self.scheduler = self.simulation.scheduler
        self.longest = self.layout.longest_sequence(pages, 200)
        self.limits, self.arena, self.histories = (sequences, budget), defaultdict(dict), [[]]

    @rule(requests=st.lists(st.tuples(SHARE, SHARE, SHARE, SHARE, st.integers(0, 3)), min_size=1, max_size=4))
    def add(self, requests):
        """Each prompt follows an earlier conversation for a while, then parts from it."""
        for parent, kept, prompt_share, reply_share, token in requests:
            history = self.histories[int(parent * (len(self.histories) - 1))]
            length = max(1, int(prompt_share * (self.longest - 1)))
            prompt = (history[: int((1 - kept) * len(history))] + [token] * length)[:length]
            reply = max(1, int(reply_share * (self.longest - length)))
            self.simulation.submit(prompt, reply, seed=token, cache_salt="salt" if token == 3 else None)
            self.histories.append(prompt + [token] * reply)

    @precondition(lambda self: self.simulation.busy)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.remove(data.draw(st.sampled_from([*self.scheduler.running, *self.scheduler.waiting])))

    @rule(count=st.integers(1, 25))
    def steps(self, count):
        for _ in range(count):
            if self.simulation.busy:
                self.step()

    def step(self):
        oldest = next(itertools.chain(self.scheduler.running.values(), self.scheduler.waiting.values()))
        plan, copies = self.scheduler.schedule()
        assert plan[oldest] > 0
        assert len(plan) <= self.limits[0]
        assert sum(plan.values()) <= self.limits[1]
        assert all(0 < count <= sequence.gap for sequence, count in plan.items())
        for source, target in copies:
            self.arena[target] = dict(self.arena[source])
        holders = Counter(page for page, _ in self.held())
        for sequence, count in plan.items():
            for page, offset, content in self.slots(sequence, count, written=True):
                assert holders[page] == 1, "a page that is being written is shared"
                self.arena[page][offset] = content
        for sequence, count in plan.items():
            for page, offset, content in self.slots(sequence, count, written=False):
                assert self.arena[page][offset] == content, "a live key was lost"
        self.simulation.step(plan)
        self.pages_are_accounted_for()

    def slots(self, sequence, count, written):
        """Those that a chunk writes or reads. What a slot holds depends on every token up to it."""
        end, tokens = sequence.computed + count, bytes(sequence.tokens.tolist())
        for kind, table in sequence.pages.tables.items():
            seen_from = max(0, sequence.computed - self.layout.window + 1) if kind == "local" else 0
            for position in range(sequence.computed if written else seen_from, end):
                number, offset = divmod(position, table.page_tokens)
                content = (kind, sequence.request.cache_salt, tokens[: position + 1])
                yield table.entries[number % len(table.entries)], offset, content

    def tables(self):
        return [table for sequence in self.scheduler.running.values() for table in sequence.pages.tables.values()]

    def held(self):
        return [
            (table.page(number), table.kind) for table in self.tables() for number in range(table.start, table.stop)
        ]

    @invariant()
    def pages_are_accounted_for(self):
        pool, held = self.scheduler.pool, set(self.held())
        assert len(held) + pool.available == pool.capacity, "a page was lost"
        assert +pool.used == Counter(kind for _, kind in held)
        for table in self.tables():
            assert table.kind == "global" or len(table) <= ceil_div(self.layout.window, table.page_tokens) + 1

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        self.steps(20_000)
        assert not self.simulation.busy, "a request never ended"
        pool = self.scheduler.pool
        assert len({pool.take("local") for _ in range(pool.capacity)}) == pool.capacity
        assert not pool.index.root.children, "the index outlived its pages"


TestSchedulerMachine = SchedulerMachine.TestCase
TestSchedulerMachine.settings = settings(max_examples=100, stateful_step_count=20, derandomize=True, deadline=None)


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
    simulation = Simulation(layout, 7 * layout.pages_for(400))
    for token in range(7):
        simulation.submit([token] * 300, 100)
    most = 0
    while simulation.busy:
        most = max(most, len(simulation.step()))
    assert (most, simulation.scheduler.preemptions) == (7, 0)


def test_the_longest_prompt_finishes_alone_without_evicting_itself():
    layout = make_layout(5, 1, 64)
    simulation, length = Simulation(layout, 12), layout.longest_sequence(12, 10_000) - 1
    simulation.ask([0] * length)
    assert (simulation.computed_tokens, simulation.scheduler.preemptions) == (length, 0)


def test_long_prompts_share_steps_with_streams_and_later_prompts():
    simulation = Simulation(make_layout(5, 1, 64), 1000, pace=100)
    simulation.submit([0] * 5, 50)
    simulation.step()
    simulation.submit([1] * 5000, 1)
    assert simulation.step() == {0: 1, 1: 99}
    for token in range(2, 12):
        simulation.submit([token] * 3000, 1)
    short = simulation.submit([99] * 30, 1)
    counts = simulation.step()
    assert (counts[0], counts[1], counts[short]) == (1, 59, 30)


def test_the_budget_follows_step_time_as_the_context_grows():
    costs = Costs(per_visible_token=1e-4, per_logit_row=2)
    simulation, durations = Simulation(make_layout(5, 1, 64), 1000, pace=Pace(512, costs)), []
    simulation.submit([0] * 32_000, 1)
    while simulation.busy:
        plan, _ = simulation.scheduler.schedule()
        durations.append(0.01 + sum(count * costs.per_token(sequence) for sequence, count in plan.items()) / 800)
        simulation.step(plan, durations[-1])
    assert max(durations) < 0.33
    assert min(durations[5:-1]) > 0.27


def test_ten_times_the_cache_wastes_little_work_and_counts_no_hits():
    layout, rng = make_layout(15, 3, 512), random.Random(0)
    simulation = Simulation(layout, 8 * layout.pages_for(800))
    jobs = [([token] * rng.randint(200, 900), rng.randint(64, 400)) for token in range(80)]
    for job in jobs:
        simulation.submit(*job)
    simulation.run()
    assert simulation.scheduler.preemptions > 0
    assert simulation.computed_tokens < 1.1 * sum(len(prompt) + reply for prompt, reply in jobs)
    assert sum(sequence.cached_tokens for sequence in simulation.finished.values()) == 0
