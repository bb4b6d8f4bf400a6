"""The memory of a vision tower, from its sizes."""

from transom.models.vision import TowerSizes

KEPT_BYTES = 64 * 2**20  # of results; a 27B model's image takes 5 MiB


def tower_weight_bytes(sizes: TowerSizes, *, saved_itemsize: int, activation_itemsize: int) -> int:
    layer_itemsize = min(saved_itemsize, activation_itemsize)
    return sizes.layer_parameters * layer_itemsize + sizes.other_parameters * activation_itemsize


def tower_working_bytes(sizes: TowerSizes) -> int:
    """One image's activations, a matrix widened for its product, and the results that are kept."""
    return 4 * (sizes.activations + sizes.largest_tensor) + KEPT_BYTES
