"""What the prefix cache keeps, on the page layout of Gemma 3 270M."""

import itertools
import random

import pytest

from simulation import Simulation, make_layout

LAYOUT = make_layout(15, 3, 512)
_tokens = itertools.count(1)


def fresh(length):
    return [next(_tokens)] * length


def fill(simulation, times=2):
    for _ in range(times * simulation.scheduler.pool.capacity // 30):
        simulation.ask(fresh(400))


def resumes_within_a_block(sequence, parting):
    return parting - 16 <= sequence.cached_tokens <= parting


@pytest.mark.parametrize("full", [False, True], ids=["idle", "filled twice"])
def test_a_new_question_on_a_known_document(full):
    simulation, document = Simulation(LAYOUT, 1100), fresh(3000)
    if full:
        fill(simulation)
    simulation.ask(document + fresh(600), 16)
    for _ in range(40):  # the point where prompts part outlives the traffic between them
        assert resumes_within_a_block(simulation.ask(document + fresh(40), 16), 3000)
        simulation.ask(fresh(4000))


def test_the_same_prompt_after_a_reply_longer_than_the_window():
    simulation, prompt = Simulation(LAYOUT, 150), fresh(1500)
    simulation.ask(prompt, 1400)
    assert resumes_within_a_block(simulation.ask(prompt), 1499)


def test_message_boundaries_outlast_the_pages_between_them():
    simulation, system, turn = Simulation(LAYOUT, 400), fresh(1000), fresh(9000)
    simulation.ask(system + turn + fresh(4000), message_offsets=[4, 1000, 10_000, 13_995])
    assert resumes_within_a_block(simulation.ask(system + turn + fresh(50)), 10_000)
    assert resumes_within_a_block(simulation.ask(system + fresh(50)), 1000)


def test_choices_wait_for_one_computation_and_block_nobody():
    simulation, prompt = Simulation(LAYOUT, 1000), fresh(5000)
    choices = [simulation.submit(prompt, 5, seed=seed) for seed in range(4)]
    other = simulation.submit(fresh(20), 5)
    assert set(simulation.step()) == {choices[0], other}
    simulation.run()
    assert all(resumes_within_a_block(simulation.finished[choice], 4999) for choice in choices[1:])


def test_salts_share_nothing():
    simulation, prompt = Simulation(LAYOUT, 1000), fresh(100)
    assert [simulation.ask(prompt, cache_salt=salt).cached_tokens for salt in (None, "a", "b", "a", None)] == [
        0,
        0,
        0,
        96,
        96,
    ]


def reuse_with_chats_taking_turns(load, *, shuffled=False, rewritten=False, stale=False, together=1, turns=8):
    """The share of what could be reused that was. `load` is the chats' final live state over the cache's size."""
    rng, chats = random.Random(0), [fresh(3000) for _ in range(24)]
    simulation = Simulation(LAYOUT, int(len(chats) * LAYOUT.pages_for(3000 + turns * 110) / load))
    if stale:
        fill(simulation)
    possible = reused = 0
    for turn in range(turns):
        order = rng.sample(chats, len(chats)) if shuffled else chats
        for group in (order[start : start + together] for start in range(0, len(order), together)):
            asked = []
            for chat in group:
                possible += len(chat) - 60 * rewritten if turn else 0
                chat += fresh(50)
                asked.append(simulation.submit(chat, 60, message_offsets=[len(chat) - 50, len(chat) - 5]))
                chat += fresh(60) if rewritten else [0] * 60
            simulation.run()
            reused += sum(simulation.finished.pop(request).cached_tokens for request in asked)
    return reused / possible


@pytest.mark.parametrize(
    "variant", [{}, {"shuffled": True}, {"rewritten": True}, {"stale": True}, {"together": 4}], ids=str
)
def test_reuse_holds_while_chats_fit(variant):
    assert reuse_with_chats_taking_turns(0.8, **variant) > 0.85


@pytest.mark.parametrize(
    ("variant", "published"),
    [({}, (0.90, 0.66, 0.40)), ({"rewritten": True}, (0.81, 0.60, 0.35)), ({"shuffled": True}, (0.77, 0.42, 0.17))],
    ids=["in rotation", "rewritten", "in random order"],
)
def test_reuse_falls_gradually_after_that(variant, published):
    found = [reuse_with_chats_taking_turns(load, **variant) for load in (1.0, 1.25, 2.0)]
    assert found == pytest.approx(published, abs=0.02)
