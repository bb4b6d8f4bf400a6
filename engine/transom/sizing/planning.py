"""What `serve` would hold with the same options, from the code that sizes it."""

from dataclasses import dataclass, replace

from transom.description.capacity import Capacity
from transom.description.devices import DeviceProfile, profile_of
from transom.description.spec import ModelSizes
from transom.loading.checkpoint import checkpoint_at, locate
from transom.options import EngineOptions
from transom.sizing.capacity import cache_room, chosen_cache_bytes, empty_capacity, usable_bytes
from transom.sizing.footprint import Footprint, footprint_of, outline_footprint
from transom.sizing.outline import sizes_and_obstacle
from transom.sizing.published_formats import published_codings

_DEFAULT_CACHE_BYTES = 40 << 30


@dataclass(frozen=True, kw_only=True)
class ContextPlan:
    """One sequence on one rank. "Uniform" is as if every layer were global; a cut is uniform over hybrid."""

    context: int
    hybrid_bytes: int
    uniform_bytes: int
    max_sequences: int
    uniform_max_sequences: int
    prefill_attention_cut: float
    decode_attention_cut: float


@dataclass(frozen=True, kw_only=True)
class ServerPlan:
    """How one rank's memory would be divided."""

    sizes: ModelSizes
    obstacle: str | None  # why the model cannot be served
    profile: DeviceProfile
    footprint: Footprint
    capacity: Capacity  # its context limit is the one asked for, whether or not the cache holds that much
    cache_bytes: int
    largest_cache_bytes: int | None  # that `serve` would accept, where the memory is known

    @property
    def longest_context(self) -> int:
        """The context limit that `serve` would set; 0 if it would not start."""
        return self.capacity.layout.longest_sequence(self.capacity.pages, self.capacity.max_model_len)

    def at(self, context: int) -> ContextPlan:
        layout = self.capacity.layout
        pages = layout.pages_for(context)
        uniform_bytes = layout.uniform_bytes(context)
        reaches = [min(context, layer.window or context) for layer in self.sizes.layers]

        def pairs(reach: int) -> int:
            return reach * (reach + 1) // 2 + (context - reach) * reach

        return ContextPlan(
            context=context,
            hybrid_bytes=pages * layout.page_bytes,
            uniform_bytes=uniform_bytes,
            max_sequences=self.capacity.sequences_at_once(pages),
            uniform_max_sequences=min(self.cache_bytes // uniform_bytes, self.capacity.max_sequences),
            prefill_attention_cut=len(reaches) * pairs(context) / sum(map(pairs, reaches)),
            decode_attention_cut=len(reaches) * context / sum(reaches),
        )


def plan_server(model: str, options: EngineOptions, *, memory: int | None, weight_format: str | None) -> ServerPlan:
    """Plans for `memory` on each GPU, or free on a CPU's machine. With no `memory`, the cache's size is a given."""
    profile = profile_of(options.device)
    located = locate(model, options.revision, options.lora_base_model)
    sizes, obstacle = sizes_and_obstacle(located.config)
    empty = empty_capacity(sizes, options, profile)
    codings = published_codings(weight_format, sizes) if weight_format else None
    if obstacle:
        footprint = outline_footprint(sizes, options, profile, codings)
    else:
        footprint = footprint_of(checkpoint_at(located), options, profile, codings)

    if memory is None:
        room = None
        cache_bytes = _DEFAULT_CACHE_BYTES if options.kv_cache_memory_bytes is None else options.kv_cache_memory_bytes
    else:
        left = _usable_at_start(memory, options, profile) - footprint.weight_bytes
        room = cache_room(empty.layout, left, footprint.working_bytes)
        cache_bytes = chosen_cache_bytes(options, profile, left, room)
    return ServerPlan(
        sizes=sizes,
        obstacle=obstacle,
        profile=profile,
        footprint=footprint,
        capacity=replace(empty, pages=cache_bytes // empty.layout.page_bytes),
        cache_bytes=cache_bytes,
        largest_cache_bytes=room,
    )


def _usable_at_start(memory: int, options: EngineOptions, profile: DeviceProfile) -> int:
    ranks_on_it = options.tensor_parallel_size if profile.is_host else 1
    return usable_bytes(options, profile, free=memory - ranks_on_it * profile.runtime_bytes, total=memory)
