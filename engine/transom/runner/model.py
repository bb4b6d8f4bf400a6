"""One rank's weights and cache on its device. Each call on the leader's is made on the other ranks' too."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from transom.description.capacity import Capacity
from transom.description.shard import Shard
from transom.loading.checkpoint import Checkpoint
from transom.loading.codings import unquantised
from transom.loading.saved_codings import saved_codings
from transom.loading.sources import open_source
from transom.loading.weights import Weights
from transom.models.registry import FAMILIES
from transom.options import EngineOptions
from transom.runner.batch import BatchBuilder, DeviceInputs
from transom.runner.device import Memory, cache_dtype, measure_memory
from transom.runner.inputs import StepInputs, idle_inputs
from transom.runner.replay import Replayer
from transom_kernels.backend import Backend
from transom_kernels.paging import LayerPages


class ForwardOutput(NamedTuple):
    hidden: Tensor  # [output rows, hidden size]
    not_finite: Tensor | None  # a flag for each row of the step; None if every row is sampled from, which shows it


class Model:
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, backend: Backend, shard: Shard) -> None:
        self.backend = backend
        self.spec = checkpoint.spec
        self._shard = shard
        self._options = options
        dummy = options.load_format == "dummy"
        self.source = None if dummy else open_source(checkpoint)
        dummy_codings = saved_codings(checkpoint) if dummy else unquantised
        self.weights = Weights(self.source, self.spec, backend, shard, options.quantization, dummy_codings)
        self.decoder = FAMILIES[self.spec.family].build(self.spec, self.weights)
        self.weights.finish()

    @property
    def layers_run(self) -> int:
        """Rises during a step that is not replayed, however slow."""
        return self._batches.layers_run

    def memory(self) -> Memory:
        self._shard.order("memory")
        return measure_memory(self.backend, self._options)

    def allocate(self, capacity: Capacity) -> None:
        self._shard.order("allocate", capacity)
        layout, layers = capacity.layout, self._shard.layers(self.spec.layers)
        self._spare_page = capacity.pages
        self._arena = self.backend.arena(
            capacity.pages + 1, layout.page_bytes // layout.itemsize, cache_dtype(self.backend, self._options)
        )
        self.last_owners: dict[str, LayerPages] = {}  # by kind
        pages = []
        for layer, place in zip(layers, layout.layers, strict=True):
            if not layer.shares_cache:
                offset = place.offset // layout.itemsize
                self.last_owners[layer.cache.name] = LayerPages(self._arena, offset, place.page_tokens, layer.kv)
            pages.append(self.last_owners[layer.cache.name])
        self._batches = BatchBuilder(layers, pages, self.backend)
        self._widths = layout.table_widths(capacity.largest_chunk, capacity.max_model_len)
        sizes = [] if self._options.enforce_eager else list(self.backend.replay_sizes)
        if self.backend.asynchronous and self._options.spec_method in ("auto", "none"):  # each sequence has one row
            del sizes[bisect.bisect_left(sizes, capacity.max_sequences) + 1 :]
        self.replayer = Replayer(self.backend, self._batches, sizes, self._widths, self._spare_page)

    def copy_page(self, source: int, target: int) -> None:
        self._shard.order("copy_page", source, target)
        self._arena[target] = self._arena[source]

    def rehearse(self, run_lengths: list[int], replayable: bool = False) -> Tensor:
        """Run a step of this shape that belongs to no request."""
        return self.forward(idle_inputs(run_lengths, self._widths, self._spare_page, replayable)).hidden

    @torch.inference_mode()
    def forward(self, inputs: StepInputs, fill_tokens: Callable[[Tensor], object] | None = None) -> ForwardOutput:
        """`fill_tokens` writes those that the host lacks."""
        self._shard.order("forward", inputs)
        replayed = self.replayer.upload(inputs)
        uploaded = replayed or self._batches.upload(inputs)
        if fill_tokens:
            fill_tokens(uploaded.tokens)
        self._shard.from_leader(uploaded.tokens)

        def run(on_device: DeviceInputs) -> Tensor:
            stream = self.decoder.embed(on_device.tokens)
            for first_row, embeddings in inputs.encoded:
                stream[first_row : first_row + len(embeddings)].copy_(embeddings, non_blocking=True)
            return self.decoder(stream, self._batches.batch(on_device))

        hidden = self.replayer.run(replayed, run)[: len(inputs.tokens)] if replayed else run(uploaded)
        return ForwardOutput(hidden, uploaded.not_finite)

    @torch.inference_mode()
    def follow_logits(self, rows: int) -> None:
        dtype, device = self.backend.activation_dtype, self.backend.device
        self.decoder.output.linear(torch.empty(rows, self.spec.hidden_size, dtype=dtype, device=device))
