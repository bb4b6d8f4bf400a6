"""A CPU reads per-layer embeddings from their file while it serves."""

import os
import shutil

import pytest

from saved_models import edit_tensors
from tiny import random_prompt
from transom import SamplingParams
from transom.errors import GenerationError

GREEDY = SamplingParams(max_tokens=6, temperature=0, logprobs=1, ignore_eos=True)


@pytest.fixture
def weights(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("gemma4_text"), tmp_path / "model") / "model.safetensors"


@pytest.fixture
def other(weights, tmp_path):
    """Other values, in a file of the same size and time."""
    folder = shutil.copytree(weights.parent, tmp_path / "other")
    edit_tensors(weights.parent, lambda tensors: tensors)
    edit_tensors(folder, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    shutil.copystat(weights, folder / weights.name)
    assert (folder / weights.name).stat().st_size == weights.stat().st_size
    return folder / weights.name


HARMLESS = {
    "removed": lambda weights, other: weights.unlink(),
    "replaced": lambda weights, other: other.replace(weights),
    "made read-only": lambda weights, other: weights.chmod(0o400),
}
HARMFUL = {
    "overwritten": lambda weights, other: shutil.copyfile(other, weights),
    "overwritten with its time kept": lambda weights, other: shutil.copy2(other, weights),
    "truncated": lambda weights, other: os.truncate(weights, 100),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_answers_stay_the_same(load, weights, other, change):
    llm = load(weights.parent, enable_prefix_caching=False)
    before = llm.generate(random_prompt(20), GREEDY)[0].outputs
    HARMLESS[change](weights, other)
    assert llm.generate(random_prompt(20), GREEDY)[0].outputs == before


@pytest.mark.parametrize("change", HARMFUL)
def test_requests_fail_with_the_files_name(load, weights, other, change):
    llm = load(weights.parent)
    llm.generate(random_prompt(20), GREEDY)
    HARMFUL[change](weights, other)
    with pytest.raises(GenerationError, match=r"model\.safetensors was (overwritten|truncated)"):
        llm.generate(random_prompt(20, seed=1), GREEDY)
