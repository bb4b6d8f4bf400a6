"""One rank's weights and cache on its device. Each call on the leader's is made on the other ranks' too."""

import bisect
from collections.abc import Callable

import torch
from torch import Tensor

from transom.distributed.shard import Shard
from transom.loading.checkpoint import Checkpoint
from transom.loading.codings import unquantised
from transom.loading.saved_codings import saved_codings
from transom.loading.sources import open_source
from transom.loading.weights import Weights
from transom.models.registry import FAMILIES
from transom.options import EngineOptions
from transom.runner.batch import Batch, BatchBuilder, Placed
from transom.runner.device import Memory, cache_dtype, measure_memory
from transom.runner.inputs import StepInputs, idle_inputs
from transom.runner.replay import Replayer
from transom.sizing.capacity import Capacity
from transom_kernels.geometry import ceil_div
from transom_kernels.paging import LayerPages
from transom_kernels.reference.backend import Backend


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
        self.batch: Batch | None = None  # the latest that was not replayed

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
                self.last_owners[layer.table] = LayerPages(self._arena, offset, place.page_tokens, layer.kv)
            pages.append(self.last_owners[layer.table])
        self._batches = BatchBuilder(layers, pages, self.backend)
        widths = {
            "local": layout.table_slots(max(capacity.max_step_tokens, capacity.largest_image)),
            "global": ceil_div(capacity.max_model_len, layout.page_tokens["global"]),
        }
        self._widths = {kind: widths[kind] for kind in layout.kinds}
        sizes = [] if self._options.enforce_eager else list(self.backend.replay_sizes)
        if self.backend.asynchronous and self._options.spec_method in ("auto", "none"):  # each sequence has one row
            del sizes[bisect.bisect_left(sizes, capacity.max_sequences) + 1 :]
        self.replayer = Replayer(self.backend, self._batches, sizes, self._widths, self._spare_page)

    def copy_page(self, source: int, target: int) -> None:
        self._shard.order("copy_page", source, target)
        self._arena[target] = self._arena[source]

    def rehearse(self, run_lengths: list[int], replayable: bool = False) -> Tensor:
        """Run a step of this shape that belongs to no request."""
        return self.forward(idle_inputs(run_lengths, self._widths, self._spare_page, replayable))

    @torch.inference_mode()
    def forward(self, inputs: StepInputs, fill_tokens: Callable[[Tensor], object] | None = None) -> Tensor:
        """The hidden state of each row that needs logits. `fill_tokens` writes those that the host lacks."""
        self._shard.order("forward", inputs)
        replayed = self.replayer.place(inputs)
        placed = replayed or self._batches.place(inputs)
        if fill_tokens:
            fill_tokens(placed.tokens)
        self._shard.from_leader(placed.tokens)

        def run(placed: Placed) -> Tensor:
            self.batch = self._batches.batch(placed)
            stream = self.decoder.embed(placed.tokens)
            for row, embeddings in inputs.images:
                stream[row : row + len(embeddings)].copy_(embeddings, non_blocking=True)
            return self.decoder(stream, self.batch)

        return self.replayer.run(replayed, run)[: len(inputs.tokens)] if replayed else run(placed)

    @torch.inference_mode()
    def follow_logits(self, rows: int) -> None:
        dtype, device = self.backend.activation_dtype, self.backend.device
        self.decoder.output.linear(torch.empty(rows, self.spec.hidden_size, dtype=dtype, device=device))
