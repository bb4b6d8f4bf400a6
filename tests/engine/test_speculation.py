"""Drafts change how many steps a reply takes, and nothing else."""

import dataclasses
import random
from array import array

import pytest
import torch
import transformers

import tiny
from tiny import WINDOW, random_prompt, reference_model, worst_error
from transom import LLM, SamplingParams
from transom.engine.speculation import drafting
from transom.engine.speculation.ngram import continuation
from transom.engine.speculation.tuning import RowCosts, worthwhile
from transom.errors import StartupError

PROMPTS = [random_prompt(n, seed=n) for n in (3, 14, 30, 75)]
PARAMS = [
    SamplingParams(max_tokens=230, temperature=0, ignore_eos=True, logprobs=2),
    SamplingParams(max_tokens=60, seed=1, top_k=20, ignore_eos=True, repetition_penalty=1.3, frequency_penalty=0.4),
    SamplingParams(max_tokens=90, seed=2, min_tokens=25, stop_token_ids=list(range(0, tiny.VOCAB, 7)), n=2),
    SamplingParams(max_tokens=70, seed=3, top_p=0.9, ignore_eos=True, stop=["e", "t"]),
]


class Oracle:
    """Knows each reply, and spoils a share of its guesses."""

    longest, nbytes = 7, 0

    def __init__(self, results, wrong):
        self._texts = [result.prompt_token_ids + output.token_ids for result in results for output in result.outputs]
        self._wrong, self._random = wrong, random.Random(0)

    def propose(self, limits, threshold):
        return {sequence: self._guess(sequence.tokens.tolist(), limit) for sequence, limit in limits.items()}

    def _guess(self, tokens, limit):
        right = next(text for text in self._texts if text[: len(tokens)] == tokens)[len(tokens) :] + [5] * limit
        return [(token + (self._random.random() < self._wrong)) % tiny.VOCAB for token in right[:limit]]

    def observe(self, sequence, tokens, hidden):
        pass


@pytest.fixture
def always_worthwhile(monkeypatch):
    monkeypatch.setattr(RowCosts, "threshold", lambda *_: 0)


def replies(results):
    return [(out.token_ids, out.text, out.finish_reason) for result in results for out in result.outputs]


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize(("wrong", "cache"), [(0, "32MiB"), (1, "32MiB"), (0.3, "32MiB"), (0.3, "330KiB")])
def test_forced_drafts_change_no_reply(load, tiny_folder, monkeypatch, wrong, cache):
    folder = tiny_folder("gemma3_text")
    expected = load(folder, spec_method="none").generate(PROMPTS, PARAMS)
    monkeypatch.setattr(drafting, "NgramDrafter", lambda: Oracle(expected, wrong))
    llm = load(folder, max_num_batched_tokens=24, kv_cache_memory_bytes=cache)
    results = llm.generate(PROMPTS, PARAMS)
    assert replies(results) == replies(expected)
    assert worst_error(reference_model(folder), results[0]) < 1e-3
    stats = llm.engine.stats()
    assert stats.drafted > 200
    assert (stats.accepted == 0) if wrong == 1 else (stats.accepted > stats.drafted * (0.2 if wrong else 0.85))
    assert (stats.preemptions > 0) == (cache != "32MiB")
    assert not any(stats.used_pages.values())

    # What was published is what was accepted.
    llm.engine.loaded.drafting.drafter = None
    (again,) = llm.generate(PROMPTS[0] + results[0].outputs[0].token_ids, SamplingParams(max_tokens=1, logprobs=3))
    assert again.cached_tokens == 224
    assert worst_error(reference_model(folder), again) < 1e-3


def test_ngram_drafts_are_on_by_default_and_follow_a_loop(load, tiny_folder):
    looping = SamplingParams(max_tokens=200, temperature=0, ignore_eos=True, logit_bias={40: 30})
    wandering = dataclasses.replace(looping, temperature=50, seed=0, logit_bias={})
    on, off = (load(tiny_folder("gemma3_text"), **flags) for flags in ({}, {"spec_method": "none"}))
    assert replies(on.generate(PROMPTS[2], wandering)) == replies(off.generate(PROMPTS[2], wandering))
    assert on.engine.stats().drafted < 5
    assert replies(on.generate(PROMPTS[2], looping)) == replies(off.generate(PROMPTS[2], looping))
    assert on.engine.stats().accepted > 100
    assert off.engine.stats().drafted == 0


def test_the_longest_and_latest_match_is_followed():
    def follow(*tokens):
        return continuation(array("i", tokens), 3)

    assert follow(1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3) == (3, [7, 9, 2])
    assert follow(2, 3, 7, 2, 3, 8, 9, 2, 3) == (2, [8, 9, 2])
    assert follow(4, 5, 4, 5) == (2, [4, 5, 4])
    assert follow(1, 2, 3) == follow(1) == (0, [])
    assert follow(1 << 8, 2 << 8, 0, 9, 1, 2) == (0, []), "bytes match here, but not on a token's edge"


