"""Whether and how a model takes images, from plain JSON. Both processes read it, so they agree."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from transom.errors import StartupError
from transom.loading.checkpoint import Checkpoint
from transom.loading.files import read_json
from transom.options import EngineOptions

UNIFIED_PROCESSOR = "Gemma4UnifiedImageProcessor"
TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
_PAN_AND_SCAN = {
    "do_pan_and_scan": False,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Markers(NamedTuple):
    placeholder: str  # what the chat template writes for an image
    before: str
    soft: str
    after: str


_GEMMA3 = Markers("<start_of_image>", "\n\n<start_of_image>", "<image_soft_token>", "<end_of_image>\n\n")
_GEMMA4 = Markers("<|image|>", "<|image>", "<|image|>", "<image|>")


@dataclass(frozen=True)
class Vision:
    processor: str  # a class of transformers
    settings: dict[str, Any]  # its arguments
    markers: Markers
    soft_token_id: int
    most_tokens: int  # in one unbroken run


def why_no_images(checkpoint: Checkpoint, options: EngineOptions) -> str | None:
    model_type = checkpoint.config.get("model_type")
    if checkpoint.path and checkpoint.path.is_file():
        return "A GGUF file holds no vision tower; serve the model's safetensors checkpoint to send images."
    if not checkpoint.config.get("vision_config"):
        return "This model takes only text: its checkpoint has no vision tower."
    if model_type not in ("gemma3", "gemma4", "gemma4_unified"):
        return f"Images are supported for Gemma 3 and Gemma 4, and this model's type is {model_type}."
    if options.language_model_only:
        return "Images are turned off by --language-model-only."
    return None


def describe_vision(checkpoint: Checkpoint, options: EngineOptions) -> Vision | None:
    if why_no_images(checkpoint, options):
        return None
    describe = _gemma3 if checkpoint.config["model_type"] == "gemma3" else _gemma4
    return describe(checkpoint.config, _saved_settings(checkpoint), options.mm_processor_kwargs or {})


def _gemma3(config: dict[str, Any], saved: dict[str, Any], given: dict[str, Any]) -> Vision:
    side = config["vision_config"].get("image_size", 224)
    # As in transformers' processor, the checkpoint has no say in pan and scan.
    settings = saved | {"size": {"height": side, "width": side}} | _overridden(_PAN_AND_SCAN, given)
    soft_token_id = config.get("image_token_index", config.get("image_token_id", 262_144))
    return Vision("Gemma3ImageProcessorPil", settings, _GEMMA3, soft_token_id, config.get("mm_tokens_per_image", 256))


def _gemma4(config: dict[str, Any], saved: dict[str, Any], given: dict[str, Any]) -> Vision:
    tower = config["vision_config"]
    grid = {"patch_size": tower.get("patch_size", 16), "pooling_kernel_size": tower.get("pooling_kernel_size", 3)}
    settings = saved | grid | _overridden({"max_soft_tokens": saved.get("max_soft_tokens", 280)}, given)
    if (budget := settings["max_soft_tokens"]) not in TOKEN_BUDGETS:
        raise StartupError(f"max_soft_tokens is {budget}; give one of {TOKEN_BUDGETS} in --mm-processor-kwargs.")
    processor = "Gemma4ImageProcessorPil" if config["model_type"] == "gemma4" else UNIFIED_PROCESSOR
    return Vision(processor, settings, _GEMMA4, config.get("image_token_id", 258_880), budget)


def _saved_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Fine-tunes often leave these files out. The processors' defaults are the released models' settings."""
    if checkpoint.path is None:
        return {}
    nested = read_json(checkpoint.path / "processor_config.json").get("image_processor")
    saved = nested or read_json(checkpoint.path / "preprocessor_config.json")
    return {key: value for key, value in saved.items() if value is not None}


def _overridden(defaults: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    for key, value in given.items():
        if key not in defaults:
            raise StartupError(f"--mm-processor-kwargs: this model takes {', '.join(defaults)}, but not {key}.")
        kind = type(defaults[key])
        if type(value) not in ((int, float) if kind is float else (kind,)) or (kind is not bool and value <= 0):
            wanted = {bool: "true or false", float: "a positive number"}.get(kind, "a positive whole number")
            raise StartupError(f"--mm-processor-kwargs: {key} must be {wanted}.")
    return defaults | given
