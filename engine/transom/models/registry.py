"""From a config's `model_type` to its family."""

import logging
from collections.abc import Mapping
from typing import Any

from transom.errors import StartupError
from transom.models.config import Config
from transom.models.family import Family
from transom.models.gemma import Gemma2, Gemma3
from transom.models.llama import Llama
from transom.models.spec import ModelSpec

logger = logging.getLogger(__name__)

FAMILIES: dict[str, Family] = {family.name: family for family in (Gemma2(), Gemma3(), Llama())}


def find_family(architecture: Any) -> Family | None:
    return FAMILIES.get(str(architecture).removesuffix("_text"))


def family_of(architecture: Any) -> Family:
    family = find_family(architecture)
    if family is None:
        raise StartupError(f"The architecture {architecture!r} is not supported; use a {' or '.join(FAMILIES)} model.")
    return family


def describe(values: Mapping[str, Any]) -> ModelSpec:
    """Describe the text model of a `config.json`."""
    outer = Config(values)
    family = family_of(outer.get("model_type"))
    config = Config(outer.table("text_config") or values)
    if (
        quantization := outer.table("quantization_config")
        or outer.table("quantization")
        or config.table("quantization_config")
    ):
        method = quantization.get("quant_method") or ("bitsandbytes" if "load_in_4bit" in quantization else "MLX")
        raise StartupError(
            f"Weights quantised with {method} are not supported; use the original checkpoint or a GGUF file."
        )
    spec = family.describe(config)
    if config.defaults_used:
        used = ", ".join(f"{key}={value}" for key, value in config.defaults_used.items())
        logger.info("Using %s defaults for what the config leaves out: %s", family.name, used)
    return spec
