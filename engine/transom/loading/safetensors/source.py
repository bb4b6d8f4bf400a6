"""Weights from a folder of safetensors files."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from transom.errors import StartupError
from transom.loading.files import INDEX_FILE, WEIGHTS_FILE, damaged, read_json
from transom.loading.open_file import OpenFile
from transom.loading.safetensors.experts import deinterleaved_experts, gathered_experts
from transom.loading.safetensors.packed import assembled
from transom.loading.safetensors.quantisation import Quantisation
from transom.loading.stored import Extent, StoredSource
from transom.loading.tensors import EMBEDDING, HEAD
from transom.models.family import ExpertLayout, Family

_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
_ROPE_BUFFERS = "rotary_emb"  # which older checkpoints carry


def safetensors_source(folder: Path, family: Family, quantisation: Quantisation) -> StoredSource:
    saved = {name: extent for path in _weight_files(folder) for name, extent in extents_in(path, family).items()}
    vision = {name: extent for name, extent in saved.items() if family.is_vision_tensor(name)}
    prefix = min((name.partition(EMBEDDING)[0] for name in saved if EMBEDDING in name), key=len, default="")
    text = {
        name[name.index(HEAD) :] if HEAD in name else name.removeprefix(prefix): extent
        for name, extent in saved.items()
        if name not in vision
    }
    tensors = assembled(text, quantisation)
    if family.expert_layout is ExpertLayout.INTERLEAVED:
        tensors = deinterleaved_experts(tensors, text)
    else:
        tensors = gathered_experts(tensors)
    return StoredSource(tensors, whole_gains=False, media=assembled(vision, quantisation))


def extents_in(path: Path, family: Family) -> dict[str, Extent]:
    """Where each of a file's tensors lies, but for those that are never read."""
    try:
        with safe_open(path, "pt"), path.open("rb") as stream:  # the library checks the header, but hides its offsets
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
            file = OpenFile(path)
    except OSError:
        raise StartupError(f"{path} is missing or unreadable; download the checkpoint again.") from None
    except SafetensorError:
        raise damaged(path) from None
    skipped = {"__metadata__", _ROPE_BUFFERS, *family.skipped_modules}
    entries = {name: entry for name, entry in header.items() if skipped.isdisjoint(name.split("."))}
    if unknown := {entry["dtype"] for entry in entries.values()} - _TYPES.keys():
        raise StartupError(f"{path} holds {min(unknown)} tensors; use the original checkpoint or a GGUF file.")
    return {
        name: Extent(file, start + entry["data_offsets"][0], tuple(entry["shape"]), _TYPES[entry["dtype"]])
        for name, entry in entries.items()
    }


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if shards := read_json(folder / INDEX_FILE).get("weight_map", {}).values():
        return sorted({folder / name for name in shards})
    found = sorted(folder.glob("*.safetensors"))
    # Mistral ships a second copy of the weights, under its own tensor names.
    if files := [path for path in found if not path.name.startswith(("consolidated", "adapter_"))]:
        return files
    if found:
        raise StartupError(f"{folder} has only {found[0].name}; download the model*.safetensors files too.")
    raise StartupError(f"{folder} has no safetensors weights, and pickles (.bin, .pt) are never loaded; convert it.")
