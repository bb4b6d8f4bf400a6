"""Scheduler and cache together, with a stand-in for the arena that records what each slot holds."""

import random
from collections import Counter, defaultdict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from simulation import Simulation, answer, make_layout
from transom.protocol.request import Span
from transom.scheduling.budget import Costs, StepSizer
from transom.scheduling.step import ChunkResult, Step
from transom_kernels.geometry import ceil_div

SHARE = st.floats(0, 1)
SPAN_TOKENS = 19
NOT_FINITE = "not finite"


class SchedulerMachine(RuleBasedStateMachine):
    """Steps are driven as the engine drives them: with drafts, or with each scheduled before the last is committed."""

    @initialize(
        layers=st.sampled_from([(5, 1), (1, 1), (11, 2), (0, 2), (2, 0)]),
        window=st.sampled_from([1, 16, 21, 50]),
        pages=st.integers(6, 24),
        sequences=st.integers(1, 5),
        budget=st.sampled_from([5, 16, 70]),
        reuse=st.sampled_from([True, True, False]),
        mode=st.sampled_from(["plain", "drafts", "overlap"]),
    )
    def start(self, layers, window, pages, sequences, budget, reuse, mode):
        self.layout = make_layout(*layers, window)
        self.simulation = Simulation(self.layout, pages, sequences, budget, reuse, SPAN_TOKENS)
        self.scheduler = self.simulation.scheduler
        self.max_sequences, self.budget, self.mode = sequences, budget, mode
        self.arena, self.histories, self.random = defaultdict(dict), [[]], random.Random(0)
        self.in_flight, self.doomed = Step([]), set()

    @rule(
        requests=st.lists(
            st.tuples(SHARE, SHARE, SHARE, SHARE, st.integers(0, 3), st.sampled_from([None, None, False, True])),
            min_size=1,
            max_size=4,
        )
    )
    def add(self, requests):
        """Each prompt follows an earlier conversation for a while, then parts from it. Some hold a span."""
        for parent, kept, prompt_share, reply_share, token, indivisible in requests:
            longest = self.layout.longest_sequence(self.scheduler.pool.capacity, 200, SPAN_TOKENS if indivisible else 0)
            history = self.histories[int(parent * (len(self.histories) - 1))]
            length = max(1, int(prompt_share * (longest - 1)))
            prompt = (history[: int((1 - kept) * len(history))] + [token] * length)[:length]
            reply = max(1, int(reply_share * (longest - length)))
            spans = ()
            if indivisible is not None and length > 25 + SPAN_TOKENS:
                digest = bytes([token % 2, indivisible])
                spans = (Span(start=25, length=SPAN_TOKENS, digest=digest, encoder_inputs={}, indivisible=indivisible),)
            self.simulation.submit(prompt, reply, seed=token, cache_salt="salt" if token == 3 else None, spans=spans)
            self.histories.append(prompt + [token] * reply)

    @precondition(lambda self: self.simulation.busy)
    @rule(data=st.data(), by_a_fault=st.booleans())
    def end_one(self, data, by_a_fault):
        """A fault spoils all that the request's next chunk writes."""
        request_id = data.draw(st.sampled_from([*self.scheduler.running, *self.scheduler.waiting]))
        (self.doomed.add if by_a_fault else self.scheduler.remove)(request_id)

    @rule(count=st.integers(1, 25))
    def steps(self, count):
        for _ in range(count):
            if self.simulation.busy:
                self.step()

    def step(self):
        scheduler = self.scheduler
        if scheduler.wanted_span:
            scheduler.mark_encoded(*scheduler.wanted_span)
        oldest = next(iter(scheduler.running.values()), None)
        step = scheduler.schedule(self.drafts())
        self.check_shape(step, oldest)
        for source, target in step.copies:
            self.arena[target] = dict(self.arena[source])
        spoiled = [chunk for chunk in step.chunks if chunk.sequence.request.id in self.doomed]
        self.forward(step, spoiled)
        self.commit()
        # The engine also leaves out a chunk whose grammar has to wait.
        deferred = [chunk for chunk in step.chunks if chunk.is_decode and self.random.random() < 0.05]
        step = step.only(chunk for chunk in step.chunks if scheduler.holds(chunk.sequence) and chunk not in deferred)
        scheduler.launch(step)
        self.in_flight, self.spoiled = step, spoiled
        if self.mode != "overlap":
            self.commit()
        self.pages_are_accounted_for()

    def drafts(self):
        running = self.scheduler.running.values() if self.mode == "drafts" else ()
        return {
            sequence: [sequence.request.task.seed + (self.random.random() < 0.2) for _ in range(count)]
            for sequence in running
            if sequence.uncomputed == 1 and sequence.generated and (count := min(20, sequence.tokens_left - 1))
        }

    def check_shape(self, step, oldest):
        assert len(step.chunks) <= self.max_sequences
        assert step.rows <= self.budget + SPAN_TOKENS * any(chunk.sequence.request.spans for chunk in step.chunks)
        assert not oldest or oldest.in_flight or oldest in [chunk.sequence for chunk in step.chunks]
        for chunk in step.chunks:
            request = chunk.sequence.request
            assert 0 < chunk.known <= chunk.sequence.uncomputed
            assert not (request.span_split_by(chunk.start) or request.span_split_by(chunk.stop))
            assert all(span in chunk.sequence.encoded for span in request.spans if span.stop > chunk.start)

    def forward(self, step, spoiled):
        holders = Counter(page for page, _ in self.held())
        for chunk in step.chunks:
            for page, offset, content in self.slots(chunk, written=True):
                assert holders[page] == 1, "a page that is being written is shared"
                self.arena[page][offset] = NOT_FINITE if chunk in spoiled else content
        for chunk in step.chunks:
            for page, offset, content in () if chunk in spoiled else self.slots(chunk, written=False):
                assert self.arena[page][offset] == content, "a live key was lost"

    def commit(self):
        failure = ChunkResult(finish_reason="error", error=NOT_FINITE)
        chunks = [chunk for chunk in self.in_flight.chunks if self.scheduler.holds(chunk.sequence)]
        self.scheduler.commit([(chunk, failure if chunk in self.spoiled else answer(chunk)) for chunk in chunks])
        self.in_flight = Step([])

    def slots(self, chunk, written):
        """Those that a chunk writes or reads. What a slot holds depends on every token and span up to it."""
        request = chunk.sequence.request
        known = [*chunk.sequence.tokens, request.task.seed][: chunk.start + chunk.known]
        tokens = bytes([*known, *chunk.drafts])
        for name, table in chunk.sequence.pages.tables.items():
            seen_from = max(0, chunk.start - table.group.kind.window + 1) if name == "local" else 0
            for position in range(chunk.start if written else seen_from, chunk.stop):
                number, offset = divmod(position, table.group.page_tokens)
                media = [span.digest for span in request.spans if span.start <= position]
                content = (name, request.scope, tokens[: position + 1], media)
                yield table.entries[number % len(table.entries)], offset, content

    def held(self):
        return [
            (table.page(number), name)
            for sequence in self.scheduler.running.values()
            for name, table in sequence.pages.tables.items()
            for number in range(table.start, table.stop)
        ]

    @invariant()
    def pages_are_accounted_for(self):
        pool, held = self.scheduler.pool, set(self.held())
        assert len(held) + pool.available == pool.capacity, "a page was lost"
        assert +pool.used == Counter(name for _, name in held)
        for sequence in self.scheduler.running.values():
            if (ring := sequence.pages.tables.get("local")) and not sequence.in_flight:
                # A chunk that was deferred, or that had to wait for room, keeps the pages that it took.
                ahead = ring.stop - ceil_div(sequence.computed, ring.group.page_tokens)
                assert len(ring) - ahead <= ceil_div(ring.group.kind.window, ring.group.page_tokens) + 1
                assert ahead <= 2

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        self.steps(20_000)
        assert not self.simulation.busy, "a request never ended"
        pool = self.scheduler.pool
        assert len({pool.take("local") for _ in range(pool.capacity)}) == pool.capacity
        assert not pool.index.root.children, "the index outlived its pages"


TestSchedulerMachine = SchedulerMachine.TestCase
TestSchedulerMachine.settings = settings(max_examples=200, stateful_step_count=20, derandomize=True, deadline=None)


@pytest.mark.parametrize(
    ("local", "global_", "page_tokens"),
    [
        (15, 3, (16, 80)),
        (52, 10, (16, 80)),
        (13, 13, (16, 16)),
        (22, 4, (32, 176)),
        (29, 5, (16, 96)),
        (0, 30, (16,)),
    ],
)
def test_page_runs_of_released_shapes(local, global_, page_tokens):
    layout = make_layout(local, global_, 512)
    assert tuple(group.page_tokens for group in layout.groups.values()) == page_tokens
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
    simulation, durations = Simulation(make_layout(5, 1, 64), 1000, pace=StepSizer(512, costs)), []
    simulation.submit([0] * 32_000, 1)
    while simulation.busy:
        step = simulation.scheduler.schedule()
        durations.append(0.01 + sum(chunk.rows * costs.per_token(chunk.sequence) for chunk in step.chunks) / 800)
        simulation.step(step, durations[-1])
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
