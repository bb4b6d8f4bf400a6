"""Editing saved checkpoints, and comparing what loads from them."""

import copy
import json

import peft
import torch
from safetensors.torch import load_file, save_file

from tiny import random_prompt, worst_error
from transom import SamplingParams
from transom.loading.checkpoint import open_checkpoint
from transom.loading.sources import open_source
from transom.options import EngineOptions
from transom_kernels.quantised import Quantised, dense

SCORED = SamplingParams(max_tokens=3, logprobs=2, prompt_logprobs=2, ignore_eos=True)


def assert_matches(llm, model):
    assert worst_error(model, llm.generate(random_prompt(50), SCORED)[0]) < 1e-3


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if key not in drop}))


def edit_tensors(folder, change, file="model.safetensors"):
    tensors = {name: tensor.clone().contiguous() for name, tensor in change(load_file(folder / file)).items()}
    save_file(tensors, folder / file)


def opened(model, **flags):
    return open_checkpoint(str(model), EngineOptions(**flags))


def source_of(model, **flags):
    return open_source(opened(model, **flags))


def packed_bits(source, name):
    """The width of a matrix's codes, or None if it is read unquantised."""
    rows = source.read(name, 0, 1)
    return rows.format.bits if isinstance(rows, Quantised) else None


def read_whole(source, name):
    """In slices that respect no boundary of a head, an expert or a block of scales."""
    shape = torch.Size(source.shapes[name])
    rows = shape[:-1].numel() if len(shape) > 1 else shape[0]
    slices = [dense(source.read(name, start, min(start + 37, rows))) for start in range(0, rows, 37)]
    return torch.cat(slices).float().view(shape)


def assert_same_tensors(source, model, rounding=0):
    """For a model of text alone."""
    expected = {name.removeprefix("model."): tensor for name, tensor in model.state_dict().items()}
    assert source.shapes.keys() | {"lm_head.weight"} == expected.keys()
    for name in source.shapes:
        torch.testing.assert_close(read_whole(source, name), expected[name], rtol=0, atol=rounding)


def trained(base, folder, **settings):
    """Saves an adapter whose every trainable value has moved."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings)
    torch.manual_seed(0)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model
