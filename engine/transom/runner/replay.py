"""Runs a decode step by replaying the one before it on new inputs."""

from collections.abc import Callable

from torch import Tensor

from transom.models.decoder import Decoder
from transom.runner.batch import Batch
from transom_kernels.reference.backend import Backend

_MAX_ROWS = 8  # a recording keeps every activation, and a larger step hardly notices the Python


class Replayer:
    def __init__(self, decoder: Decoder, backend: Backend) -> None:
        self._decoder, self._backend = decoder, backend
        self._recording: tuple[list[Tensor], Callable[[], None], Tensor] | None = None  # inputs, replay, output

    def __call__(self, batch: Batch) -> Tensor:
        """The result is valid until the next call."""
        if not batch.decode_only or len(batch.tokens) > _MAX_ROWS:
            return self._decoder(batch)
        if self._recording:
            inputs, replay, hidden = self._recording
            if all(old.shape == new.shape for old, new in zip(inputs, batch.inputs, strict=True)):
                for old, new in zip(inputs, batch.inputs, strict=True):
                    old.copy_(new)
                replay()
                self._decoder.blocks_run += len(batch.layers)
                return hidden
        hidden, recorded = self._backend.record(lambda: self._decoder(batch))
        self._recording = (batch.inputs, recorded, hidden) if recorded else None
        return hidden
