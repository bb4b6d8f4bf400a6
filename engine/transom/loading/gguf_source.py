"""Weights from a GGUF file, dequantised as they are read."""

from pathlib import Path

import torch
from torch import Tensor

from transom.loading.gguf_file import GgufFile
from transom.models.spec import ModelSpec
from transom_kernels.geometry import round_down, round_up

_NAMES = {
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
}
_LLAMA_NAMES = _NAMES | {"ffn_norm": "post_attention_layernorm"}


class GgufSource:
    whole_gains = True

    def __init__(self, path: Path, spec: ModelSpec) -> None:
        self._file = GgufFile(path)
        self._file.metadata.clear()  # the vocabulary is large, and the tokenizer's business
        self._llama = spec.family == "llama"
        self._head_width = spec.layers[0].kv.key_width
        words = _LLAMA_NAMES if self._llama else _NAMES
        self._saved_names = {
            ".".join(words.get(word, word) for word in name.split(".")): name
            for name in self._file.tensors
            if name != "rope_freqs.weight"
        }
        self.shapes = {name: self._file.tensors[saved].shape for name, saved in self._saved_names.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if not (self._llama and ("q_proj" in name or "k_proj" in name)):
            return self._read(name, start, stop)
        # Llama files interleave the two halves of each head, which RoPE pairs.
        first = round_down(start, self._head_width)
        heads: Tensor = self._read(name, first, round_up(stop, self._head_width)).unflatten(
            0, (-1, self._head_width // 2, 2)
        )
        return heads.transpose(1, 2).flatten(0, 2)[start - first : stop - first]

    def _read(self, name: str, start: int, stop: int) -> Tensor:
        if len(self.shapes[name]) == 1:
            return torch.from_numpy(self._file.read(self._saved_names[name], 0, 1)[0, start:stop])
        return torch.from_numpy(self._file.read(self._saved_names[name], start, stop))
