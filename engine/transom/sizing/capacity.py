"""Decides the engine's capacity from the model, the options and free memory."""

import logging
from dataclasses import replace

from transom.description.cache_layout import CacheLayout
from transom.description.capacity import Capacity
from transom.description.devices import DeviceProfile
from transom.description.shard import Shard
from transom.description.spec import ModelSizes
from transom.errors import StartupError
from transom.options import EngineOptions
from transom.sizing.footprint import Footprint, step_tokens
from transom.system.units import format_size

logger = logging.getLogger(__name__)

DRAFTER_EXTRA_REACH = 2  # a drafter sees one key more than the window, and the newest token is not among them


def usable_bytes(options: EngineOptions, profile: DeviceProfile, *, free: int, total: int = 0, held: int = 0) -> int:
    """What one rank may still take. A GPU's `total`, and what the rank has `held` of it, bound that too."""
    if profile.is_host:
        return free // options.tensor_parallel_size
    return min(free, int(total * options.gpu_memory_utilization) - held)


def check_fit(footprint: Footprint, options: EngineOptions, profile: DeviceProfile, usable: int) -> None:
    """Refuses a model whose weights and steps need more than a rank can use."""
    needed = footprint.weight_bytes + footprint.working_bytes
    if needed > usable:
        smaller = "--dtype bfloat16" if options.dtype == "float32" else "quantised weights"
        raise StartupError(
            f"This model needs {format_size(needed)} but the {profile.name} has {format_size(usable)} free; "
            f"use a smaller model, or {smaller}."
        )


def empty_capacity(sizes: ModelSizes, options: EngineOptions, profile: DeviceProfile) -> Capacity:
    """The layout and the limits that follow from the options, with no pages and no room for images yet."""
    if options.max_model_len and options.max_model_len > sizes.trained_length:
        raise StartupError(
            f"--max-model-len {options.max_model_len} is past the {sizes.trained_length} tokens that this model was "
            "trained for; lower it."
        )
    if sizes.layers[0].shares_cache:
        raise StartupError("This is a drafter, with no cache of its own; give it as --spec-model beside its target.")
    layers = Shard(0, options.tensor_parallel_size).layers(sizes.layers)
    budget = step_tokens(options, profile)
    extra_reach = DRAFTER_EXTRA_REACH if options.spec_model else 0
    return Capacity(
        layout=CacheLayout(layers, options.cache_itemsize, extra_reach=extra_reach, state_bytes=sizes.state_bytes),
        pages=0,
        max_model_len=options.max_model_len or sizes.trained_length,
        max_sequences=min(options.max_num_seqs, budget),
        max_step_tokens=budget,
    )


def cache_room(layout: CacheLayout, left: int, working: int) -> int:
    """The largest cache that fits in the memory `left` beside the weights, of which steps take `working`."""
    return max(0, left - working - layout.page_bytes)  # padding rows write to a spare page


def chosen_cache_bytes(options: EngineOptions, profile: DeviceProfile, left: int, room: int) -> int:
    """The size that was asked for, if there is room for it; otherwise the device's share of the memory left."""
    asked = options.kv_cache_memory_bytes
    if asked is None:
        return min(room, int(max(0, left) * profile.cache_share))
    if asked > room:
        raise StartupError(f"Only {format_size(room)} is left beside the model; lower --kv-cache-memory-bytes.")
    return asked


def filled_capacity(empty: Capacity, cache_bytes: int) -> Capacity:
    """The capacity with a cache of this size, and a context limit that one sequence can reach in it."""
    layout = empty.layout
    pages = cache_bytes // layout.page_bytes
    longest = layout.longest_sequence(pages, empty.max_model_len)
    if not longest:
        least = format_size(layout.pages_for(1) * layout.page_bytes)
        raise StartupError(
            f"A cache of {format_size(cache_bytes)} holds no token; set --kv-cache-memory-bytes above {least}."
        )
    if longest < empty.max_model_len:
        logger.warning("The cache holds one sequence of %d tokens at most, so that is the context limit", longest)
    return replace(empty, pages=pages, max_model_len=longest)
