"""8-bit caches and weights, on tiny models. test_real_models.py has what they cost in perplexity."""

import pytest
import torch

from tiny import random_prompt
from transom import SamplingParams
from transom_kernels.quantised import FP8, INT8, quantise


def typical_gap(left, right):
    return float((left - right).abs().median())


@pytest.mark.parametrize("option", ["kv_cache_dtype", "quantization"])
@pytest.mark.parametrize("family", ["gemma4_unified_text", "gpt_oss"])
def test_the_cpu_rounds_as_the_reference_does(load, tiny_folder, family, option):
    def scores_and_bytes(backend, **flags):
        llm = load(tiny_folder(family), backend, max_num_batched_tokens=32, **flags)
        (output,) = llm.generate(random_prompt(200), SamplingParams(max_tokens=0, prompt_logprobs=0))[0].outputs
        cache, weights = (
            llm.engine.info.capacity.layout.groups["local"].token_bytes,
            llm.engine.loaded.model.weights.nbytes,
        )
        return torch.tensor([entry.chosen for entry in output.prompt_logprobs]), cache if "kv" in option else weights

    (true, whole_bytes), errors = scores_and_bytes("cpu"), {}
    for kind in ("int8", "fp8"):
        (ours, nbytes), (theirs, _) = (scores_and_bytes(name, **{option: kind}) for name in ("cpu", "reference"))
        errors[kind] = typical_gap(ours, true)
        assert typical_gap(ours, theirs) < errors[kind] / 5
        assert nbytes < whole_bytes * (1 / 3 if "kv" in option else 0.8)
    assert errors["int8"] < errors["fp8"] / 2


def test_rounding_is_to_the_nearest_level():
    weight = torch.randn(50, 300, generator=torch.Generator().manual_seed(0))
    peaks = weight.abs().amax(dim=1, keepdim=True)
    assert ((quantise(weight, INT8).dequantised() - weight).abs() <= peaks / 253.9).all()
    assert ((quantise(weight, FP8).dequantised() - weight).abs() <= weight.abs() / 16 + peaks / 448 / 1024).all()
