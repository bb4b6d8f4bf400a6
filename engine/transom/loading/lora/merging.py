"""Merges a LoRA adapter into its base's rows as they are read."""

import functools
import math
import re
from collections import defaultdict

import torch
from torch import Tensor

from transom.description.spec import ModelSpec
from transom.errors import StartupError
from transom.loading.files import ADAPTER_WEIGHTS
from transom.loading.lora.adapter import Adapter
from transom.loading.safetensors.source import extents_in
from transom.loading.stored import Stored, StoredSource
from transom.loading.tensors import EMBEDDING, HEAD
from transom.models.registry import FAMILIES
from transom_kernels.quantised import dense

_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
# Module paths differ between transformers' classes and releases in these parts alone.
_WRAPPERS = re.compile(r"^(_orig_mod\.|base_model\.|model\.|language_model\.)+|vision_model\.|multimodal_embedder\.")
_ORIGINAL = re.compile(r"\.(base_layer|original_module)(?=\.)")
_KEYS_AND_VALUES = re.compile(r"layers\.(\d+)\.self_attn\.[kv]_")
_NORM_ROWS = 4096


def with_adapter(base: StoredSource, adapter: Adapter, spec: ModelSpec) -> StoredSource:
    """A source whose tensors have the adapter merged in. `base` is left as it is."""
    family = FAMILIES[spec.family]
    tensors = base.text | {_bare_name(name): tensor for name, tensor in base.media.items()}
    tied = HEAD not in tensors and spec.tied_head
    originals: dict[str, Stored] = {}  # the base as it was trained against
    trained: dict[str, Stored] = {}  # tensors that were trained whole
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)  # by module
    for saved_name, extent in extents_in(adapter.folder / ADAPTER_WEIGHTS, family).items():
        if _never_run(_bare_name(saved_name), base, spec):
            continue
        if match := _FACTOR.fullmatch(saved_name.removeprefix("base_model.model.")):
            factors[match[1]][match[2]] = extent.stored().whole()
        elif _ORIGINAL.search(saved_name):
            originals[_bare_name(_ORIGINAL.sub("", saved_name))] = extent.stored()
        else:
            trained[_bare_name(saved_name.replace(".modules_to_save.", "."))] = extent.stored()
    if not factors and not trained:
        raise StartupError(f"{adapter.folder} changes nothing that Transom runs; check that it was saved whole.")

    # A tied head and embedding start as one tensor, and part when only one of them is adapted.
    if tied and (table := originals.get(EMBEDDING) or originals.get(HEAD) or tensors.get(EMBEDDING)):
        tensors[EMBEDDING] = tensors[HEAD] = table
        originals = {name: tensor for name, tensor in originals.items() if name not in (EMBEDDING, HEAD)}
    for name, tensor in (originals | trained).items():
        _check_place(name, tensors)
        gain = base.whole_gains and name.endswith("norm.weight")
        tensors[name] = _plus(tensor, family.gain_offset) if gain else tensor
    for module, own in factors.items():
        name = f"{_bare_name(module)}.weight"
        _check_place(name, tensors)
        tensors[name] = _merged(module, tensors[name], own, adapter)
    if tied and tensors.get(HEAD) is tensors.get(EMBEDDING):
        tensors.pop(HEAD, None)
    media = {name: tensors.pop(_bare_name(name)) for name in base.media}
    return StoredSource(tensors, base.whole_gains, media)


def _bare_name(name: str) -> str:
    return _WRAPPERS.sub("", name).replace("vision_embedder.", "embed_vision.")


def _never_run(name: str, base: StoredSource, spec: ModelSpec) -> bool:
    if layer := _KEYS_AND_VALUES.match(name):
        return int(layer[1]) < len(spec.layers) and spec.layers[int(layer[1])].shares_cache
    return FAMILIES[spec.family].is_vision_tensor(name) and not base.media


def _check_place(name: str, tensors: dict[str, Stored]) -> None:
    if name not in tensors:
        raise _misfit(f"changes {name}, which its base lacks")


def _plus(gains: Stored, offset: float) -> Stored:
    return Stored(gains.shape, lambda rows: dense(gains.take(rows)).float() + offset)


def _merged(module: str, weight: Stored, factors: dict[str, Tensor], adapter: Adapter) -> Stored:
    embedding = "embedding_A" in factors
    dora = bool(adapter.config.get("use_dora"))
    names = ["embedding_A", "embedding_B"] if embedding else ["B", "A"]
    expected = {*names, "magnitude_vector"} if dora else set(names)
    if factors.keys() != expected:
        raise StartupError(f"The adapter's tensors for {module} do not match its config's use_dora; save it again.")
    # An embedding's factors are transposed, and a convolution's have four axes.
    tall, wide = (factors[name].T if embedding else factors[name].flatten(1) for name in names)
    rank, scale = adapter.rank_and_scale(module)
    if tall.shape[1] != rank or len(wide) != rank:
        raise StartupError(f"The adapter's {module} has rank {len(wide)}, but its config says {rank:g}; mend that.")
    if [len(tall), wide.shape[1]] != [weight.shape[0], math.prod(weight.shape[1:])]:
        raise _misfit(f"has {module} at {[len(tall), wide.shape[1]]}, but its base has {list(weight.shape)}")

    def added(rows: Tensor) -> Tensor:
        saved = dense(weight.take(rows)) if len(weight.shape) == 2 else weight.whole().flatten(1)[rows]
        return torch.addmm(saved.float(), tall[rows].float(), wide.float(), alpha=scale)

    @functools.cache
    def column_norms() -> Tensor:
        squares = [added(rows).square().sum(dim=0) for rows in torch.arange(len(tall)).split(_NORM_ROWS)]
        return torch.stack(squares).sum(dim=0).sqrt()

    def merged(rows: Tensor) -> Tensor:
        """DoRA then gives each output the length that it learned."""
        total = added(rows)
        if not dora:
            return total
        lengths = factors["magnitude_vector"].flatten().float()
        return total * (lengths / column_norms() if embedding else (lengths[rows] / total.norm(dim=1))[:, None])

    if len(weight.shape) == 2:
        return Stored(weight.shape, merged)
    return Stored(weight.shape, lambda rows: merged(torch.arange(len(tall))).view(weight.rows, -1)[rows])


def _misfit(problem: str) -> StartupError:
    return StartupError(f"The adapter {problem}; name the model that it was trained on with --lora-base-model.")
