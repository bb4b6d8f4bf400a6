"""Each released shape at full size, on the meta device, against the tensors that transformers would save."""

import math

import pytest
import torch
import transformers

from transom.description.cache_layout import CacheLayout
from transom.description.shard import Shard
from transom.errors import StartupError
from transom.loading import loader
from transom.loading.checkpoint import built_in_shapes
from transom.loading.loader import WeightLoader
from transom.models.registry import FAMILIES, describe
from transom_kernels.reference.backend import ReferenceBackend

PARAMETERS = {
    "gemma-2-2b": 2_614_341_888,
    "gemma-2-9b": 9_241_705_984,
    "gemma-2-27b": 27_227_128_320,
    "gemma-3-270m": 268_098_176,
    "gemma-3-1b": 999_885_952,
    "gemma-3-4b": 3_880_263_168,
    "gemma-3-12b": 11_766_034_176,
    "gemma-3-27b": 27_009_346_304,
    "gemma-3n-e2b": 4_435_182_688,
    "gemma-3n-e4b": 6_835_235_568,
    "gemma-4-e2b": 4_628_569_344,
    "gemma-4-e4b": 7_463_013_376,
    "gemma-4-12b": 11_907_350_272,
    "gemma-4-26b-a4b": 25_233_141_760,
    "gemma-4-31b": 30_697_345_280,
    "gpt-oss-20b": 20_914_757_184,
    "ministral-8b-2410": 8_019_808_256,
    "ministral-3-8b": 8_489_553_920,
}


class MetaSource:
    whole_gains = False

    def __init__(self, config):
        with torch.device("meta"):
            saved = transformers.AutoModelForCausalLM.from_config(config).state_dict()
        if config.tie_word_embeddings:
            del saved["lm_head.weight"]
        self.shapes = {name.removeprefix("model."): tuple(tensor.shape) for name, tensor in saved.items()}
        for name, shape in self.shapes.items():
            if ".mlp.experts." in name and len(shape) == 3:  # sources give gpt-oss's experts transposed
                self.shapes[name] = (shape[0], shape[2], shape[1])
        self.parameters_read = 0

    def read(self, name, start, stop):
        if name.endswith("layer_scalar"):  # a buffer
            return torch.ones(1)
        rows = torch.empty(stop - start, *self.shapes[name][1:][-1:], device="meta")
        self.parameters_read += rows.numel()
        return rows


def load_on_meta(spec, source):
    weights = WeightLoader(source, spec, ReferenceBackend(torch.device("meta"), torch.bfloat16), Shard(), None)
    FAMILIES[spec.family].build(spec, weights)
    weights.finish()


@pytest.fixture(autouse=True)
def whole_tensors_at_once(monkeypatch):
    monkeypatch.setattr(loader, "_SLICE_ELEMENTS", 1 << 40)
    monkeypatch.setattr(WeightLoader, "_head_is_a_copy", lambda *_: False)  # meta tensors have no values to compare


@pytest.mark.parametrize("name", PARAMETERS)
def test_every_saved_tensor_has_a_place(name):
    config = transformers.AutoConfig.for_model(**built_in_shapes()[name])
    spec, source = describe(built_in_shapes()[name]), MetaSource(config)
    assert describe(config.to_dict()) == spec, "transformers' own spelling of the config reads differently"
    load_on_meta(spec, source)
    assert source.parameters_read == PARAMETERS[name]
    assert math.isclose(spec.matrix_parameters, PARAMETERS[name], rel_tol=1e-3)


def test_unused_and_missing_tensors_stop_the_load():
    values = built_in_shapes()["gemma-4-e2b"]
    spec, source = describe(values), MetaSource(transformers.AutoConfig.for_model(**values))
    source.shapes["layers.20.self_attn.k_proj.weight"] = (256, 1536)  # some checkpoints keep these for sharing layers
    load_on_meta(spec, source)
    source.shapes["layers.20.router.scale"] = (1536,)
    with pytest.raises(StartupError, match=r"no place, such as layers\.20\.router\.scale"):
        load_on_meta(spec, source)
    del source.shapes["layers.3.layer_scalar"]
    with pytest.raises(StartupError, match=r"layers\.3\.layer_scalar is missing"):
        load_on_meta(spec, source)


@pytest.mark.parametrize(("itemsize", "fit"), [(2, [33, 16, 5]), (1, [66, 33, 11])])
def test_gemma_4_31b_in_40_gib(itemsize, fit):
    layout = CacheLayout(describe(built_in_shapes()["gemma-4-31b"]).layers, itemsize)
    assert [(40 << 30) // layout.page_bytes // layout.pages_for(n << 10) for n in (8, 32, 128)] == fit
