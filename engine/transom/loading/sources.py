"""Chooses the reader for a checkpoint's weights."""

from transom.errors import StartupError
from transom.loading.checkpoint import Checkpoint
from transom.loading.files import ADAPTER_WEIGHTS
from transom.loading.lora.merging import with_adapter
from transom.loading.safetensors.quantisation import read_quantisation
from transom.loading.safetensors.source import safetensors_source
from transom.loading.stored import StoredSource
from transom.loading.tensors import TensorSource


def open_source(checkpoint: Checkpoint) -> TensorSource:
    if (adapter := checkpoint.adapter) is None:
        return _base_source(checkpoint)
    if adapter.repo:
        from transom.loading import hub

        hub.complete(adapter.repo, adapter.folder, [ADAPTER_WEIGHTS])
    if not (adapter.folder / ADAPTER_WEIGHTS).exists():
        raise StartupError(f"{adapter.folder} has no {ADAPTER_WEIGHTS}, and pickles are never loaded; convert it.")
    return with_adapter(_base_source(checkpoint), adapter, checkpoint.spec)


def _base_source(checkpoint: Checkpoint) -> StoredSource:
    if checkpoint.weights is None:
        raise StartupError(
            "A built-in shape or a bare config has no weights; give a checkpoint, or --load-format dummy."
        )
    if checkpoint.weights.is_file():
        from transom.loading.gguf.source import gguf_source

        return gguf_source(checkpoint.weights, checkpoint.spec)
    if checkpoint.repo:
        from transom.loading import hub

        hub.download_weights(checkpoint.repo, checkpoint.weights)
    return safetensors_source(checkpoint.weights, checkpoint.family, read_quantisation(checkpoint.config))
