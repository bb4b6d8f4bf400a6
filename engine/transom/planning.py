"""What a model's cache costs at each context length, from the allocator's own layout."""

from dataclasses import dataclass

from transom.cache.layout import CacheLayout
from transom.models.spec import ModelSizes
from transom_kernels.geometry import ceil_div


@dataclass(frozen=True)
class ContextPlan:
    """For one sequence. "Uniform" is as if every layer were global; a cut is uniform over hybrid."""

    context: int
    hybrid_bytes: int
    uniform_bytes: int
    max_sequences: int
    uniform_max_sequences: int
    prefill_attention_cut: float
    decode_attention_cut: float


def plan_context(model: ModelSizes, layout: CacheLayout, context: int, cache_bytes: int) -> ContextPlan:
    pages = layout.pages_for(context) + ceil_div(model.state_bytes, layout.page_bytes)
    uniform_bytes = context * layout.uniform_token_bytes + model.state_bytes
    reaches = [min(context, layer.window or context) for layer in model.layers]

    def pairs(reach: int) -> int:
        return reach * (reach + 1) // 2 + (context - reach) * reach

    return ContextPlan(
        context,
        pages * layout.page_bytes,
        uniform_bytes,
        cache_bytes // layout.page_bytes // pages,
        cache_bytes // uniform_bytes,
        len(reaches) * pairs(context) / sum(map(pairs, reaches)),
        len(reaches) * context / sum(reaches),
    )
