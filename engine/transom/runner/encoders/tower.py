"""Turns images into the rows that replace their tokens' embeddings."""

import functools
import itertools
import logging
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import Tensor

from transom.errors import GenerationError
from transom.loading.checkpoint import Checkpoint
from transom.loading.tensors import TensorSource
from transom.loading.vision import describe_vision
from transom.options import EngineOptions
from transom.protocol.request import Scope, Span
from transom.runner.encoders.encoder import Encoder
from transom.runner.encoders.pausing import Pausable
from transom.sizing.tower import KEPT_BYTES

logger = logging.getLogger(__name__)

_Key = tuple[Scope, bytes]  # a hit skips the tower, so across scopes it would show who has sent an image


class _Job(NamedTuple):
    key: _Key
    work: Pausable


class Tower:
    """Encodes one image at a time, a little at each call. It changes only that job and its store of results."""

    def __init__(self, encoder: Encoder, device: torch.device, dtype: torch.dtype) -> None:
        self._encoder = encoder
        self._device = device
        self._dtype = dtype
        self._results: OrderedDict[_Key, Tensor] = OrderedDict()
        self._job: _Job | None = None
        self.nbytes = sum(tensor.nbytes for tensor in itertools.chain(encoder.parameters(), encoder.buffers()))

    def work_on(self, image: Span, scope: Scope, seconds: float) -> Tensor | None:
        """`[image.length, hidden size]`, or None if about `seconds` more were not enough. Callers share the rows.

        Starting on another image abandons the one in progress.
        """
        key = (scope, image.digest)
        if key in self._results:
            self._results.move_to_end(key)
            return self._results[key]
        if self._job is None or self._job.key != key:
            self.abandon()
            self._job = _Job(key, Pausable(functools.partial(self._encode, image)))
        try:
            rows = self._job.work.advance(seconds)
        except Exception as error:
            self.abandon()
            logger.exception("The vision tower failed.")
            raise GenerationError(f"The vision tower failed on an image: {str(error)[:200]}") from None
        if rows is not None:
            self.abandon()
            self._results[key] = rows
            while sum(kept.nbytes for kept in self._results.values()) > KEPT_BYTES:
                self._results.popitem(last=False)
        return rows

    def abandon(self) -> None:
        """Drop the image in progress, if there is one."""
        if self._job is not None:
            self._job.work.close()
            self._job = None

    def _encode(self, image: Span) -> Tensor:
        inputs = {
            name: torch.tensor(array, device=self._device) for name, array in (image.encoder_inputs or {}).items()
        }
        pixels = (inputs["pixels"].view(-1, 3) * inputs["scale"] + inputs["shift"]).view_as(inputs["pixels"])
        rows: Tensor = self._encoder(pixels, inputs.get("positions")).to(self._dtype)
        if len(rows) != image.length:
            raise ValueError(f"it gave {len(rows)} rows for {image.length} tokens.")
        return rows


def load_tower(
    checkpoint: Checkpoint,
    options: EngineOptions,
    source: TensorSource | None,
    device: torch.device,
    dtype: torch.dtype,
) -> Tower | None:
    """The tower of a model that takes images. `dtype` is the activations'. With no source, weights are random."""
    if describe_vision(checkpoint, options) is None:
        return None
    from transom.runner.encoders.loading import load_encoder

    encoder = load_encoder(checkpoint, None if source is None else source.media_tensors(), device, dtype)
    return Tower(encoder, device, dtype)
