"""Whatever goes wrong with one request, the others get the answers that they would have got."""

import dataclasses
import json
import multiprocessing
import random
import shutil
import sys
from array import array
from collections import defaultdict

import pytest

import tiny
from backends import like_a_gpu
from tiny import IDS, POISON, random_prompt
from transom import SamplingParams, TransomError
from transom.engine import engine as engine_module
from transom.engine.constraints import budget
from transom.engine.constraints.constraint import Constraint
from transom.engine.speculation.ngram import NgramDrafter
from transom.errors import INTERNAL_ERROR, GenerationError
from transom.frontend.claims import Claim
from transom.protocol.request import Generate, Request
from transom.runner import runner
from transom.runner.sampling import SamplingBuilder
from transom.scheduling.scheduler import Scheduler

PARAMS = SamplingParams(max_tokens=30, seed=0, ignore_eos=True)
LETTERS = dataclasses.replace(PARAMS, structured_outputs={"regex": "[a-z]+"}, logit_bias={IDS["a"]: 5})
DOOMED = [7, 7, 7]


def outcomes(llm, *jobs):
    """For each (prompt, params), run together: its tokens, or the error that ended it."""
    requests = []
    for prompt, params in jobs:
        checked = llm._requests.checked(llm.encoder.encode(prompt), params, Claim())
        requests += [reply.request for reply in llm._requests.replies([checked], params, Claim())]
    for request in requests:
        llm.engine.add(request)
    found = defaultdict(list)
    while llm.engine.busy:
        for event in llm.engine.step():
            found[event.request_id] = event.error or found[event.request_id] + [event.token] * (event.token is not None)
    assert not any(llm.engine.stats().used_pages.values())
    return [found[request.id] for request in requests]


def is_doomed(sequence):
    return sequence.request.prompt.tolist() == DOOMED and sequence.generated > 3


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "is_hit"),
    [
        (runner, "step_inputs", lambda step, _: any(is_doomed(chunk.sequence) for chunk in step.chunks)),
        (SamplingBuilder, "rows", lambda _, sequence, *rest: is_doomed(sequence)),
        (engine_module, "verify", lambda chunk, *rest: is_doomed(chunk.sequence)),
        (Constraint, "compute_mask", lambda constraint: constraint._decoding.min_tokens),
        (Constraint, "__init__", lambda *arguments: arguments[4].min_tokens),
    ],
    ids=["forward", "sample", "verify", "mask", "compile"],
)
def test_a_bug_in_any_stage_fails_one_request(load, tiny_folder, monkeypatch, caplog, overlap, owner, name, is_hit):
    llm, original = load(tiny_folder("gemma3_text"), like_a_gpu() if overlap else "cpu"), getattr(owner, name)
    others = [(random_prompt(5 + seed, seed), LETTERS if seed % 2 else PARAMS) for seed in range(4)]
    expected = outcomes(llm, *others)

    def buggy(*arguments):
        if is_hit(*arguments):
            raise KeyError("a " + "caller's text")
        return original(*arguments)

    monkeypatch.setattr(owner, name, buggy)
    found = outcomes(llm, *others[:2], (DOOMED, dataclasses.replace(LETTERS, min_tokens=1)), *others[2:])
    assert found == [*expected[:2], INTERNAL_ERROR, *expected[2:]]
    assert "KeyError" in caplog.text and "a caller's text" not in caplog.text


def test_a_bug_in_a_drafter_fails_nobody(load, tiny_folder, monkeypatch):
    llm = load(tiny_folder("gemma3_text"))
    expected = outcomes(llm, (DOOMED, PARAMS))
    monkeypatch.setattr(NgramDrafter, "propose", lambda *_: 1 / 0)
    assert outcomes(llm, (DOOMED, PARAMS)) == expected


def test_a_bug_in_the_scheduler_leaves_the_engine_serving(load, tiny_folder, monkeypatch):
    llm = load(tiny_folder("gemma3_text"))
    expected = outcomes(llm, (DOOMED, PARAMS))
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_advance", lambda *_: 1 / 0)
        assert outcomes(llm, (DOOMED, PARAMS)) == [INTERNAL_ERROR]
    assert outcomes(llm, (DOOMED, PARAMS)) == expected


def test_an_engine_that_can_run_no_step_says_so(load, tiny_folder, monkeypatch):
    engine = load(tiny_folder("gemma3_text")).engine
    monkeypatch.setattr(engine.loaded.model, "forward", lambda *_: 1 / 0)
    engine.add(Request(0, array("i", DOOMED), Generate(3)))
    with pytest.raises(ZeroDivisionError):
        engine.step()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("after", [1, 3, 200], ids=["last", "near the end", "in an earlier chunk"])
@pytest.mark.parametrize("shared", [64, 80, 112])
def test_a_token_that_is_not_finite_fails_alone_and_publishes_nothing(load, slow_folder, overlap, after, shared):
    def fresh():
        return load(slow_folder, like_a_gpu() if overlap else "cpu", dtype="auto", max_num_batched_tokens=128)

    prefix = [token % POISON for token in random_prompt(shared)]
    poisoned, clean = ([*prefix, 5, 6, POISON] + [5] * (after - 1), PARAMS), ([*prefix, 9], PARAMS)
    (expected,), llm = outcomes(fresh(), clean), fresh()
    assert "not finite" in outcomes(llm, poisoned)[0]
    assert llm.engine.stats().cached_pages == 0
    assert outcomes(llm, poisoned, clean)[1] == expected  # it waits for the first one's blocks


