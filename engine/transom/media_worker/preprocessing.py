"""Runs transformers' image processor, and keeps its result small. It imports torch, so only a worker loads it."""

import hashlib
import pkgutil
from typing import Any

import numpy as np
import PIL.Image

from transom.models.vision import Vision
from transom.protocol.request import Span
from transom.system.broken_torchvision import hide_broken_torchvision


class Preprocessor:
    """Turns photos into spans, and keeps nothing of them.

    Pixels stay bytes, a quarter of the size, and travel with the scale and shift that the tower applies to them.
    """

    def __init__(self, vision: Vision) -> None:
        self._tokens = vision.most_tokens
        hide_broken_torchvision()
        processor = pkgutil.resolve_name(vision.processor).from_dict(dict(vision.settings))
        self._processor = processor
        mean = processor.image_mean if processor.do_normalize else 0.0
        std = processor.image_std if processor.do_normalize else 1.0
        scale = (processor.rescale_factor if processor.do_rescale else 1.0) / np.broadcast_to(std, 3)
        shift = -np.broadcast_to(mean, 3) / std
        self._levels = {"scale": scale.astype(np.float32), "shift": shift.astype(np.float32)}

    def views(self, photo: PIL.Image.Image) -> tuple[Span, ...]:
        """The whole photo, then any crops. None has its place in a prompt yet."""
        made = self._processor(photo, do_resize=True, do_rescale=False, do_normalize=False)
        if "image_position_ids" not in made:
            return tuple(self._view(self._tokens, pixels=np.moveaxis(view, 0, -1)) for view in made["pixel_values"])
        patches = np.asarray(made["pixel_values"][0])
        positions = np.asarray(made["image_position_ids"][0])
        real = positions[:, 0] >= 0  # padding only costs time
        length = int(made["num_soft_tokens_per_image"][0])
        return (self._view(length, pixels=patches[real], positions=positions[real]),)

    def _view(self, length: int, **arrays: Any) -> Span:
        inputs = {name: np.ascontiguousarray(array) for name, array in (arrays | self._levels).items()}
        digest = hashlib.sha256()
        for name, array in inputs.items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            digest.update(array.data)
        return Span(length=length, digest=digest.digest(), encoder_inputs=inputs)
