"""The default precision on several threads: the same tokens and log-probabilities, bit for bit, as on one."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tiny
from transom import SamplingParams
from transom.engine.speculation.tuning import RowCosts
from transom.models.layers import GatedMLP
from transom_kernels.cpu.backend import CpuBackend

SIZES = [2, 3, 2 * os.cpu_count() + 3]
_SHARED = tiny.random_prompt(300)
_SETTINGS = [{"logprobs": 2}, {"top_k": 5}, {"top_p": 0.9, "logprobs": 0}, {"temperature": 0}]
_LOOPING = {"temperature": 0, "logit_bias": {40: 30}}  # so that drafts are right
# The short prompts are admitted together, and then outgrow a small cache.
PROMPTS = [[9 + seed] for seed in range(4)] + [_SHARED + tiny.random_prompt(20, seed=seed) for seed in range(3)]
PARAMS = [SamplingParams(max_tokens=250, ignore_eos=True, seed=0, **own) for own in _SETTINGS] + [
    SamplingParams(max_tokens=40, ignore_eos=True, seed=0, **own) for own in (*_SETTINGS[:2], _LOOPING)
]
PLAINEST = {"spec_method": "none", "enable_prefix_caching": False, "max_num_seqs": 1}


@pytest.fixture
def on_threads(load, tiny_folder):
    def on_threads(count, family="gemma3_text", **flags):
        return load(tiny_folder(family), CpuBackend(torch.bfloat16, count), dtype="bfloat16", **flags)

    return on_threads


@pytest.mark.parametrize(
    ("family", "flags"),
    [("gemma3_text", {}), ("gemma3_text", {"quantization": "int8"}), ("gemma4_experts", {"kv_cache_dtype": "int8"})],
)
def test_reuse_preemption_and_drafts_change_nothing(on_threads, family, flags, monkeypatch):
    monkeypatch.setattr(RowCosts, "threshold", lambda *_: 0)  # draft whatever steps cost today
    alone = on_threads(1, family, **flags, **PLAINEST)
    expected = alone.generate(PROMPTS, PARAMS)
    layout = alone.engine.info.capacity.layout
    for size in SIZES:
        roomy = on_threads(size, family, **flags)
        assert roomy.generate(PROMPTS, PARAMS) == expected
        again = roomy.generate(PROMPTS, PARAMS)
        assert again == expected
        assert again[-1].cached_tokens > 0
        assert roomy.engine.stats().accepted > 0

        pages = layout.pages_for(400)
        cramped = on_threads(
            size, family, kv_cache_memory_bytes=pages * layout.page_bytes, max_num_batched_tokens=64, **flags
        )
        assert cramped.generate(PROMPTS, PARAMS) == expected
        assert cramped.engine.stats().preemptions > 0


def test_models_of_different_widths_share_a_process_and_its_threads(on_threads):
    expected = on_threads(1, **PLAINEST).generate(PROMPTS, PARAMS)
    models = [on_threads(size) for size in SIZES]
    with ThreadPoolExecutor(len(models)) as pool:
        for results in pool.map(lambda llm: llm.generate(PROMPTS, PARAMS), models):
            assert results == expected


def test_torch_has_one_thread_in_a_step_and_all_of_them_outside(on_threads, monkeypatch):
    llm = on_threads(3)
    in_steps = set()
    mlp = GatedMLP.__call__
    monkeypatch.setattr(GatedMLP, "__call__", lambda self, x: in_steps.add(torch.get_num_threads()) or mlp(self, x))
    llm.generate([5, 6], SamplingParams(max_tokens=2))
    assert in_steps == {1}
    assert torch.get_num_threads() == 3
    with ThreadPoolExecutor(1) as pool:  # as a vision tower's thread is
        assert pool.submit(torch.get_num_threads).result() == 3
