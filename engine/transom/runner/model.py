"""One rank's weights and cache on its device."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from transom.description.capacity import Capacity
from transom.description.shard import Shard
from transom.loading.checkpoint import Checkpoint
from transom.loading.codings import unquantised
from transom.loading.loader import WeightLoader
from transom.loading.saved_codings import saved_codings
from transom.loading.sources import open_source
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


@dataclass(frozen=True, kw_only=True)
class DeviceCache:
    """The arena of one capacity, and all that points into it."""

    arena: Tensor  # [pages and the spare one, elements]
    pages: dict[str, LayerPages]  # by kind of cache, those of the last layer that owns one
    layer_pages: list[LayerPages]
    table_widths: dict[str, int]
    spare_page: int  # where rows that belong to no request write
    replayer: Replayer


class Model:
    """One rank's part of a model, which runs forward passes. It changes only its cache.

    The leader repeats each call on the other ranks.
    """

    def __init__(
        self, checkpoint: Checkpoint, options: EngineOptions, backend: Backend, shard: Shard, capacity: Capacity
    ) -> None:
        """How large a cache fits is known only once the weights are in, so `capacity` usually has no pages."""
        self.backend = backend
        self.spec = checkpoint.spec
        self._shard = shard
        self._options = options
        dummy = options.load_format == "dummy"
        self.source = None if dummy else open_source(checkpoint)
        dummy_codings = saved_codings(checkpoint) if dummy else unquantised
        self.weights = WeightLoader(self.source, self.spec, backend, shard, options.quantization, dummy_codings)
        self.decoder = checkpoint.family.build(self.spec, self.weights)
        self.weights.finish()
        self._layers = shard.layers(self.spec.layers)
        self._batches = BatchBuilder(self._layers, backend)
        self.cache = self._new_cache(capacity)

    @property
    def layers_run(self) -> int:
        """A count that rises during a step that is not replayed, however slow."""
        return self._batches.layers_run

    def memory(self) -> Memory:
        self._shard.repeat_on_followers("memory")
        return measure_memory(self.backend, self._options)

    def replace_cache(self, capacity: Capacity) -> None:
        """Drops all that is cached, and every recording."""
        self._shard.repeat_on_followers("replace_cache", capacity)
        self.cache = self._new_cache(capacity)

    def copy_page(self, source: int, target: int) -> None:
        self._shard.repeat_on_followers("copy_page", source, target)
        self.cache.arena[target] = self.cache.arena[source]

    def rehearse(self, run_lengths: list[int], replayable: bool = False) -> Tensor:
        """Run a step of this shape that belongs to no request."""
        return self.forward(idle_inputs(run_lengths, self.cache.table_widths, self.cache.spare_page, replayable)).hidden

    @torch.inference_mode()
    def forward(self, inputs: StepInputs, fill_tokens: Callable[[Tensor], object] | None = None) -> ForwardOutput:
        """Run one step. `fill_tokens` writes, on the device, the tokens that the host lacks."""
        self._shard.repeat_on_followers("forward", inputs)
        replayer = self.cache.replayer
        replayed = replayer.upload(inputs)
        uploaded = replayed or self._batches.upload(inputs)
        if fill_tokens:
            fill_tokens(uploaded.tokens)
        self._shard.from_leader(uploaded.tokens)

        def run(on_device: DeviceInputs) -> Tensor:
            stream = self.decoder.embed(on_device.tokens)
            for first_row, embeddings in inputs.encoded:
                stream[first_row : first_row + len(embeddings)].copy_(embeddings, non_blocking=True)
            return self.decoder(stream, self._batches.batch(on_device, self.cache.layer_pages))

        hidden = replayer.run(replayed, run)[: len(inputs.tokens)] if replayed else run(uploaded)
        return ForwardOutput(hidden, uploaded.not_finite)

    @torch.inference_mode()
    def follow_logits(self, rows: int) -> None:
        """A follower's part in the leader's product with a head that is split across ranks."""
        backend = self.backend
        hidden = torch.empty(rows, self.spec.hidden_size, dtype=backend.activation_dtype, device=backend.device)
        self.decoder.output.linear(hidden)

    def _new_cache(self, capacity: Capacity) -> DeviceCache:
        layout = capacity.layout
        spare_page = capacity.pages
        page_elements = layout.page_bytes // layout.itemsize
        arena = self.backend.arena(capacity.pages + 1, page_elements, cache_dtype(self.backend, self._options))
        pages: dict[str, LayerPages] = {}
        layer_pages = []
        for layer, place in zip(self._layers, layout.layers, strict=True):
            if not layer.shares_cache:
                offset = place.offset // layout.itemsize
                pages[layer.cache.name] = LayerPages(arena, offset, place.page_tokens, layer.kv)
            layer_pages.append(pages[layer.cache.name])
        widths = layout.table_widths(capacity.largest_chunk, capacity.max_model_len)
        return DeviceCache(
            arena=arena,
            pages=pages,
            layer_pages=layer_pages,
            table_widths=widths,
            spare_page=spare_page,
            replayer=Replayer(self.backend, self._batches, self._replay_sizes(capacity), widths, spare_page),
        )

    def _replay_sizes(self, capacity: Capacity) -> list[int]:
        if self._options.enforce_eager:
            return []
        sizes = list(self.backend.replay_sizes)
        one_row_each = self.backend.asynchronous and self._options.spec_method in ("auto", "none")
        if one_row_each:  # so no step needs a size past the first that holds every sequence
            return sizes[: bisect.bisect_left(sizes, capacity.max_sequences) + 1]
        return sizes
