"""Warm answers against transformers, which computes everything cold."""

import random
from array import array

import pytest

import tiny
from tiny import WINDOW, random_prompt, reference_model, worst_error
from transom import SamplingParams
from transom.protocol.request import Decoding, Generate, Request

SCORED = SamplingParams(max_tokens=8, logprobs=2, ignore_eos=True, seed=0)


@pytest.mark.parametrize(
    ("family", "backend"),
    [(f, "cpu") for f in ("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text", "llama")]
    + [("gemma3_text", "reference")],
)
def test_a_random_mix_of_branching_cancelled_and_preempted_requests(load, tiny_folder, family, backend):
    engine = load(tiny_folder(family), backend, kv_cache_memory_bytes="600KiB", max_num_batched_tokens=40).engine
    rng, histories, live, finished, cached = random.Random(0), [random_prompt(90)], {}, [], 0
    for request_id in range(700):
        if request_id < 500 and len(live) < 7 and rng.random() < 0.3:
            parent = rng.choice(histories[-8:])
            prompt = parent[: min(170, rng.randint(len(parent) // 2, len(parent)))] + random_prompt(
                rng.randint(0, 40), request_id
            )
            engine.add(
                Request(
                    request_id, array("i", prompt), Generate(rng.randint(1, 60), Decoding(logprobs=0), seed=request_id)
                )
            )
            live[request_id] = (prompt, [])
        if live and rng.random() < 0.04:
            engine.cancel(victim := rng.choice(list(live)))
            histories.append(live.pop(victim)[0])
        for event in engine.step():
            tokens, scores = live[event.request_id]
            tokens.append(event.token)
            scores.append(event.logprobs.chosen)
            cached += event.prompt.cached_tokens if event.prompt else 0
            if event.finish_reason:
                finished.append(live.pop(event.request_id))
                histories.append(tokens)
    stats = engine.stats()
    assert not live
    assert not any(stats.used_pages.values())
    assert stats.preemptions > 0
    assert cached > 500
    for tokens, scores in finished:
        expected = tiny.reference_logprobs(reference_model(tiny_folder(family)), tokens)
        assert scores == pytest.approx(
            [row[token].item() for row, token in zip(expected, tokens[1:], strict=True)][-len(scores) :], abs=1e-3
        )


def test_a_shared_start_longer_than_the_window(load, tiny_folder):
    folder, start = tiny_folder("gemma3_text"), random_prompt(4 * WINDOW)
    llm, cold = load(folder), load(folder, enable_prefix_caching=False)
    for seed in (1, 2):
        prompt = start + random_prompt(3 * WINDOW, seed)
        (warm,), (expected,) = llm.generate(prompt, SCORED), cold.generate(prompt, SCORED)
        assert warm.outputs[0].token_ids == expected.outputs[0].token_ids
        assert worst_error(reference_model(folder), warm) < 1e-3
    assert (warm.cached_tokens, expected.cached_tokens, cold.engine.stats().cached_pages) == (80, 0, 0)


@pytest.mark.parametrize("template", ["gemma3", "rewriting"])
def test_next_regenerated_and_edited_turns(load, tiny_folder, tmp_path, template):
    source = tiny.real_template("gemma3")
    if template == "rewriting":  # like Gemma 4's, it ends the prompt with text that history will lack
        source += "{{ 'an empty thought' }}"
    (tmp_path / "template.jinja").write_text(source)
    llm, seen = load(tiny_folder("gemma3_text"), chat_template=tmp_path / "template.jinja"), []
    letters = dict.fromkeys(map(tiny.IDS.get, "xyz"), 100)

    def ask(*texts):
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        (result,) = llm.chat(
            [{"role": "system", "content": "s" * 70}, *messages], SamplingParams(max_tokens=50, logit_bias=letters)
        )
        prompt = result.prompt_token_ids
        parting = max((n for other in seen for n in range(len(prompt)) if prompt[:n] == other[:n]), default=0)
        assert parting - 16 < result.cached_tokens <= parting
        seen.append(prompt + result.outputs[0].token_ids[:-1])
        return result.outputs[0].text

    reply = ask("q" * 60)
    ask("q" * 60, reply, "r" * 60)
    ask("q" * 60, reply, "r" * 60)
    ask("q" * 60, reply, "edited")
    ask("another chat")


def test_a_scored_prompt_reads_nothing_from_the_cache(load, tiny_folder):
    llm, params = load(tiny_folder("gemma2")), SamplingParams(max_tokens=0, prompt_logprobs=1)
    first, second = (llm.generate(random_prompt(100), params)[0] for _ in range(2))
    assert (second, second.cached_tokens) == (first, 0)
    assert llm.generate(random_prompt(100), SCORED)[0].cached_tokens == 96
