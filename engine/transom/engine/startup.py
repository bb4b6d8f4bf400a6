"""Loads everything that the engine runs on, and sizes the cache from the memory that is left."""

import logging
from array import array
from dataclasses import replace

import numpy as np
import torch

from transom.description.capacity import Capacity
from transom.description.devices import profile_of
from transom.description.shard import Shard
from transom.engine.speculation.drafting import open_drafting
from transom.loading.checkpoint import Checkpoint
from transom.options import EngineOptions
from transom.protocol.request import Decoding, Generate, Request
from transom.protocol.status import EngineInfo
from transom.runner.device import Memory, choose_backend, measure_memory
from transom.runner.encoders.tower import load_tower
from transom.runner.model import Model
from transom.runner.runner import Runner
from transom.runner.sampling import SamplingBuilder
from transom.scheduling.sequence import SequenceState
from transom.sizing.capacity import cache_room, check_fit, chosen_cache_bytes, empty_capacity, filled_capacity
from transom.sizing.footprint import footprint_of
from transom.system.units import format_size
from transom_kernels.geometry import ceil_div

logger = logging.getLogger(__name__)


class LoadedModel:
    """The model, its tower and drafter, and its cache, ready for steps. It only holds them."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        backend = choose_backend(options)
        profile = profile_of(backend.device.type)
        empty = empty_capacity(checkpoint.spec, options, profile)
        footprint = footprint_of(checkpoint, options, profile)
        check_fit(footprint, options, profile, measure_memory(backend, options).free)  # before any weights download
        empty = replace(empty, largest_span=footprint.largest_span)
        self.followers = None
        if options.tensor_parallel_size > 1:
            from transom.runner.distributed.followers import Followers

            self.followers = Followers(checkpoint, options, backend, empty)
        shard = self.followers.shard if self.followers else Shard()
        model = Model(checkpoint, options, backend, shard, empty)
        self.model = model
        if self.followers:
            self.followers.connect()
        self.runner = Runner(model)
        self.tower = load_tower(checkpoint, options, model.source, backend.device, backend.activation_dtype)
        self.drafting = open_drafting(model, options)

        step_bytes = self.measure_steps(empty) if profile.measures_steps else footprint.step_bytes
        left = self._memory().free
        room = cache_room(empty.layout, left, step_bytes + footprint.tower_working_bytes)
        capacity = filled_capacity(empty, chosen_cache_bytes(options, profile, left, room))
        model.replace_cache(capacity)
        if backend.recordings_kept is None:
            for size in reversed(model.cache.replayer.sizes):  # largest first, so that the rest fit in its memory
                model.rehearse([1] * size, replayable=True)

        weight_bytes = model.weights.nbytes + self.runner.head.extra_bytes + self.drafting.nbytes
        if self.tower:
            weight_bytes += self.tower.nbytes
        self.info = EngineInfo(capacity, model.weights.vocab_size, weight_bytes)
        logger.info(
            "%s on %s in %s: weights %s, cache %s, up to %d sequences\n%s",
            checkpoint.spec.family,
            profile.name,
            str(backend.dtype).removeprefix("torch."),
            format_size(weight_bytes),
            format_size(capacity.pages * capacity.layout.page_bytes),
            capacity.max_sequences,
            capacity.table(),
        )

    @torch.inference_mode()
    def measure_steps(self, empty: Capacity) -> int:
        """The most memory that steps take, found by running the largest ones. Recordings keep memory of their own."""
        model = self.model
        rows = empty.max_step_tokens + empty.largest_span
        self._memory()  # resets the peak
        model.rehearse([1] * max(model.cache.replayer.sizes, default=1))
        recordings = self._memory().peak
        runs = [1] * (empty.max_sequences - 1) + [rows - empty.max_sequences + 1]
        hidden = model.rehearse(runs)[: self.runner.head_rows]
        decoding = Decoding(top_k=model.weights.vocab_size - 1, top_p=0.5, logprobs=20)
        request = Request(0, array("i", [0]), Generate(1, decoding))
        mask = np.full(ceil_div(model.weights.vocab_size, 32), 0xFFFFFFFF, np.uint32)
        sampled = SamplingBuilder().rows(SequenceState(request, request.prompt), drafts=[], masks=[mask])
        self.runner.sample_rows(sampled * len(hidden), hidden)
        del hidden
        return recordings + self._memory().peak

    def _memory(self) -> Memory:
        """The least free memory of any rank, and the highest peak."""
        each = [self.model.memory(), *(self.followers.answers() if self.followers else ())]
        return Memory(min(memory.free for memory in each), max(memory.peak for memory in each))
