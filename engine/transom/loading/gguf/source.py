"""Weights from a GGUF file, under transformers' names."""

import functools
from pathlib import Path

import gguf
import torch
from torch import Tensor

from transom.description.spec import ModelSpec
from transom.errors import StartupError
from transom.loading.gguf.block_types import BLOCK_TYPES
from transom.loading.gguf.file import GgufFile, GgufTensor, unsupported_type
from transom.loading.gguf.names import transformers_name
from transom.loading.open_file import OpenFile
from transom.loading.stored import Extent, Stored, StoredSource, gate_and_up
from transom.models.registry import gguf_dialect

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
# The config holds the first. Ollama keeps its vision and audio towers in the same file.
_NOT_TEXT_WEIGHTS = ("rope_freqs.", "v.", "a.", "mm.", "model.vision_tower.")


def gguf_source(path: Path, spec: ModelSpec) -> StoredSource:
    dialect = gguf_dialect(spec.family)
    opened = functools.cache(OpenFile)
    saved = {
        name: _stored(tensor, opened(tensor.path))
        for name, tensor in GgufFile(path).tensors.items()
        if not name.startswith(_NOT_TEXT_WEIGHTS)
    }
    _join_gate_and_up(saved)
    tensors: dict[str, Stored] = {}
    for saved_name, tensor in saved.items():
        name = transformers_name(saved_name, dialect)
        if name.startswith(dialect.numbered_matrices) and len(tensor.shape) == 3:
            tensors |= {name.replace(".", f".{index}."): matrix for index, matrix in enumerate(tensor.unbind())}
        elif dialect.interleaves_rope_pairs and ("q_proj" in name or "k_proj" in name):
            tensors[name] = tensor.deinterleaved(spec.layers[0].kv.key_width)
        else:
            tensors[name] = tensor
    return StoredSource(tensors, whole_gains=True)


def _join_gate_and_up(saved: dict[str, Stored]) -> None:
    for name in [name for name in saved if name.endswith("ffn_gate_exps.weight")]:
        gates = saved.pop(name)
        ups = saved.pop(name.replace("gate", "up"), None)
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
    if block_type := BLOCK_TYPES.get(tensor.type.name):
        return Stored(tensor.shape, lambda rows: block_type.unpack(raw.take(rows)), block_type.format)
    return Stored(tensor.shape, dequantised)