def test_reading_a_prompt_that_is_not_finite_is_an_error(load, slow_folder):
    llm = load(slow_folder)
    assert "not finite" in outcomes(llm, ([5] * 31 + [POISON], SamplingParams(max_tokens=0)))[0]
    assert llm.engine.stats().cached_pages == 0


def test_an_ambiguous_grammar_fails_alone(load, tiny_folder):
    llm = load(tiny_folder("gemma3_text"))
    ambiguous = {"grammar": "start: e\ne: e e e | e e | /./"}
    hostile = SamplingParams(structured_outputs=ambiguous, n=2, ignore_eos=True, logit_bias={IDS["▁the"]: 100})
    *failed, beside = outcomes(llm, ("the the the", hostile), ([5], LETTERS))
    assert all("grammar could not be followed" in error for error in failed)
    assert [beside] == outcomes(llm, ([5], LETTERS))


@pytest.mark.parametrize("overlap", [False, True])
def test_grammars_that_wait_for_a_later_step_give_the_same_tokens(load, tiny_folder, monkeypatch, overlap):
    llm = load(tiny_folder("gemma3_text"), like_a_gpu() if overlap else "cpu")
    ending = dataclasses.replace(PARAMS, structured_outputs={"regex": "[a-z]{9}"})
    jobs = [([5 + seed], ending if seed % 2 else LETTERS) for seed in range(4)]
    expected, steps = outcomes(llm, *jobs), llm.engine.progress[0]
    chance = random.Random(0)
    monkeypatch.setattr(budget.GrammarBudget, "allows_masks", property(lambda _: chance.random() < 0.1))
    assert outcomes(llm, *jobs) == expected
    assert llm.engine.progress[0] - steps > steps + 20


def test_a_grammar_that_leaves_only_held_stop_tokens_says_so(load, tiny_folder):
    """The sampler would be left with no token, which it can only report as logits that are not finite."""
    spellings = [IDS["a"], IDS["<0x61>"]]
    params = SamplingParams(structured_outputs={"regex": "ba+"}, stop_token_ids=spellings, min_tokens=5)
    assert "cannot spell" in outcomes(load(tiny_folder("gemma3_text")), ([5], params))[0]


def test_choices_share_one_grammar_and_take_turns_with_its_matchers(load, tiny_folder, monkeypatch):
    llm = load(tiny_folder("gemma3_text"))
    params = dataclasses.replace(LETTERS, n=3, max_tokens=4)
    expected = llm.generate([[5], [6]], params)
    monkeypatch.setattr("transom.frontend.grammar_compiler._MATCHERS_BYTES", 1)
    running, step = [], llm.engine.step
    monkeypatch.setattr(llm.engine, "step", lambda: running.append(llm.engine.stats().running) or step())
    assert llm.generate([[5], [6]], params) == expected
    assert max(running) == 1


def test_ctrl_c_on_any_line_of_the_cache_leaves_the_model_usable(load, tiny_folder):
    llm, prompts = load(tiny_folder("gemma3_text"), kv_cache_memory_bytes="300KiB"), [random_prompt(60)] * 2
    expected, chance = llm.generate(prompts, PARAMS), random.Random(0)

    def interrupt(frame, event, _):
        if "scheduling" not in frame.f_code.co_filename:
            return None
        if event == "line" and chance.random() < 0.001:
            raise KeyboardInterrupt
        return interrupt

    for _ in range(25):
        with pytest.raises(KeyboardInterrupt):
            sys.settrace(interrupt)  # raising in it unsets it
            llm.generate(prompts, PARAMS)
        assert llm.generate(prompts, PARAMS) == expected
        assert not any(llm.engine.stats().used_pages.values())


def test_a_forked_model_refuses_to_run(load, tiny_folder):
    llm, context = load(tiny_folder("gemma3_text")), multiprocessing.get_context("fork")
    expected = llm.generate([5], LETTERS)

    def generate():
        with pytest.raises(TransomError, match="spawn"):
            llm.generate([5], LETTERS)

    child = context.Process(target=generate, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
    assert llm.generate([5], dataclasses.replace(LETTERS, cache_salt="new")) == expected


def test_a_loaded_model_needs_no_file_for_a_grammar(load, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder("gemma3_text"), tmp_path / "model")
    llm = load(folder)
    shutil.rmtree(folder)
    assert llm.generate([5], SamplingParams(structured_outputs={"choice": ["yes"]}))[0].outputs[0].text == "yes"


def test_a_seed_of_minus_one_is_no_seed(load, tiny_folder):
    llm, params = load(tiny_folder("gemma3_text")), dataclasses.replace(PARAMS, seed=-1)
    assert llm.generate([5], params) != llm.generate([5], params)


def test_an_object_with_a_least_size_repeats_no_key(load, tiny_folder):
    llm = load(tiny_folder("gemma3_text"))
    schema = {"type": "object", "additionalProperties": {"const": 1}, "minProperties": 3, "maxProperties": 3}
    eager_to_close = {tiny.tiny_tokenizer().encode('"', add_special_tokens=False)[0]: 30, IDS["a"]: 20}
    params = SamplingParams(structured_outputs={"json": schema}, temperature=0, logit_bias=eager_to_close)
    (output,) = llm.generate([5], params)[0].outputs
    assert (json.loads(output.text), output.finish_reason) == ({"": 1, "a": 1, "aa": 1}, "stop")


def test_one_failed_prompt_leaves_nothing_behind(load, slow_folder):
    llm = load(slow_folder)
    with pytest.raises(GenerationError, match="not finite"):
        llm.generate([[2, POISON], [2, 9]], PARAMS)
    assert not llm.engine.busy
