"""Whole models against transformers in float32 with eager attention."""

import dataclasses
from pathlib import Path

import pytest
import torch

import tiny
from tiny import WINDOW, random_prompt, reference_model, worst_error
from transom import SamplingParams
from transom.loading import checkpoint
from transom.models.registry import FAMILIES, describe

TOLERANCE = 1e-3


def scored(max_tokens, **more):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, seed=1, logprobs=3, prompt_logprobs=3, **more)


def three_wraps(llm):
    capacity = llm.engine.info.capacity
    if (slots := capacity.layout.ring_slots(capacity.largest_chunk).get("local")) is None:
        return 100
    return 3 * slots * capacity.layout.groups["local"].page_tokens + 1


@pytest.mark.parametrize(
    ("family", "backend", "chunk"),
    [(family, *how) for family in tiny.FAMILIES for how in [("reference", 19), ("cpu", 7)]]
    + [("gemma3_text", "cpu", chunk) for chunk in (1, 16, 100)],
)
def test_prefill_and_decode_alone_and_batched(load, tiny_folder, family, backend, chunk):
    llm, model = load(tiny_folder(family), backend, max_num_batched_tokens=chunk), reference_model(tiny_folder(family))
    long = three_wraps(llm)
    prompts = [random_prompt(n, seed=n) for n in (long, 3, WINDOW - 1, WINDOW, WINDOW + 1, 2 * WINDOW + 1)]
    params = [scored(5), scored(long), *[scored(3)] * 4]
    for result in llm.generate(prompts, params) + llm.generate(prompts[0], params[0]):
        assert len(result.outputs[0].prompt_logprobs) == len(result.prompt_token_ids) - 1
        assert worst_error(model, result) < TOLERANCE


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rows_that_skip_layers_and_prefix_hits_change_nothing(load, tiny_folder, family, backend):
    llm = load(tiny_folder(family), backend, max_num_batched_tokens=32)
    params = SamplingParams(max_tokens=4, logprobs=3, ignore_eos=True)
    results = llm.generate([random_prompt(250), random_prompt(9), random_prompt(70)], params)
    results += llm.generate(random_prompt(250)[:200] + random_prompt(40, seed=1), params)
    assert results[-1].cached_tokens == 192
    for result in results:
        assert worst_error(reference_model(tiny_folder(family)), result) < TOLERANCE


def with_windows(spec, change):
    layers = tuple(dataclasses.replace(layer, window=change(layer.window)) for layer in spec.layers)
    return dataclasses.replace(spec, layers=layers)


FAULTS = {
    "all global": lambda spec: with_windows(spec, lambda _: None),
    "all local": lambda spec: with_windows(spec, lambda _: WINDOW),
    "window too long": lambda spec: with_windows(spec, lambda window: window and window + 1),
    "window too short": lambda spec: with_windows(spec, lambda window: window and window - 1),
    "no score cap": lambda spec: dataclasses.replace(spec, attention_softcap=None),
    "no logit cap": lambda spec: dataclasses.replace(spec, logit_softcap=None),
}


@pytest.mark.parametrize(
    ("family", "fault"),
    [("gemma2", fault) for fault in FAULTS] + [("gemma3_text", fault) for fault in list(FAULTS)[:4]],
)
def test_the_comparison_catches_each_fault(load, tiny_folder, monkeypatch, family, fault):
    monkeypatch.setattr(checkpoint, "describe", lambda config: FAULTS[fault](describe(config)))
    (result,) = load(tiny_folder(family)).generate(random_prompt(2 * WINDOW + 1), scored(1))
    assert worst_error(reference_model(tiny_folder(family)), result) > 20 * TOLERANCE


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {
            "head_dim": 16,
            "hidden_size": 35,
            "intermediate_size": 51,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
        },
        {"head_dim": 512, "num_key_value_heads": 1},
    ],
    ids=["biases", "odd sizes", "wide heads"],
)
def test_unusual_shapes(load, tmp_path, changes):
    model = tiny.tiny_model("llama", **changes)
    (result,) = load(tiny.save(model, tmp_path)).generate(random_prompt(40), scored(5))
    assert worst_error(model, result) < TOLERANCE


def test_the_family_in_the_docs(load, tmp_path, monkeypatch):
    page, defined = (Path(__file__).parents[2] / "docs" / "adding-a-family.md").read_text(), {}
    exec(page.partition("```python")[2].partition("```")[0], defined)
    monkeypatch.setitem(FAMILIES, "qwen3", defined["QWEN3"])
    model = tiny.tiny_model("llama", model_type="qwen3")
    assert worst_error(model, load(tiny.save(model, tmp_path)).generate(random_prompt(40), scored(5))[0]) < TOLERANCE


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_in_the_default_precision_a_batch_changes_no_bit(load, tiny_folder, family):
    llm = load(tiny_folder(family), dtype="auto", enable_prefix_caching=False)
    prompts = [random_prompt(length, seed=length) for length in (3, 30, 70, 17, 45)]
    together = [result.outputs for result in llm.generate(prompts, scored(10))]
    assert together == [llm.generate(prompt, scored(10))[0].outputs for prompt in prompts]


def test_preemption_changes_no_answer(load, tiny_folder):
    prompts = [random_prompt(20 + 9 * index, seed=index) for index in range(8)]
    params = scored(90, repetition_penalty=1.2, frequency_penalty=0.3)
    small = load(tiny_folder("gemma3_text"), kv_cache_memory_bytes="400KiB", max_num_batched_tokens=24)
    crowded = small.generate(prompts, params)
    assert small.engine.stats().preemptions > 0
    roomy = load(tiny_folder("gemma3_text"))
    for prompt, result in zip(prompts, crowded, strict=True):
        assert result.outputs[0].token_ids == roomy.generate(prompt, params)[0].outputs[0].token_ids
        assert worst_error(reference_model(tiny_folder("gemma3_text")), result) < TOLERANCE


@pytest.mark.parametrize("family", ["gemma3_text", "llama"])
def test_greedy_text_with_a_repetition_penalty_equals_transformers(load, tiny_folder, family):
    prompt = random_prompt(30)
    options = {"repetition_penalty": 1.4, "max_new_tokens": 40, "do_sample": False, "eos_token_id": None}
    expected = reference_model(tiny_folder(family)).generate(torch.tensor([prompt]), **options)
    params = SamplingParams(temperature=0, repetition_penalty=1.4, max_tokens=40, ignore_eos=True)
    assert load(tiny_folder(family)).generate(prompt, params)[0].outputs[0].token_ids == expected[0, 30:].tolist()


def test_bias_and_penalties_follow_openais_formula(load, tiny_folder):
    folder, bias = tiny_folder("llama"), {7: 6.0, 9: 5.0}
    params = SamplingParams(
        temperature=0, max_tokens=60, ignore_eos=True, logit_bias=bias, presence_penalty=0.4, frequency_penalty=0.3
    )
    (result,) = load(folder).generate([7, 7, 9], params)
    tokens, counts = result.outputs[0].token_ids, torch.zeros(tiny.VOCAB)
    for row, token in zip(
        tiny.reference_logprobs(reference_model(folder), [7, 7, 9, *tokens])[2:], tokens, strict=True
    ):
        row[list(bias)] += torch.tensor(list(bias.values()))
        assert token == (row - 0.3 * counts - 0.4 * (counts > 0)).argmax()
        counts[token] += 1
    assert counts.max() > 2
