"""Every size in the cache. The allocator, the kernels, the metrics, the log and `plan` all read them here."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from transom.description.cache_kinds import CacheGroup, CacheKind
from transom.description.spec import LayerSpec
from transom_kernels.geometry import BLOCK_TOKENS, ceil_div

SHARED = "shared"  # how a layer that reads another's cache is reported

_PADDING_ALLOWED = 0.05
# Where steps overlap, a chunk is scheduled before the pages that the last one passed have been released.
_CHUNKS_IN_FLIGHT = 2


@dataclass(frozen=True, kw_only=True)
class LayerPlace:
    """Where one layer lies in the pages of its group."""

    kind: str  # the group's name, or `SHARED`
    window: int  # 0 on a global layer
    token_bytes: int
    page_tokens: int
    offset: int  # in bytes, from the start of a page


class CacheLayout:
    """Gathers layers into a group for each kind of cache, with runs of tokens that fill pages of one size.

    So one pool serves every group. A layout never changes.
    """

    def __init__(self, layers: Sequence[LayerSpec], itemsize: int, extra_reach: int = 0, state_bytes: int = 0) -> None:
        """`extra_reach` keeps that many more tokens than the window. Each sequence also holds `state_bytes`."""
        self.itemsize = itemsize
        self.state_bytes = state_bytes
        owners = [layer for layer in layers if not layer.shares_cache]
        self.uniform_token_bytes = sum(
            layer.kv.heads * (layer.kv.key_width + layer.kv.value_width) * itemsize for layer in owners
        )

        def token_bytes(layer: LayerSpec) -> int:
            return 0 if layer.shares_cache else layer.kv.token_elements(itemsize) * itemsize

        kinds = _widest_kinds(layers)
        sizes = [sum(token_bytes(layer) for layer in owners if layer.cache.name == kind.name) for kind in kinds]
        self.groups = {
            kind.name: CacheGroup(kind=kind.widened(extra_reach), token_bytes=size, page_tokens=run)
            for kind, size, run in zip(kinds, sizes, _matching_runs(sizes), strict=True)
        }

        self.layers: list[LayerPlace] = []
        filled: Counter[str] = Counter()
        for layer in layers:
            name = SHARED if layer.shares_cache else layer.cache.name
            place = LayerPlace(
                kind=name,
                window=layer.cache.window,
                token_bytes=token_bytes(layer),
                page_tokens=0 if layer.shares_cache else self.groups[name].page_tokens,
                offset=filled[name],
            )
            self.layers.append(place)
            filled[name] += place.page_tokens * place.token_bytes
        self.page_bytes = max(filled.values())
        self._state_pages = ceil_div(state_bytes, self.page_bytes)

    def table(self) -> list[str]:
        """The layout, as lines for a person to read."""
        lines = [f"{'layers':<8}{'count':>6}{'window':>8}{'bytes/token':>13}{'tokens/page':>13}"]
        for name in (*self.groups, SHARED):
            if places := [place for place in self.layers if place.kind == name]:
                window = "-" if name == SHARED else places[0].window or "-"
                token_bytes = sum(place.token_bytes for place in places)
                lines.append(
                    f"{name:<8}{len(places):>6}{window:>8}{token_bytes:>13,}{places[0].page_tokens or '-':>13}"
                )
        return lines

    def ring_slots(self, largest_chunk: int) -> dict[str, int | None]:
        """The size of each group's ring; None for a table that grows. Schedulers and kernels must agree on it."""
        return {name: group.ring_slots(_CHUNKS_IN_FLIGHT * largest_chunk) for name, group in self.groups.items()}

    def table_widths(self, largest_chunk: int, longest: int) -> dict[str, int]:
        """The entries in each table of a sequence that may reach this length."""
        return {
            name: slots or ceil_div(longest, self.groups[name].page_tokens)
            for name, slots in self.ring_slots(largest_chunk).items()
        }

    def pages_for(self, length: int, indivisible: int = 0) -> int:
        """The fewest pages with which a sequence reaches this length, if some step must take `indivisible` tokens."""
        return self._state_pages + sum(group.pages_for(length, indivisible) for group in self.groups.values())

    def uniform_bytes(self, length: int) -> int:
        """What a sequence of this length would hold if every layer were global."""
        return self.state_bytes + length * self.uniform_token_bytes

    def longest_sequence(self, pages: int, limit: int, indivisible: int = 0) -> int:
        """The greatest length, up to `limit`, that fits in this many pages."""
        return bisect.bisect_right(range(1, limit + 1), pages, key=lambda length: self.pages_for(length, indivisible))


def _widest_kinds(layers: Sequence[LayerSpec]) -> list[CacheKind]:
    """For each table, the kind that sees furthest among its layers. Bounded kinds come first."""
    by_window = sorted((layer.cache for layer in layers), key=lambda kind: (not kind.window, kind.window))
    return list({kind.name: kind for kind in by_window}.values())


def _matching_runs(token_bytes: list[int]) -> list[int]:
    """For each group, the shortest run of blocks, in tokens, such that all runs take nearly equal bytes."""
    for first_blocks in itertools.count(1):
        blocks = [max(1, round(first_blocks * token_bytes[0] / size)) for size in token_bytes]
        filled = [count * size for count, size in zip(blocks, token_bytes, strict=True)]
        if min(filled) >= max(filled) * (1 - _PADDING_ALLOWED):
            break
    return [count * BLOCK_TOKENS for count in blocks]