def test_drafts_shorten_as_rows_cost_more():
    def length(fixed, slope, streams):
        costs, noise = RowCosts(6), random.Random(0)
        for _ in range(300):
            rows = streams + noise.randrange(8)
            costs.record(rows, (fixed + slope * rows) * noise.uniform(0.95, 1.05))
        return worthwhile([0.8] * 15, costs.threshold(streams))

    assert length(20, 0.5, 1) > length(20, 5, 1) > length(20, 2, 8) > length(20, 2, 64) == 0


def tiny_drafter(target, folder, **own):
    text = target.config.to_dict() | {"hidden_size": 32, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text |= {"layer_types": [tiny.S, tiny.F], "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"use_double_wide_mlp": False, "enable_moe_block": False, "final_logit_softcapping": None}
    text["per_layer_config"] = {1: list(text["per_layer_config"].values())[-1]}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=48, **own)
    drafter = tiny.randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    if drafter.masked_embedding:
        drafter.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCAB))
    drafter.save_pretrained(folder)
    return drafter


@torch.no_grad()
def reference_drafts(target, drafter, tokens, steps):
    known = target(
        torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True, use_cache=False
    )
    token, hidden = torch.tensor([tokens[-1:]]), known.hidden_states[-1][:, -1:]
    for _ in range(steps):
        inputs = torch.cat([target.get_input_embeddings()(token), hidden], dim=-1)
        position = torch.tensor([[len(tokens) - 1]])
        out = drafter(inputs_embeds=inputs, position_ids=position, shared_kv_states=known.shared_kv_states)
        token, hidden = out.logits.argmax(dim=-1), out.last_hidden_state
        yield int(token), float(out.logits.max())


@pytest.mark.usefixtures("always_worthwhile")
@pytest.mark.parametrize(
    ("family", "own"),
    [
        ("gemma4_text", {"use_ordered_embeddings": True, "num_centroids": 23, "centroid_intermediate_top_k": 4}),
        ("gemma4_experts", {}),
    ],
)
def test_a_drafter_equals_transformers_at_every_edge(load, tmp_path, monkeypatch, family, own):
    """Through a window's length, where its inclusive mask shows, and on past a wrap of the ring."""
    monkeypatch.setattr(tiny, "VOCAB", 23 * 13)
    target = tiny.tiny_model(family, vocab_size=tiny.VOCAB, vocab_size_per_layer_input=tiny.VOCAB)
    drafter = tiny_drafter(target, tmp_path / "drafter", **own)
    target.save_pretrained(tmp_path / "target")
    llm = load(tmp_path / "target", spec_model=str(tmp_path / "drafter"), spec_tokens=3, max_num_batched_tokens=16)
    ours, checked = llm.engine.loaded.drafting.drafter, []
    run = ours.run

    def checking_run(sequences, steps):
        results = run(sequences, steps)
        for row, sequence in enumerate(sequences):
            if len(sequence.tokens) <= WINDOW + 5 or len(sequence.tokens) % 16 < 3:
                expected = list(reference_drafts(target, drafter, sequence.tokens.tolist(), steps))
                assert [int(guess.tokens[row]) for guess in results] == [token for token, _ in expected]
                logits = [float(guess.logits[row]) for guess in results]
                assert logits == pytest.approx([x for _, x in expected], abs=1e-3)
                checked.append(len(sequence.tokens))
        return results

    monkeypatch.setattr(ours, "run", checking_run)
    prompts = [random_prompt(WINDOW - 3), random_prompt(120, seed=1)]
    params = SamplingParams(max_tokens=34, seed=0, ignore_eos=True)
    assert replies(llm.generate(prompts, params)) == replies(load(tmp_path / "target").generate(prompts, params))
    assert {WINDOW, WINDOW + 1, WINDOW + 2, WINDOW + 3, 129, 145} <= set(checked)


def test_drafters_that_do_not_fit_are_refused(load, tiny_folder, tmp_path):
    tiny_drafter(tiny.tiny_model("gemma4_text"), tmp_path)
    for target, drafter, message in [
        (tiny_folder("gemma4_experts"), tmp_path, "made for a model of another size"),
        (tiny_folder("gemma4_text"), tiny_folder("gemma4_text"), "must be a Gemma 4 drafter"),
        (tmp_path, None, "This is a drafter"),
    ]:
        with pytest.raises(StartupError, match=message):
            load(target, spec_model=drafter and str(drafter))
    with pytest.raises(StartupError, match="go together"):
        LLM(tiny_folder("gemma4_text"), spec_method="mtp")
