"""The memory of a vision tower, from its config."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from transom.models.config import Config

KEPT_BYTES = 64 * 2**20  # of results; a 27B model's image takes 5 MiB


class TowerSizes(NamedTuple):
    """Counts of numbers in a tower and its projector, norms and biases aside."""

    block_parameters: int  # which stay as narrow as they were saved
    other_parameters: int
    largest_tensor: int
    activations: int  # a bound on how many are alive at once

    def weight_bytes(self, saved_itemsize: int, activation_itemsize: int) -> int:
        block_itemsize = min(saved_itemsize, activation_itemsize)
        return self.block_parameters * block_itemsize + self.other_parameters * activation_itemsize

    @property
    def working_bytes(self) -> int:
        """One image's activations, a matrix widened for its product, and the results that are kept."""
        return 4 * (self.activations + self.largest_tensor) + KEPT_BYTES


def tower_sizes(config: Mapping[str, Any], text_width: int, image_tokens: int) -> TowerSizes:
    """The sizes for a model that takes images. Defaults are transformers'."""
    describe = {"gemma3": _gemma3, "gemma4": _gemma4, "gemma4_unified": _gemma4_unified}[config["model_type"]]
    return describe(Config(config["vision_config"]), text_width, image_tokens)


def _gemma3(tower: Config, text_width: int, image_tokens: int) -> TowerSizes:
    hidden = tower.count("hidden_size", 768)
    mlp = tower.count("intermediate_size", 3072)
    patch_size = tower.count("patch_size", 16)
    patches = (tower.count("image_size", 224) // patch_size) ** 2
    block = hidden * (4 * hidden + 2 * mlp)
    others = [hidden * 3 * patch_size**2, hidden * patches, hidden * text_width]
    pooling_head = block if tower.flag("vision_use_head", True) else 0
    position_ids = 2 * patches  # each is as wide as two floats
    return TowerSizes(
        block_parameters=tower.count("num_hidden_layers", 12) * block,
        other_parameters=sum(others) + pooling_head + position_ids,
        largest_tensor=max(hidden * mlp, *others),
        activations=patches * _patch_activations(hidden, mlp, patch_size),
    )


def _gemma4(tower: Config, text_width: int, image_tokens: int) -> TowerSizes:
    hidden = tower.count("hidden_size", 768)
    mlp = tower.count("intermediate_size", 3072)
    patch_size = tower.count("patch_size", 16)
    patches = image_tokens * tower.count("pooling_kernel_size", 3) ** 2
    heads = tower.count("num_attention_heads", 12) + tower.count("num_key_value_heads", 12)
    block = hidden * (2 * heads * tower.count("head_dim", 64) + 3 * mlp)
    positions = 2 * tower.count("position_embedding_size", 10_240)
    others = [hidden * 3 * patch_size**2, hidden * positions, hidden * text_width]
    pooling = 4 * patches * image_tokens  # it is a product with one-hots
    return TowerSizes(
        block_parameters=tower.count("num_hidden_layers", 16) * block,
        other_parameters=sum(others),
        largest_tensor=max(hidden * mlp, *others),
        activations=patches * _patch_activations(hidden, mlp, patch_size) + pooling,
    )


def _gemma4_unified(tower: Config, text_width: int, image_tokens: int) -> TowerSizes:
    hidden = tower.count("mm_embed_dim", 3840)
    patch_values = 3 * (tower.count("patch_size", 16) * tower.count("pooling_kernel_size", 3)) ** 2
    positions = 2 * tower.count("mm_posemb_size", 1120)
    others = [hidden * patch_values, hidden * positions, tower.count("output_proj_dims", 3840) * text_width]
    return TowerSizes(
        block_parameters=0,
        other_parameters=sum(others),
        largest_tensor=max(others),
        activations=image_tokens * (4 * patch_values + 8 * hidden),
    )


def _patch_activations(hidden: int, mlp: int, patch_size: int) -> int:
    return 4 * mlp + 12 * hidden + 12 * patch_size**2
