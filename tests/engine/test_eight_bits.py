"""8-bit caches and weights, on tiny models. test_real_models.py has what they cost in perplexity."""

import pytest
import torch

from backends import rounded_to_int8
from tiny import random_prompt
from transom import SamplingParams
from transom_kernels.quantised import FP8, INT8, Quantised, quantise
from transom_kernels.reference.matrix import PlainMatrix


def typical_gap(left, right):
    return float((left - right).abs().median())


@pytest.fixture
def reference_rounds_inputs(monkeypatch):
    def with_rounding(product):
        def rounding(matrix, x, *rest):
            integers = isinstance(matrix.weight, Quantised) and not matrix.weight.format.floating
            return product(matrix, rounded_to_int8(x) if integers else x, *rest)

        return rounding

    for name in ("linear", "grouped"):
        monkeypatch.setattr(PlainMatrix, name, with_rounding(getattr(PlainMatrix, name)))


@pytest.mark.usefixtures("reference_rounds_inputs")
@pytest.mark.parametrize("option", ["kv_cache_dtype", "quantization"])
@pytest.mark.parametrize("family", ["gemma4_unified_text", "gpt_oss"])
def test_the_cpu_rounds_as_the_reference_does(load, tiny_folder, family, option):
    def scores_and_bytes(backend, **flags):
        llm = load(tiny_folder(family), backend, max_num_batched_tokens=32, **flags)
        (output,) = llm.generate(random_prompt(200), SamplingParams(max_tokens=0, prompt_logprobs=0))[0].outputs
        scores = torch.tensor([entry.chosen for entry in output.prompt_logprobs])
        if option == "kv_cache_dtype":
            return scores, llm.engine.info.capacity.layout.groups["local"].token_bytes
        return scores, llm.engine.loaded.model.weights.nbytes

    true, whole_bytes = scores_and_bytes("cpu")
    errors = {}
    for kind in ("int8", "fp8"):
        ours, nbytes = scores_and_bytes("cpu", **{option: kind})
        theirs, _ = scores_and_bytes("reference", **{option: kind})
        errors[kind] = typical_gap(ours, true)
        assert typical_gap(ours, theirs) < errors[kind] / 5
        assert nbytes < whole_bytes * (1 / 3 if "kv" in option else 0.8)
    assert errors["int8"] < errors["fp8"] / 2


def test_rounding_is_to_the_nearest_level():
    weight = torch.randn(50, 300, generator=torch.Generator().manual_seed(0))
    peaks = weight.abs().amax(dim=1, keepdim=True)
    assert ((quantise(weight, INT8).dequantised() - weight).abs() <= peaks / 253.9).all()
    assert ((quantise(weight, FP8).dequantised() - weight).abs() <= weight.abs() / 16 + peaks / 448 / 1024).all()
