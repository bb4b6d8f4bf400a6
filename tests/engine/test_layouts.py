"""The layouts in which Gemma 4, Gemma 3n, gpt-oss and Ministral are published."""

import functools
import re

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from gguf import GGMLQuantizationType as Type
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tiny
from gguf_writing import round_as_gguf, set_keys, write_gguf
from saved_models import (
    assert_matches,
    assert_same_tensors,
    edit_json,
    edit_tensors,
    opened,
    packed_bits,
    read_whole,
    source_of,
    trained,
)
from transom.errors import StartupError
from transom.frontend.tokenizer.gguf_vocabulary import gguf_vocabulary
from transom.loading.checkpoint import locate

STRUCTURES = {
    "e2b": ("gemma4_text", {}),
    "12b": ("gemma4_unified_text", {}),
    "26b": ("gemma4_experts", {"moe_intermediate_size": 32}),
    "3n": ("gemma3n_text", {}),
    "gpt-oss": ("gpt_oss", {"intermediate_size": 96}),
}


def build(structure):
    """With rows that are whole quantisation blocks."""
    family, changes = STRUCTURES[structure]
    return tiny.tiny_model(family, hidden_size=64, **changes)


@pytest.mark.parametrize("structure", ["e2b", "12b", "26b", "3n"])
def test_gguf_holds_the_same_model(load, tmp_path, structure):
    model = build(structure)
    path = write_gguf(model, tmp_path / "m.gguf", quantise=Type.Q5_1)
    assert_same_tensors(source_of(path), round_as_gguf(model, Type.Q5_1))
    restated = transformers.AutoConfig.for_model(**locate(str(path), None).config)
    twin = transformers.AutoModelForCausalLM.from_config(restated, attn_implementation="eager").eval()
    twin.load_state_dict(model.state_dict())
    prompt = tiny.random_prompt(50)
    torch.testing.assert_close(tiny.reference_logprobs(twin, prompt), tiny.reference_logprobs(model, prompt))
    assert_matches(load(path), model)


def test_ollamas_gemma3n(tmp_path):
    model = build("3n")
    theirs = set_keys(
        gemma3n__attention__key_length=None,
        gemma3n__final_logit_softcapping=None,
        gemma3n__rope__freq_base_swa=None,
        gemma3n__head_dim=24,
        gemma3n__rope__freq_base_local=2e4,
        gemma3n__attention__shared_kv_layers=2.0,
    )
    usual = set_keys(gemma3n__rope__freq_base_swa=2e4)
    assert (
        opened(write_gguf(model, tmp_path / "a", theirs)).spec == opened(write_gguf(model, tmp_path / "b", usual)).spec
    )


@pytest.mark.parametrize("up", [Type.Q8_0, None], ids=["packed", "mixed"])
def test_ollamas_gemma4(load, tmp_path, up):
    """It keeps gates and ups apart, holds the towers, and calls its merges SentencePiece."""

    def rewrite(tensors):
        for name in [name for name in tensors if "gate_up" in name]:
            halves = map(np.ascontiguousarray, np.split(tensors.pop(name), 2, axis=1))
            tensors |= zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)
        tensors["a.blk.0.attn_q.weight"] = tensors["v.patch_embd.weight"] = np.ones((2, 2), np.float32)
        return {name.replace("down_exps.scale", "gate_inp.per_expert_scale"): data for name, data in tensors.items()}

    model = round_as_gguf(build("26b"), Type.Q8_0)
    edit = set_keys(tokenizer__ggml__model="llama", tokenizer__ggml__scores=list(map(float, range(tiny.VOCAB))))
    path = write_gguf(model, tmp_path / "blob", edit, lambda name: up if "up_exps" in name else Type.Q8_0, rewrite)
    source, text = source_of(path), "the inner thing, another"
    assert_same_tensors(source, model)
    assert bool(packed_bits(source, "layers.0.experts.gate_up_proj")) == bool(up)
    assert gguf_vocabulary(path).tokenizer.encode(text).ids == tiny.tiny_tokenizer().encode(text)[1:]
    assert_matches(load(path), model)


@pytest.mark.parametrize("structure", ["e2b", "3n"])
def test_towers_are_set_apart_from_the_text_model(tmp_path, structure):
    model = build(structure)
    vision = {"model.vision_tower.input_max": torch.tensor(2.0), "model.embed_vision.w": torch.randn(2, 3, 4, 5)}
    audio = {"model.audio_tower.layers.0.norm.weight": torch.ones(2), "model.embed_audio.w": torch.ones(2).bool()}
    edit_tensors(
        tiny.save(model, tmp_path),
        lambda saved: {re.sub(r"^model\.(language_model\.)?", "model.language_model.", n): t for n, t in saved.items()},
    )
    edit_tensors(tmp_path, (vision | audio).__or__)
    source, ids = source_of(tmp_path), torch.tensor([200, 3, 3])
    assert_same_tensors(source, model)
    torch.testing.assert_close(dict(source.media_tensors()), vision)
    assert torch.equal(
        source.lookup("embed_tokens_per_layer.weight")(ids), model.model.embed_tokens_per_layer.weight[ids]
    )


