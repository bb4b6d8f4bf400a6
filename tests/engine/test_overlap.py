"""What a GPU's step loop adds, run on a CPU: padded buckets, static buffers, and steps that overlap."""

import dataclasses
import random
from array import array

import pytest

import tiny
from backends import like_a_gpu
from tiny import random_prompt, reference_model, worst_error
from transom import SamplingParams
from transom.protocol.request import Generate, Request
from transom.runner.device import Memory


def mixed_requests(count):
    chance = random.Random(0)
    prompts = [random_prompt(chance.randrange(1, 90), seed=index % 7) for index in range(count)]
    params = [
        SamplingParams(
            max_tokens=chance.choice([0, 1, 2, 40, 150]),
            seed=index,
            logprobs=chance.choice([None, 2]),
            prompt_logprobs=chance.choice([None, None, 1]),
            frequency_penalty=chance.choice([0, 1.5]),
            stop_token_ids=chance.choice([(), range(0, tiny.VOCAB, 20)]),
            stop=chance.choice([(), "e"]),
            ignore_eos=True,
        )
        for index in range(count)
    ]
    return prompts, params


@pytest.mark.parametrize(
    ("family", "name", "cache"),
    [
        ("gemma3_text", "cpu", "300KiB"),
        ("gemma4_text", "cpu", "32MiB"),
        ("gemma4_experts", "cpu", "32MiB"),
        ("gemma3n_text", "cpu", "32MiB"),
        ("gpt_oss", "reference", "32MiB"),
    ],
)
def test_overlapped_and_padded_steps_give_the_same_replies(load, tiny_folder, family, name, cache):
    folder, (prompts, params) = tiny_folder(family), mixed_requests(20)
    llm = load(folder, like_a_gpu(name), kv_cache_memory_bytes=cache, max_num_batched_tokens=40, max_num_seqs=10)
    expected = load(folder, enforce_eager=True, spec_method="none").generate(prompts, params)
    for result, wanted in zip(llm.generate(prompts, params), expected, strict=True):
        (ours,), (theirs,) = result.outputs, wanted.outputs
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        assert len(ours.prompt_logprobs) == len(theirs.prompt_logprobs)
        if ours.logprobs:
            assert worst_error(reference_model(folder), result) < 1e-3
    assert (llm.engine.stats().preemptions > 0) == (cache != "32MiB")
    assert not any(llm.engine.stats().used_pages.values())


def test_a_forward_pass_starts_before_the_last_token_is_known(load, tiny_folder):
    engine = load(tiny_folder("llama"), like_a_gpu()).engine
    engine.add(Request(1, array("i", [5, 6]), Generate(3)))
    seen = [(len(engine.step()), engine.stats().running_tokens) for _ in range(4)]
    assert seen == [(0, 2), (1, 3), (1, 4), (1, 0)]
    assert not engine.busy


def test_the_rehearsal_that_sizes_a_cache_is_the_largest_step(load, tiny_folder, monkeypatch):
    loaded = load(tiny_folder("gemma4_text"), like_a_gpu(), max_num_batched_tokens=100, max_num_seqs=9).engine.loaded
    embed, rows = loaded.model.decoder.embed, []
    monkeypatch.setattr(loaded.model.decoder, "embed", lambda tokens: rows.append(len(tokens)) or embed(tokens))
    reserved = iter([0, 300, 5000])
    monkeypatch.setattr(loaded.model, "memory", lambda: Memory(1 << 30, next(reserved)))
    assert loaded.measure_steps(dataclasses.replace(loaded.info.capacity, pages=0, largest_span=30)) == 5300
    assert rows == [8, 130]
