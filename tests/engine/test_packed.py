"""Quantised safetensors, packed by the libraries that publishers use."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import tiny
from saved_models import (
    SCORED,
    assert_matches,
    assert_same_tensors,
    edit_json,
    edit_tensors,
    opened,
    packed_bits,
    source_of,
    trained,
)
from transom.errors import StartupError
from transom_kernels.quantised import Quantised

WIDE = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 32}
INT4, FP8 = {"num_bits": 4, "type": "int"}, {"num_bits": 8, "type": "float"}
SCHEMES = {
    "int4 groups": INT4 | {"strategy": "group", "group_size": 32, "actorder": "weight"},
    "int4 asymmetric groups": INT4 | {"strategy": "group", "group_size": 64, "symmetric": False},
    "int4 channels": INT4 | {"strategy": "channel"},
    "int4 asymmetric channels": INT4 | {"strategy": "channel", "symmetric": False},
    "int4 narrow groups": INT4 | {"strategy": "group", "group_size": 16},
    "int8 asymmetric groups": {"num_bits": 8, "strategy": "group", "group_size": 32, "symmetric": False},
    "fp8 tensors": FP8 | {"strategy": "tensor"},
    "fp8 channels": FP8 | {"strategy": "channel"},
    "fp8 blocks": FP8 | {"strategy": "block", "block_structure": [128, 128]},
}
IGNORED = ["lm_head", "re:.*layers.1.self_attn.k_proj"]


def calibrate(module):
    """From the least and greatest weight under each scale."""
    args, weight = module.quantization_scheme.weights, module.weight.data
    height, width = args.block_structure or (
        weight.shape if args.strategy == "tensor" else (1, args.group_size or weight.shape[1])
    )
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    tiles = padded.view(len(padded) // height, height, -1, width)
    scales, zeros = calculate_qparams(tiles.amin(dim=(1, 3)), tiles.amax(dim=(1, 3)), args)
    module.weight_scale.data = scales.view_as(module.weight_scale).to(weight.dtype)
    module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)


def compress(model, folder, weights, ignore=IGNORED, **scheme):
    """Saves the model packed from bfloat16, and returns it with the library's own dequantised weights."""
    packed = copy.deepcopy(model).bfloat16()
    groups = {"group_0": {"targets": ["Linear"], "weights": weights} | scheme}
    apply_quantization_config(packed, QuantizationConfig(config_groups=groups, ignore=ignore))
    for module in packed.modules():
        if hasattr(module, "weight_scale"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    tiny.save(packed, folder)
    compressor.update_config(folder)
    for name, parameter in packed.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data = parameter.data.float()  # so that the library does not round its products
    compressor.decompress_model(packed)
    model.load_state_dict({name: packed.state_dict()[name] for name in model.state_dict()})
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(load, tmp_path, scheme):
    model = compress(tiny.tiny_model("gemma3_text", **WIDE), tmp_path, SCHEMES[scheme])
    source, name = source_of(tmp_path), "layers.0.mlp.down_proj.weight"
    assert_same_tensors(source, model)
    assert packed_bits(source, "layers.1.self_attn.k_proj.weight") is None
    if scheme == "int4 narrow groups":
        assert packed_bits(source, name) is None
    else:
        assert packed_bits(source, name) == SCHEMES[scheme]["num_bits"]
    assert_matches(load(tmp_path), model)


@pytest.mark.parametrize(("scheme", "bound"), [("int4 asymmetric groups", 0.15), ("fp8 blocks", 0.1)])
def test_weights_stay_packed_in_bfloat16(load, tmp_path, scheme, bound):
    """Integer weights meet 8-bit inputs, which measure 0.12 here. test_cpu_tiles.py checks that product exactly."""
    model = compress(tiny.tiny_model("gemma3_text", **WIDE), tmp_path / "packed", SCHEMES[scheme])
    packed, wide = (load(path, dtype="bfloat16") for path in (tmp_path / "packed", tiny.save(model, tmp_path / "wide")))
    assert packed.engine.info.weight_bytes < 0.6 * wide.engine.info.weight_bytes
    (result,) = packed.generate(tiny.random_prompt(50), dataclasses.replace(SCORED, seed=0))
    assert tiny.worst_error(model, result) < bound


@pytest.mark.parametrize("symmetric", [True, False])
def test_int8_made_for_quantised_activations(tmp_path, symmetric):
    weights, inputs = {"strategy": "channel", "symmetric": symmetric}, {"strategy": "tensor", "symmetric": False}
    model = compress(tiny.tiny_model("llama"), tmp_path, weights, input_activations=inputs)
    assert_same_tensors(source_of(tmp_path), model)


def quantise_as_transformers(folder, model, block):
    """FP8 with `weight_scale_inv`, and with static activation scales where there are no blocks, as Mistral ships."""
    config = transformers.FineGrainedFP8Config(
        weight_block_size=block, activation_scheme="dynamic" if block else "static"
    )
    quantizer, parts = SimpleNamespace(quantization_config=config), {}
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight") and "vision" not in name:
            codes, scales = Fp8Quantize(quantizer).convert({name: weight.data}).values()
            scales = scales if block else scales.bfloat16().squeeze()
            weight.data = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)
            parts[name[name.index("layers") :].removesuffix("weight")] = codes, scales

    def replace(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight") and "vision" not in name]:
            tensors[name], tensors[f"{name}_scale_inv"] = parts[name[name.index("layers") :].removesuffix("weight")]
            tensors |= {} if block else {name.replace("weight", "activation_scale"): torch.tensor(0.1)}
        return tensors

    edit_tensors(folder, replace)
    edit_json(folder / "config.json", quantization_config=config.to_dict())


def test_fp8_blocks_written_by_transformers(tmp_path):
    model = tiny.tiny_model("llama", **WIDE)
    quantise_as_transformers(tiny.save(model, tmp_path), model, (32, 64))
    assert_same_tensors(source_of(tmp_path), model)


def test_ministral_3_as_mistral_ships_it(load, tmp_path):
    text = {"vocab_size": tiny.VOCAB, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Mistral3Config(
        text_config=text | WIDE | {"model_type": "ministral3"},
        vision_config={"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1},
        image_token_index=tiny.VOCAB,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    quantise_as_transformers(tiny.save(model, tmp_path), model, None)
    (tmp_path / "model.safetensors").rename(tmp_path / "model-00001-of-00001.safetensors")
    save_file({"layers.0.attention.wq.weight": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    source = source_of(tmp_path)
    assert_same_tensors(source, torch.nn.ModuleDict({"model": model.model.language_model, "lm_head": model.lm_head}))
    assert isinstance(source.read("layers.0.mlp.up_proj.weight", 0, 1), Quantised)
    assert_matches(load(tmp_path), model)


def test_an_adapter_on_a_packed_base(load, tmp_path):
    base = compress(tiny.tiny_model("gemma3_text", **WIDE), tmp_path / "base", SCHEMES["int4 groups"])
    model, flags = trained(base, tmp_path, use_dora=True), {"lora_base_model": str(tmp_path / "base")}
    assert_matches(load(tmp_path, **flags), model)
    source = source_of(tmp_path, **flags)
    assert [bool(packed_bits(source, f"layers.0.self_attn.{kind}_proj.weight")) for kind in "qk"] == [False, True]


def group_with(form="pack-quantized", **weights):
    return {"format": form, "config_groups": {"group_0": {"weights": SCHEMES["int4 groups"] | weights}}}


REFUSALS = {
    "activation reordering": group_with(actorder="group"),
    "3-bit int": group_with(num_bits=3),
    "nvfp4-pack-quantized": group_with("nvfp4-pack-quantized", type="float"),
    "transform_config": group_with() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "sparse-24-bitmask": group_with() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "quantised with gptq": {"quant_method": "gptq"},
}


@pytest.mark.parametrize("message", REFUSALS)
def test_other_methods_are_refused_from_the_config_alone(tmp_path, message):
    tiny.tiny_config("llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "compressed-tensors"} | REFUSALS[message])
    with pytest.raises(StartupError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize(("weights", "message"), [({"group_size": 128}, "has scales"), ({"num_bits": 8}, "is packed")])
def test_tensors_that_contradict_their_config(tmp_path, weights, message):
    compress(tiny.tiny_model("llama", **WIDE), tmp_path, SCHEMES["int4 groups"])
    edit_json(
        tmp_path / "config.json", quantization_config={"quant_method": "compressed-tensors"} | group_with(**weights)
    )
    with pytest.raises(StartupError, match=message):
        source_of(tmp_path)
