"""Weights from a GGUF file, under transformers' names."""

import functools
from pathlib import Path

import gguf
import torch
from torch import Tensor

from transom.errors import StartupError
from transom.loading.blocks import BLOCK_TYPES
from transom.loading.gguf_file import GgufFile, GgufTensor, unsupported_type
from transom.loading.open_file import OpenFile
from transom.loading.stored import Extent, Stored, StoredSource, gate_and_up
from transom.models.spec import ModelSpec

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_WORDS = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "blk": "layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    # Per-layer inputs
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    # Gemma 4
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_gate_inp.per_expert_scale": "router.per_expert_scale",  # Ollama's spelling of the next
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps.weight": "experts.gate_up_proj",
    "ffn_down_exps.weight": "experts.down_proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    # Gemma 3n
    "altup_proj": "altup_projections",
    "altup_unembd_proj": "altup_unembed_projections",
    "altup_correct_coef": "altup.correction_coefs",
    "altup_correct_scale.weight": "altup.correct_output_scale",
    "altup_predict_coef": "altup.prediction_coefs",
    "altup_router": "altup.modality_router",
    "altup_router_norm": "altup.router_norm",
    "laurel_l": "laurel.linear_left",
    "laurel_r": "laurel.linear_right",
    "laurel_post_norm": "laurel.post_laurel_norm",
}
_LLAMA_WORDS = _WORDS | {"ffn_norm": "post_attention_layernorm"}
# The config holds the first. Ollama keeps its vision and audio towers in the same file.
_NOT_TEXT_WEIGHTS = ("rope_freqs.", "v.", "a.", "mm.", "model.vision_tower.")


def gguf_source(path: Path, spec: ModelSpec) -> StoredSource:
    opened, llama = functools.cache(OpenFile), spec.family == "llama"
    saved = {
        name: _stored(tensor, opened(tensor.path))
        for name, tensor in GgufFile(path).tensors.items()
        if not name.startswith(_NOT_TEXT_WEIGHTS)
    }
    _join_gate_and_up(saved)
    tensors: dict[str, Stored] = {}
    for saved_name, tensor in saved.items():
        name = _renamed(saved_name, _LLAMA_WORDS if llama else _WORDS)
        if name.startswith("altup_") and len(tensor.shape) == 3:
            tensors |= {name.replace(".", f".{index}."): matrix for index, matrix in enumerate(tensor.unbind())}
        elif llama and ("q_proj" in name or "k_proj" in name):
            tensors[name] = tensor.deinterleaved(spec.layers[0].kv.key_width)  # RoPE's pairs are saved side by side
        else:
            tensors[name] = tensor
    return StoredSource(tensors, whole_gains=True)


def _renamed(name: str, words: dict[str, str]) -> str:
    """Tensors that belong to no module of their own are listed with their last word."""
    parts = name.split(".")
    ending = words.get(".".join(parts[-2:]))
    renamed = [words.get(word, word) for word in parts]
    return ".".join([*renamed[:-2], ending] if ending else renamed)


def _join_gate_and_up(saved: dict[str, Stored]) -> None:
    for name in [name for name in saved if name.endswith("ffn_gate_exps.weight")]:
        gates, ups = saved.pop(name), saved.pop(name.replace("gate", "up"), None)
        if ups is None or ups.shape != gates.shape or len(gates.shape) != 3:
            raise StartupError(f"The file's {name} has no ffn_up_exps of the same shape; convert the model again.")
        saved[name.replace("gate", "gate_up")] = gate_and_up(gates.unbind(), ups.unbind())


def _stored(tensor: GgufTensor, file: OpenFile) -> Stored:
    if dtype := _FLOATS.get(tensor.type.name):
        return Extent(file, tensor.offset, tensor.shape, dtype).stored()
    raw = Extent(file, tensor.offset, (tensor.rows, tensor.row_bytes), torch.uint8)

    def dequantised(rows: Tensor) -> Tensor:
        try:
            return torch.from_numpy(gguf.dequantize(raw.take(rows).numpy(), tensor.type))
        except NotImplementedError:
            raise unsupported_type(tensor.path, tensor.type.name) from None

    if len(tensor.shape) == 1:
        return Stored(tensor.shape, lambda elements: dequantised(torch.arange(1))[0, elements])
    if blocks := BLOCK_TYPES.get(tensor.type.name):
        return Stored(tensor.shape, lambda rows: blocks.unpack(raw.take(rows)), blocks.format, raw.nbytes)
    return Stored(tensor.shape, dequantised)
