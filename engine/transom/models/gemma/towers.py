"""Gemma's vision towers: how each takes an image, and how large it is. Defaults are transformers'."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transom.errors import StartupError
from transom.models.config import Config
from transom.models.family import USUAL_VISION_MODULES
from transom.models.vision import ImageMarkers, TowerSizes, Vision, VisionTower, processor_settings

# In the checkpoints of Gemma 3n and Gemma 4.
VISION_MODULES = (*USUAL_VISION_MODULES, "embed_vision", "vision_embedder")
AUDIO_MODULES = ("audio_tower", "embed_audio")

_GEMMA3_MARKERS = ImageMarkers(
    placeholder="<start_of_image>",
    before="\n\n<start_of_image>",
    soft="<image_soft_token>",
    after="<end_of_image>\n\n",
    # The words that it was trained on.
    with_crops="Here is the original image {image} and here are some crops to help you see better {crops}",
)
_PAN_AND_SCAN = {
    "do_pan_and_scan": False,
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}
_GEMMA4_MARKERS = ImageMarkers(placeholder="<|image|>", before="<|image>", soft="<|image|>", after="<image|>")
_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)


def _describe_gemma3(config: Mapping[str, Any], saved: dict[str, Any], given: Mapping[str, Any]) -> Vision:
    side = config["vision_config"].get("image_size", 224)
    return Vision(
        processor="transformers:Gemma3ImageProcessorPil",
        # As in transformers' processor, the checkpoint has no say in pan and scan.
        settings=saved | {"size": {"height": side, "width": side}} | processor_settings(_PAN_AND_SCAN, given),
        markers=_GEMMA3_MARKERS,
        soft_token_id=config.get("image_token_index", config.get("image_token_id", 262_144)),
        most_tokens=config.get("mm_tokens_per_image", 256),
    )


def _describe_gemma4(config: Mapping[str, Any], saved: dict[str, Any], given: Mapping[str, Any]) -> Vision:
    tower = config["vision_config"]
    grid = {"patch_size": tower.get("patch_size", 16), "pooling_kernel_size": tower.get("pooling_kernel_size", 3)}
    settings = saved | grid | processor_settings({"max_soft_tokens": saved.get("max_soft_tokens", 280)}, given)
    budget = settings["max_soft_tokens"]
    if budget not in _TOKEN_BUDGETS:
        raise StartupError(f"max_soft_tokens is {budget}; give one of {_TOKEN_BUDGETS} in --mm-processor-kwargs.")
    return Vision(
        processor="transformers:Gemma4ImageProcessorPil",
        settings=settings,
        markers=_GEMMA4_MARKERS,
        soft_token_id=config.get("image_token_id", 258_880),
        most_tokens=budget,
    )


def _describe_gemma4_unified(config: Mapping[str, Any], saved: dict[str, Any], given: Mapping[str, Any]) -> Vision:
    vision = _describe_gemma4(config, saved, given)
    return replace(vision, processor="transom.media_worker.unified_processor:UnifiedImageProcessor")


def _gemma3_sizes(tower: Config, text_width: int, image_tokens: int) -> TowerSizes:
    hidden = tower.count("hidden_size", 768)
    mlp = tower.count("intermediate_size", 3072)
    patch_size = tower.count("patch_size", 16)
    patches = (tower.count("image_size", 224) // patch_size) ** 2
    layer = hidden * (4 * hidden + 2 * mlp)
    others = [hidden * 3 * patch_size**2, hidden * patches, hidden * text_width]
    pooling_head = layer if tower.flag("vision_use_head", True) else 0
    position_ids = 2 * patches  # each is as wide as two floats
    return TowerSizes(
        layer_parameters=tower.count("num_hidden_layers", 12) * layer,
        other_parameters=sum(others) + pooling_head + position_ids,
        largest_tensor=max(hidden * mlp, *others),
        activations=patches * _patch_activations(hidden, mlp, patch_size),
    )


def _gemma4_sizes(tower: Config, text_width: int, image_tokens: int) -> TowerSizes:
    hidden = tower.count("hidden_size", 768)
    mlp = tower.count("intermediate_size", 3072)
    patch_size = tower.count("patch_size", 16)
    patches = image_tokens * tower.count("pooling_kernel_size", 3) ** 2
    heads = tower.count("num_attention_heads", 12) + tower.count("num_key_value_heads", 12)
    layer = hidden * (2 * heads * tower.count("head_dim", 64) + 3 * mlp)
    positions = 2 * tower.count("position_embedding_size", 10_240)
    others = [hidden * 3 * patch_size**2, hidden * positions, hidden * text_width]
    pooling = 4 * patches * image_tokens  # it is a product with one-hots
    return TowerSizes(
        layer_parameters=tower.count("num_hidden_layers", 16) * layer,
        other_parameters=sum(others),
        largest_tensor=max(hidden * mlp, *others),
        activations=patches * _patch_activations(hidden, mlp, patch_size) + pooling,
    )


def _gemma4_unified_sizes(tower: Config, text_width: int, image_tokens: int) -> TowerSizes:
    hidden = tower.count("mm_embed_dim", 3840)
    patch_values = 3 * (tower.count("patch_size", 16) * tower.count("pooling_kernel_size", 3)) ** 2
    positions = 2 * tower.count("mm_posemb_size", 1120)
    others = [hidden * patch_values, hidden * positions, tower.count("output_proj_dims", 3840) * text_width]
    return TowerSizes(
        layer_parameters=0,
        other_parameters=sum(others),
        largest_tensor=max(others),
        activations=image_tokens * (4 * patch_values + 8 * hidden),
    )


def _patch_activations(hidden: int, mlp: int, patch_size: int) -> int:
    return 4 * mlp + 12 * hidden + 12 * patch_size**2


GEMMA3_TOWER = VisionTower(
    describe=_describe_gemma3, sizes=_gemma3_sizes, encoder="transom.runner.encoders.gemma:Gemma3Encoder"
)
GEMMA4_TOWER = VisionTower(
    describe=_describe_gemma4, sizes=_gemma4_sizes, encoder="transom.runner.encoders.gemma:Gemma4Encoder"
)
GEMMA4_UNIFIED_TOWER = VisionTower(
    describe=_describe_gemma4_unified,
    sizes=_gemma4_unified_sizes,
    encoder="transom.runner.encoders.gemma:Gemma4UnifiedEncoder",
)
