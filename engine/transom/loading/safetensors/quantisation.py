"""What a config says of how its safetensors are quantised. It needs no tensor, so a refusal precedes the download."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transom.errors import StartupError
from transom.models.config import Config

_FORMATS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
_WIDTHS = (("int", 4), ("int", 8), ("float", 8))


@dataclass(frozen=True)
class Quantisation:
    """Tensors show which matrices are quantised, and how. This is the little that they leave open."""

    tiles: tuple[tuple[int, int], ...] = ()  # rows and columns that may share a scale, besides whole rows and tensors
    bits: tuple[int, ...] = ()


def quantisation_settings(values: Mapping[str, Any]) -> Config:
    """A config's `quantization_config`, wherever it keeps it; empty if it has none."""
    outer = Config(values)
    return Config(
        outer.table("quantization_config")
        or outer.table("quantization")
        or Config(outer.table("text_config")).table("quantization_config")
    )


def read_quantisation(values: Mapping[str, Any]) -> Quantisation:
    """What a config says of its quantised tensors. A method that cannot be read is refused."""
    settings = quantisation_settings(values)
    if not settings.values:
        return Quantisation()
    match settings.values.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in settings.values else "MLX"):
        case "mxfp4":
            return Quantisation()
        case "fp8":
            block = settings.values.get("weight_block_size", (128, 128))
            return Quantisation((_tile(block),) if block else ())
        case "compressed-tensors":
            return _compressed_tensors(settings)
        case method:
            raise _unsupported(method)


def _compressed_tensors(settings: Config) -> Quantisation:
    if settings.table("transform_config").get("config_groups"):
        raise _unsupported("rotations (transform_config)")
    if (sparsity := settings.table("sparsity_config").get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors' {sparsity} format")
    groups = Config(settings.table("config_groups"))
    tiles = []
    bits = []
    for group in map(Config, map(groups.table, groups.values)):
        weights = Config(group.table("weights"))
        if not weights.values:
            continue
        if (form := group.values.get("format") or settings.values.get("format")) not in _FORMATS:
            raise _unsupported(f"compressed-tensors' {form} format")
        bits.append(weights.count("num_bits", 8))
        if (kind := weights.get("type", "int"), bits[-1]) not in _WIDTHS:
            raise _unsupported(f"{bits[-1]}-bit {kind} codes")
        if weights.values.get("actorder") in (True, "group", "dynamic"):
            raise _unsupported("activation reordering by group (actorder)")
        if block := weights.values.get("block_structure"):
            tiles.append(_tile(block))
        elif weights.values.get("group_size") not in (None, -1):
            tiles.append((1, weights.count("group_size")))
    return Quantisation(tuple(tiles), tuple(bits))


def _tile(block: Any) -> tuple[int, int]:
    sides = Config(
        dict(zip(("block height", "block width"), block if isinstance(block, list | tuple) else (), strict=False))
    )
    return sides.count("block height"), sides.count("block width")


def _unsupported(method: str) -> StartupError:
    return StartupError(
        f"Weights quantised with {method} are not supported; "
        "use the original checkpoint, a W4A16 or FP8 one in compressed-tensors, or a GGUF file."
    )
