"""What a family says of its GGUF files, beyond what all architectures spell alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transom.models.config import Config


@dataclass(frozen=True, kw_only=True)
class GgufModel:
    """What a GGUF file's header says of its model."""

    path: Path
    metadata: Config  # its keys have no architecture in front
    config: Config  # as much of transformers' config as follows from renaming keys
    shapes: Mapping[str, tuple[int, ...]]  # by the tensors' saved names
    read_floats: Callable[[str], list[float]]  # the values of a small tensor


@dataclass(frozen=True, kw_only=True)
class GgufDialect:
    """One architecture's own names and habits in GGUF."""

    restate: Callable[[GgufModel], dict[str, Any]]  # the keys of the config that take more than a renaming
    config_keys: Mapping[str, str] = field(default_factory=dict)  # from the metadata's names; later ones win
    has_experts: bool = False

    tensor_names: Mapping[str, str] = field(default_factory=dict)  # from a word of a saved name, or its last two
    numbered_matrices: tuple[str, ...] = ()  # the starts of names under which `x.0`, `x.1`, ... are saved as one
    interleaves_rope_pairs: bool = False  # the rows of queries and keys that rotate together lie side by side

    adds_space_prefix: bool = False  # to SentencePiece text, where the file does not say
    vocabulary_may_be_mislabelled: bool = False  # Ollama's converter gives its tokenizer or pieces the wrong type


def rope_scaling(model: GgufModel) -> dict[str, Any]:
    """The config's `rope_scaling`, if the file records any."""
    if "rope_freqs.weight" in model.shapes:
        return {"rope_scaling": {"rope_type": "divisors", "divisors": model.read_floats("rope_freqs.weight")}}
    metadata = model.metadata
    rope_type = metadata.get("rope.scaling.type", "linear")
    factor = metadata.values.get("rope.scaling.factor", metadata.values.get("rope.scale_linear"))
    if rope_type == "none" or factor in (None, 0, 1):
        return {}
    return {"rope_scaling": {"rope_type": rope_type, "factor": factor}}
