"""From a config's `model_type` to its family."""

import logging
from collections.abc import Mapping
from typing import Any

from transom.description.spec import ModelSpec
from transom.errors import StartupError
from transom.models.config import Config
from transom.models.family import DrafterSupport, Family
from transom.models.gemma.gemma2 import GEMMA2
from transom.models.gemma.gemma3 import GEMMA3
from transom.models.gemma.gemma3n import GEMMA3N
from transom.models.gemma.gemma4 import GEMMA4
from transom.models.gguf_dialect import GgufDialect
from transom.models.gpt_oss import GPT_OSS
from transom.models.llama import LLAMA
from transom.models.ministral import MINISTRAL, MINISTRAL3

logger = logging.getLogger(__name__)

FAMILIES: dict[str, Family] = {
    family.name: family for family in (GEMMA2, GEMMA3, GEMMA3N, GEMMA4, GPT_OSS, LLAMA, MINISTRAL, MINISTRAL3)
}


def find_family(model_type: Any) -> Family | None:
    name = str(model_type).removesuffix("_text")
    return next((family for family in FAMILIES.values() if name in (family.name, *family.other_model_types)), None)


def describe(values: Mapping[str, Any]) -> ModelSpec:
    """Describe the text model of a `config.json`."""
    whole = Config(values)
    model_type = _text_model_type(whole)
    family = find_family(model_type)
    if family is None:
        raise StartupError(f"The architecture {model_type!r} is not supported; use one of {', '.join(FAMILIES)}.")
    config = Config(whole.table("text_config") or values, model_type=model_type)
    spec = family.describe(config)
    if config.defaults_used:
        used = ", ".join(f"{key}={value}" for key, value in config.defaults_used.items())
        logger.info("Using %s defaults for what the config leaves out: %s", family.name, used)
    return spec


def gguf_dialect(architecture: str) -> GgufDialect:
    """How to read GGUF files of this architecture. One that no family reads is refused."""
    dialects = {family.name: family.gguf for family in FAMILIES.values() if family.gguf}
    if architecture not in dialects:
        raise StartupError(
            f"The architecture {architecture!r} is not supported as GGUF; "
            f"use safetensors, or one of {', '.join(dialects)}."
        )
    return dialects[architecture]


def drafter_support(values: Mapping[str, Any]) -> DrafterSupport:
    """How to run the drafter that has this `config.json`. A model that is no drafter is refused."""
    known = {family.title: family.drafter for family in FAMILIES.values() if family.drafter}
    for support in known.values():
        if values.get("model_type") in support.model_types:
            return support
    wanted = " or ".join(f"a {title} drafter, of type {support.model_types[0]}" for title, support in known.items())
    raise StartupError(f"--spec-model must be {wanted}; choose the target's own.")


def _text_model_type(whole: Config) -> str:
    name = str(whole.get("model_type"))
    for family in FAMILIES.values():
        if name in family.wrapper_types:
            return str(whole.table("text_config").get("model_type", family.name))
    return name
