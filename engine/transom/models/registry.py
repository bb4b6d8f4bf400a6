"""From a config's `model_type` to its family."""

import logging
from collections.abc import Mapping
from typing import Any

from transom.description.spec import ModelSpec
from transom.errors import StartupError
from transom.models.config import Config
from transom.models.family import Family
from transom.models.gemma import Gemma2, Gemma3
from transom.models.gemma3n import Gemma3n
from transom.models.gemma4 import Gemma4
from transom.models.gpt_oss import GptOss
from transom.models.llama import Llama
from transom.models.ministral import Ministral, Ministral3

logger = logging.getLogger(__name__)

FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (Gemma2(), Gemma3(), Gemma3n(), Gemma4(), GptOss(), Llama(), Ministral(), Ministral3())
}
_WRAPPERS = ("mistral3",)  # model types that leave it to their text_config to name the family


def find_family(architecture: Any) -> Family | None:
    name = str(architecture).removesuffix("_text")
    return next((family for family in FAMILIES.values() if name in (family.name, *family.other_model_types)), None)


def model_type(values: Mapping[str, Any]) -> str:
    outer = Config(values)
    name = str(outer.get("model_type"))
    return str(outer.table("text_config").get("model_type", "mistral")) if name in _WRAPPERS else name


def family_of(architecture: Any) -> Family:
    family = find_family(architecture)
    if family is None:
        raise StartupError(f"The architecture {architecture!r} is not supported; use one of {', '.join(FAMILIES)}.")
    return family


def describe(values: Mapping[str, Any]) -> ModelSpec:
    """Describe the text model of a `config.json`."""
    family = family_of(model_type(values))
    config = Config(Config(values).table("text_config") or values, model_type(values))
    spec = family.describe(config)
    if config.defaults_used:
        used = ", ".join(f"{key}={value}" for key, value in config.defaults_used.items())
        logger.info("Using %s defaults for what the config leaves out: %s", family.name, used)
    return spec
