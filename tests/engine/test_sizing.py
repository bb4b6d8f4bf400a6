"""What is planned from configs and headers, against what the engine then loads."""

import pkgutil
import shutil

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from test_layouts import build, pack_experts
from test_packed import SCHEMES, compress, quantise_as_transformers
from test_speculation import tiny_drafter

import tiny
from gguf_writing import write_gguf
from saved_models import edit_json, trained
from transom import SamplingParams
from transom.description.devices import CPU, GPU
from transom.description.shard import Shard
from transom.loading.codings import GGUF_CODINGS, ROUNDINGS
from transom.loading.gguf.block_types import format_of
from transom.loading.random_source import RandomSource
from transom.models.config import Config
from transom.models.registry import FAMILIES
from transom.options import EngineOptions
from transom.sizing.planning import plan_server
from transom.sizing.tally import WeightTally
from transom_kernels.cpu.backend import CpuBackend
from transom_kernels.cuda.packing import pack

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
CODINGS = GGUF_CODINGS | ROUNDINGS
TOWERS = {model_type: tower for family in FAMILIES.values() for model_type, tower in family.towers.items()}


def planned(model, weight_format=None, **flags):
    options = EngineOptions(**{"device": "cpu", "dtype": "bfloat16"} | flags)
    return plan_server(str(model), options, memory=None, weight_format=weight_format).footprint.weight_bytes


@pytest.fixture
def check(load):
    def check(model, **flags):
        llm = load(model, **{"dtype": "bfloat16"} | flags)
        assert planned(model, **flags) == pytest.approx(llm.engine.info.weight_bytes, rel=0.01)
        return llm

    return check


def config_alone(folder):
    """As a model on the hub is before its weights download."""
    bare = folder / "bare"
    bare.mkdir()
    shutil.copy(folder / "config.json", bare)
    return bare


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    "flags", [{}, {"dtype": "float32"}, {"quantization": "int8"}, {"quantization": "fp8"}], ids=str
)
def test_every_family(check, tiny_folder, family, flags):
    check(tiny_folder(family), **flags)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(check, tmp_path, scheme):
    compress(tiny.tiny_model("gemma3_text", **WIDE), tmp_path, SCHEMES[scheme])
    loaded = check(tmp_path).engine.info.weight_bytes
    dummy = check(config_alone(tmp_path), load_format="dummy")
    assert dummy.engine.info.weight_bytes == pytest.approx(loaded, rel=0.01)
    assert dummy.generate([2, 3], SamplingParams(max_tokens=1))[0].outputs[0].token_ids
    check(tmp_path, dtype="float32")


@pytest.mark.parametrize("block", [(128, 128), None])
def test_fp8(check, tmp_path, block):
    model = tiny.tiny_model("llama", **WIDE)
    quantise_as_transformers(tiny.save(model, tmp_path), model, block)
    assert planned(config_alone(tmp_path)) == pytest.approx(check(tmp_path).engine.info.weight_bytes, rel=0.01)


@pytest.mark.parametrize("one_by_one", [True, False])
def test_tensors_say_which_matrices_are_packed(check, tmp_path, one_by_one):
    pack_experts(build("26b"), tmp_path, one_by_one)
    check(tmp_path)


@pytest.mark.parametrize("structure", ["26b", "3n", "e2b"])
def test_gguf_of_mixed_types(check, tmp_path, structure):
    def kind(name):
        return Type.Q8_0 if "attn_v" in name or "token_embd" in name else Type.Q4_1

    path = write_gguf(build(structure), tmp_path / "model.gguf", quantise=kind)
    check(path)
    check(path, load_format="dummy")


def test_a_real_q4_k_m_file(check, real_gemma):
    loaded = check(real_gemma).engine.info.weight_bytes
    assert planned("gemma-3-270m", weight_format="q4_k_m") == pytest.approx(loaded, rel=0.01)


def test_a_w4a16_release_of_a_plain_model(check, tmp_path):
    model = tiny.tiny_model("gemma3_text", **WIDE)
    plain = tiny.save(model, tmp_path / "plain")
    compress(model, tmp_path / "packed", SCHEMES["int4 groups"], ignore=["lm_head"])
    assert planned(plain, weight_format="w4a16") == check(tmp_path / "packed").engine.info.weight_bytes


def test_an_adapter_widens_what_it_changes(check, tmp_path):
    base = compress(tiny.tiny_model("gemma3_text", **WIDE), tmp_path / "base", SCHEMES["int4 groups"])
    trained(base, tmp_path / "tuned", target_modules=["down_proj"], modules_to_save=["lm_head"])
    check(tmp_path / "tuned", lora_base_model=str(tmp_path / "base"))


def test_two_ranks(check, tmp_path):
    compress(tiny.tiny_model("gemma3_text", **WIDE, num_key_value_heads=1), tmp_path, SCHEMES["int4 groups"])
    check(tmp_path, tensor_parallel_size=2)


def test_a_drafter(check, tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "VOCAB", 23 * 13)
    target = tiny.tiny_model("gemma4_text", vocab_size=tiny.VOCAB)
    tiny_drafter(target, tmp_path / "drafter", use_ordered_embeddings=True, num_centroids=23)
    edit_json(tmp_path / "drafter" / "config.json", centroid_intermediate_top_k=4)
    check(tiny.save(target, tmp_path / "target"), spec_model=str(tmp_path / "drafter"))


@pytest.mark.parametrize("name", CODINGS)
@pytest.mark.parametrize("width", [256, 768, 1280])
def test_each_format_as_each_device_packs_it(name, width):
    def tallied(profile):
        tally = WeightTally(
            vocab_size=0, codings=lambda *_: CODINGS[name], options=EngineOptions(), profile=profile, shard=Shard()
        )
        tally.matrix({"matrix": 20}, width)
        return tally.nbytes

    rows = RandomSource(0, torch.device("cpu")).quantised(format_of(CODINGS[name]), 20, width)
    assert 0.01 < rows.dequantised().std() < 0.04
    assert tallied(CPU) == CpuBackend(torch.bfloat16, 1).matrix(20, width, [rows]).nbytes
    _, parts = pack(20, width, [rows], torch.device("cpu"))
    assert tallied(GPU) == sum(part.nbytes for part in parts if part is not None)


@pytest.mark.parametrize("model_type", TOWERS)
def test_towers_of_full_size(model_type):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type, vision_config={"patch_size": 14})
        tensors = [tensor.numel() for tensor in pkgutil.resolve_name(TOWERS[model_type].encoder)(config).parameters()]
    sizes = TOWERS[model_type].sizes(Config({"patch_size": 14}), config.text_config.hidden_size, 1)
    assert sizes.layer_parameters + sizes.other_parameters == pytest.approx(sum(tensors), rel=0.005)
    assert sizes.largest_tensor == max(tensors)
