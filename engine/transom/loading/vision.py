"""Whether and how a checkpoint takes images, from plain JSON. Both processes read it, so they agree."""

from typing import Any

from transom.loading.checkpoint import Checkpoint
from transom.loading.files import read_json
from transom.models.registry import FAMILIES
from transom.models.vision import Vision, VisionTower
from transom.options import EngineOptions


def why_no_images(checkpoint: Checkpoint, options: EngineOptions) -> str | None:
    model_type = checkpoint.config.get("model_type")
    if checkpoint.path and checkpoint.path.is_file():
        return "A GGUF file holds no vision tower; serve the model's safetensors checkpoint to send images."
    if not checkpoint.config.get("vision_config"):
        return "This model takes only text: its checkpoint has no vision tower."
    if model_type not in checkpoint.family.towers:
        titles = " and ".join(family.title for family in FAMILIES.values() if family.towers)
        return f"Images are supported for {titles}, and this model's type is {model_type}."
    if options.language_model_only:
        return "Images are turned off by --language-model-only."
    return None


def tower_of(checkpoint: Checkpoint) -> VisionTower:
    """The tower of a checkpoint that takes images."""
    return checkpoint.family.towers[checkpoint.config["model_type"]]


def describe_vision(checkpoint: Checkpoint, options: EngineOptions) -> Vision | None:
    if why_no_images(checkpoint, options):
        return None
    given = options.mm_processor_kwargs or {}
    return tower_of(checkpoint).describe(checkpoint.config, _saved_settings(checkpoint), given)


def _saved_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The image processor's saved settings. Fine-tunes often have none; its defaults are the released models'."""
    if checkpoint.path is None:
        return {}
    nested = read_json(checkpoint.path / "processor_config.json").get("image_processor")
    saved = nested or read_json(checkpoint.path / "preprocessor_config.json")
    return {key: value for key, value in saved.items() if value is not None}
