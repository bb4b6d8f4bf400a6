"""Turns images into the rows that replace their tokens' embeddings."""

import functools
import itertools
import logging
from collections import OrderedDict
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from transom.errors import GenerationError
from transom.loading.checkpoint import Checkpoint
from transom.loading.tensors import TensorSource
from transom.media.pausing import Pausable
from transom.media.vision import describe_vision
from transom.options import EngineOptions
from transom.request import Image
from transom.sizing.tower import KEPT_BYTES

if TYPE_CHECKING:
    from transom.media.encoders import Encoder

logger = logging.getLogger(__name__)


class Tower:
    def __init__(self, encoder: "Encoder", device: torch.device, dtype: torch.dtype) -> None:
        self._encoder, self._device, self._dtype = encoder, device, dtype
        self._results: OrderedDict[bytes, Tensor] = OrderedDict()
        self._job: tuple[bytes, Pausable] | None = None
        self.nbytes = sum(tensor.nbytes for tensor in itertools.chain(encoder.parameters(), encoder.buffers()))

    def work_on(self, image: Image, seconds: float) -> Tensor | None:
        """`[image.length, hidden size]`, or None if about `seconds` more were not enough. Callers share the rows.

        Starting on another image abandons the one in progress.
        """
        if image.digest in self._results:
            self._results.move_to_end(image.digest)
            return self._results[image.digest]
        if self._job is None or self._job[0] != image.digest:
            self._end_job()
            self._job = image.digest, Pausable(functools.partial(self._encode, image))
        try:
            rows = self._job[1].advance(seconds)
        except Exception as error:
            self._end_job()
            logger.exception("The vision tower failed.")
            raise GenerationError(f"The vision tower failed on an image: {str(error)[:200]}") from None
        if rows is not None:
            self._end_job()
            self._results[image.digest] = rows
            while sum(kept.nbytes for kept in self._results.values()) > KEPT_BYTES:
                self._results.popitem(last=False)
        return rows

    def _end_job(self) -> None:
        if self._job is not None:
            self._job[1].close()
            self._job = None

    def _encode(self, image: Image) -> Tensor:
        inputs = {name: torch.tensor(array, device=self._device) for name, array in image.inputs.items()}
        pixels = (inputs["pixels"].view(-1, 3) * inputs["scale"] + inputs["shift"]).view_as(inputs["pixels"])
        rows: Tensor = self._encoder(pixels, inputs.get("positions")).to(self._dtype)
        if len(rows) != image.length:
            raise ValueError(f"it gave {len(rows)} rows for {image.length} tokens.")
        return rows


def largest_image_tokens(checkpoint: Checkpoint, options: EngineOptions) -> int:
    """0 for a model that takes no images."""
    vision = describe_vision(checkpoint, options)
    return vision.most_tokens if vision else 0


def load_tower(
    checkpoint: Checkpoint,
    options: EngineOptions,
    source: TensorSource | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Tower | None:
    """`dtype` is that of the activations. With no source, the weights are random."""
    if not largest_image_tokens(checkpoint, options):
        return None
    from transom.media.weights import load_encoder

    encoder = load_encoder(checkpoint.config, None if source is None else source.media_tensors(), device, dtype)
    return Tower(encoder, device, dtype)