def pack_experts(model, folder, one_by_one):
    """Random four-bit experts, saved as llm-compressor does for each one, or as others do for the stack."""
    generator, parts = torch.Generator().manual_seed(0), {}
    for name, stack in ((n, p) for n, p in model.named_parameters() if ".experts." in n):
        codes = torch.randint(-8, 8, stack.shape, dtype=torch.int8, generator=generator)
        scales = (torch.rand(*stack.shape[:2], stack.shape[2] // 32, generator=generator) / 20).bfloat16()
        stack.data = codes * scales.float().repeat_interleave(32, dim=2)
        module, _, kinds = name.removesuffix("_proj").rpartition(".")
        for suffix, part in {"packed": pack_to_int32(codes, 4), "scale": scales}.items():
            if not one_by_one:
                parts[f"{name}_{suffix}"] = part
                continue
            for kind, half in zip(kinds.split("_"), part.chunk(len(kinds.split("_")), dim=1), strict=True):
                parts |= {f"{module}.{index}.{kind}_proj.weight_{suffix}": rows for index, rows in enumerate(half)}
    edit_tensors(
        tiny.save(model, folder), lambda saved: {n: t for n, t in saved.items() if ".experts." not in n} | parts
    )
    group = {"weights": {"num_bits": 4, "group_size": 32}, "format": "pack-quantized"}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": {"experts": group}}
    edit_json(folder / "config.json", quantization_config=settings)


@pytest.mark.parametrize("one_by_one", [True, False])
def test_packed_experts(load, tmp_path, one_by_one):
    model = build("26b")
    pack_experts(model, tmp_path, one_by_one)
    source = source_of(tmp_path)
    assert_same_tensors(source, model)
    assert packed_bits(source, "layers.0.experts.gate_up_proj") == 4
    assert_matches(load(tmp_path), model)


def test_a_missing_expert_stops_the_load(tmp_path):
    pack_experts(build("26b"), tmp_path, one_by_one=True)
    edit_tensors(tmp_path, lambda saved: {n: t for n, t in saved.items() if "layers.2.experts.1.up" not in n})
    with pytest.raises(StartupError, match=r"layers\.2\.experts are missing"):
        source_of(tmp_path)


@pytest.mark.parametrize("mxfp4", [False, True])
def test_gpt_oss(load, tmp_path, mxfp4):
    model, parts = build("gpt-oss"), {}
    random_bytes = functools.partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    stacks = {name: stack for name, stack in model.named_parameters() if mxfp4 and stack.ndim == 3}
    for name, stack in stacks.items():
        shape = (len(stack), stack.shape[2], stack.shape[1] // 32)
        blocks, scales = random_bytes(0, 256, (*shape, 16)), random_bytes(120, 124, shape)
        stack.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        parts |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(tiny.save(model, tmp_path), lambda saved: {n: t for n, t in saved.items() if n not in stacks} | parts)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"} if mxfp4 else None)
    (tmp_path / "original").mkdir()
    (tmp_path / "original" / "model.safetensors").write_bytes(b"another layout")
    source, experts = source_of(tmp_path), model.model.layers[1].mlp.experts
    for name, saved in experts.state_dict().items():
        expected = torch.cat([saved[..., ::2], saved[..., 1::2]], dim=-1) if "gate_up" in name else saved
        found = read_whole(source, f"layers.1.mlp.experts.{name}")
        assert torch.equal(found, expected if name.endswith("bias") else expected.mT)
    assert packed_bits(source, "layers.1.mlp.experts.down_proj") == (4 if mxfp4 else None)
    assert_matches(load(tmp_path), model)


def test_an_adapter_on_gemma4(load, tmp_path):
    """Earlier releases of transformers gave sharing layers K and V matrices, which adapters then trained in vain."""
    base = build("e2b")
    model = trained(base, tmp_path, target_modules=["k_proj", "per_layer_projection", "embed_tokens_per_layer"])
    edit_tensors(
        tmp_path,
        lambda saved: saved | {n.replace("layers.1.", "layers.3."): t for n, t in saved.items() if "k_proj" in n},
        "adapter_model.safetensors",
    )
    flags = {"lora_base_model": str(tiny.save(base, tmp_path / "base"))}
    assert_matches(load(tmp_path, **flags), model)
    assert_same_tensors(source_of(tmp_path, **flags), model.merge_and_unload(), rounding=1e-6)
