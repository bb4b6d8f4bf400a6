"""Gemma 4 12B's image processor. transformers' own needs torchvision; this gives the same bytes without it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Resampling
from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma4

from transom.errors import StartupError

_MODES = {Resampling.BICUBIC: "bicubic", Resampling.BILINEAR: "bilinear"}


class UnifiedImageProcessor(gemma4.Gemma4ImageProcessorPil):  # type: ignore[misc]
    """12B merges each square of patches into one, which is the other sizes' processing with larger patches."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        if self.resample not in _MODES:
            raise StartupError(f"The image processor's resample is {self.resample}; set it to 2 or 3.")

    def _preprocess(self, images: Any, *, patch_size: int, pooling_kernel_size: int, **settings: Any) -> Any:
        merged_size = patch_size * pooling_kernel_size
        return super()._preprocess(images, patch_size=merged_size, pooling_kernel_size=1, **settings)

    def aspect_ratio_preserving_resize(
        self, image: NDArray[np.uint8], patch_size: int, max_patches: int, pooling_kernel_size: int, resample: int
    ) -> NDArray[np.uint8]:
        """Resizes with the torch function that torchvision calls, since Pillow rounds differently."""
        _, height, width = image.shape
        size = gemma4.get_aspect_ratio_preserving_size(
            height=height,
            width=width,
            patch_size=patch_size,
            max_patches=max_patches,
            pooling_kernel_size=pooling_kernel_size,
        )
        mode = _MODES[Resampling(resample)]
        resized = torch.nn.functional.interpolate(torch.tensor(image)[None], size, mode=mode, antialias=True)
        pixels: NDArray[np.uint8] = resized[0].numpy()
        return pixels
