"""Which of a checkpoint's matrices are quantised, and how, from its config and headers alone."""

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from transom.loading.checkpoint import Checkpoint
from transom.loading.codings import GGUF_CODINGS, Coding, Codings, unquantised
from transom.loading.files import INDEX_FILE, read_json
from transom.loading.gguf.names import transformers_name
from transom.loading.lora.adapter import Adapter
from transom.loading.safetensors.quantisation import quantisation_settings
from transom.models.config import Config
from transom.models.gguf_dialect import GgufDialect
from transom.models.registry import gguf_dialect

_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "language_model.")
_SCALE_SUFFIXES = (".weight_scale", ".weight_scale_inv", "_scale", "_scale_inv", "_scales")
_SCALE_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


class _Scheme(NamedTuple):
    targets: list[str]  # classes of module, names, or regular expressions after "re:"
    coding: Coding


def saved_codings(checkpoint: Checkpoint) -> Codings:
    """How the checkpoint's matrices reach the loader. Those that an adapter changes are widened to be merged."""
    base = _base_codings(checkpoint)
    adapter = checkpoint.adapter
    if adapter is None:
        return base
    return lambda name, width: None if adapter_changes(adapter, name) else base(name, width)


def adapter_changes(adapter: Adapter, name: str) -> bool:
    """Whether an adapter's config names this matrix, by PEFT's rules."""
    targets = adapter.config.get("target_modules") or []
    endings = [*(adapter.config.get("modules_to_save") or [])]
    if isinstance(targets, str):
        patterns = [f"re:({targets})$"]
    else:
        patterns = []
        endings += targets
    patterns += [rf"re:(.*\.)?{re.escape(str(ending))}$" for ending in endings]
    return _matches(patterns, _module_names(name))


def _base_codings(checkpoint: Checkpoint) -> Codings:
    if checkpoint.weights and checkpoint.weights.is_file():
        return _gguf_codings(checkpoint.weights, gguf_dialect(checkpoint.spec.family))
    settings = quantisation_settings(checkpoint.config)
    if not settings.values:
        return unquantised
    saved_types = _saved_types(checkpoint.weights) if checkpoint.weights else {}
    return _ConfiguredCodings(checkpoint.config, settings, saved_types)


def _gguf_codings(path: Path, dialect: GgufDialect) -> Codings:
    from transom.loading.gguf.file import GgufFile

    codings = {}
    for name, tensor in GgufFile(path).tensors.items():
        joined = name.replace("ffn_gate_exps", "ffn_gate_up_exps")
        codings[transformers_name(joined, dialect)] = GGUF_CODINGS.get(tensor.type.name)

    def coding_of(name: str, width: int) -> Coding | None:
        if name.startswith(dialect.numbered_matrices):
            name = re.sub(r"\.\d+\.weight$", ".weight", name)
        return codings.get(name)

    return coding_of


class _ConfiguredCodings:
    """`Codings` by a `quantization_config`. Where the tensors' names are known, they say which matrices it covers."""

    def __init__(self, config: Mapping[str, Any], settings: Config, saved_types: Mapping[str, str]) -> None:
        self._saved_types = saved_types
        method = settings.values.get("quant_method")
        if method == "compressed-tensors":
            self._schemes = _compressed_schemes(config, settings)
            self._ignored = settings.values.get("ignore") or []
            return
        self._ignored = [f"re:(.*\\.)?{name}(\\.|$)" for name in settings.values.get("modules_to_not_convert") or []]
        if method == "mxfp4":
            self._schemes = [_Scheme([r"re:.*\.experts\."], GGUF_CODINGS["MXFP4"])]
            return
        tile = settings.values.get("weight_block_size", (128, 128))
        coding = Coding(bits=8, block=tile[1] if tile else 0, scale_type="float32", floating=True)
        self._schemes = [_Scheme(["Linear"], coding)]
        self._ignored.append("lm_head")

    def __call__(self, name: str, width: int) -> Coding | None:
        modules = _module_names(name)
        kind = "Embedding" if name.startswith("embed_tokens") else "Linear"
        coding = self._scheme_for(modules) or self._scheme_for([kind])
        if coding is None or (coding.block < width and coding.block % 32):  # no kernel takes such blocks
            return None
        if not self._saved_types:
            return None if _matches(self._ignored, [*modules, kind]) else coding
        for scales in (module + suffix for module in modules for suffix in _SCALE_SUFFIXES):
            if scales in self._saved_types:
                saved_type = _SCALE_TYPES.get(self._saved_types[scales])
                return replace(coding, scale_type=saved_type) if saved_type and not coding.offsets else coding
        return None

    def _scheme_for(self, names: list[str]) -> Coding | None:
        return next((scheme.coding for scheme in self._schemes if _matches(scheme.targets, names)), None)


def _compressed_schemes(config: Mapping[str, Any], settings: Config) -> list[_Scheme]:
    saved_wide = (config.get("dtype") or config.get("torch_dtype")) == "float32"
    schemes = []
    for group in settings.table("config_groups").values():
        weights = Config(Config(group or {}).table("weights"))
        if not weights.values:
            continue
        floating = weights.get("type", "int") == "float"
        offsets = not floating and not weights.flag("symmetric", True)
        tile = weights.values.get("block_structure")
        coding = Coding(
            bits=weights.count("num_bits", 8),
            block=tile[1] if tile else max(0, int(weights.values.get("group_size") or 0)),
            scale_type="float32" if offsets or saved_wide else "bfloat16",
            offsets=offsets,
            floating=floating,
        )
        schemes.append(_Scheme(group.get("targets") or ["Linear"], coding))
    return schemes


def _module_names(name: str) -> list[str]:
    """Each name that publishers give the module that holds a matrix. A stack of experts goes by its first's too."""
    module = name.removesuffix(".weight")
    spellings = [module]
    layer, is_stack, projection = module.partition(".experts.")
    if is_stack:
        first = projection.replace("gate_up", "gate")
        spellings += [f"{layer}.experts.0.{first}", f"{layer}.moe.experts.0.{first}"]
    return [prefix + spelling for spelling in spellings for prefix in _PREFIXES]


def _matches(patterns: Iterable[str], names: list[str]) -> bool:
    for pattern in map(str, patterns):
        if pattern in names:
            return True
        with contextlib.suppress(re.error):  # the loader goes by the tensors, so a bad pattern is no reason to refuse
            if pattern.startswith("re:") and any(re.match(pattern.removeprefix("re:"), name) for name in names):
                return True
    return False


def _saved_types(folder: Path) -> dict[str, str]:
    """Each tensor's type by its name. An index gives names alone, before any download; with neither, it is empty."""
    types = dict.fromkeys(read_json(folder / INDEX_FILE).get("weight_map", {}), "")
    for path in folder.glob("model*.safetensors"):
        # A damaged file is the loader's to report.
        with contextlib.suppress(OSError, ValueError, TypeError, AttributeError), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, _LONGEST_HEADER)))
            header.pop("__metadata__", None)
            types |= {name: entry.get("dtype", "") for name, entry in header.items()}
    return types
