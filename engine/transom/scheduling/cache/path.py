"""One sequence's path through the prefix index."""

import bisect
from array import array

from transom.description.cache_kinds import CacheGroup
from transom.description.cache_layout import CacheLayout
from transom.protocol.request import Request
from transom.scheduling.cache.pool import PagePool
from transom.scheduling.cache.prefix import Node, block_key
from transom.scheduling.cache.retention import Priority
from transom_kernels.geometry import BLOCK_TOKENS, round_down


class PrefixPath:
    """Finds where a sequence can resume, adds its blocks to the index, and says how much each page is worth keeping.

    An *anchor* is a point from which a later prompt is likely to resume.
    """

    def __init__(self, layout: CacheLayout, pool: PagePool, request: Request, tokens: "array[int]", limit: int) -> None:
        """Look for the longest resumable prefix within `limit` tokens. Nothing is held yet."""
        self._groups = layout.groups
        self._pool = pool
        self._request = request
        self._returning = False  # its conversation was evicted, and has come back
        self._nodes = pool.index.match(request, tokens, limit)
        ends = [*request.message_offsets[-1:], len(request.prompt) - 1]
        self._anchors = {
            Priority.ANCHORED: sorted(map(self._resumable, self._forks() + ends)),
            Priority.MINOR: sorted(map(self._resumable, request.message_offsets)),
        }
        self.resumes_at = len(self._nodes) * BLOCK_TOKENS
        while (shorter := self._next_to_try(self.resumes_at)) is not None:
            self.resumes_at = shorter
        del self._nodes[self.resumes_at // BLOCK_TOKENS :]

    @property
    def published(self) -> int:
        """How many of the sequence's tokens are in the index."""
        return len(self._nodes) * BLOCK_TOKENS

    def found(self, group: CacheGroup, number: int, length: int) -> int | None:
        """The page known to hold page `number` of this sequence, as far as `length` tokens."""
        start = number * group.page_tokens
        end = min(length, start + group.page_tokens)
        last_block = end // BLOCK_TOKENS - 1
        if end - start < BLOCK_TOKENS or last_block >= len(self._nodes):
            return None
        return self._nodes[last_block].pages.get(group.name)

    def shared_pages(self) -> int:
        """Whole pages of the match that it will keep to its end, and that others hold already, so they cost nothing."""
        pages = (
            self.found(group, number, self.resumes_at)
            for group in self._groups.values()
            if group.last_reader(0) is None
            for number in range(self.resumes_at // group.page_tokens)
        )
        return sum(1 for page in pages if page is not None and self._pool.is_held(page))

    def publish_block(self, tokens: "array[int]", pages: dict[str, int]) -> None:
        """Add the next block, which lies in these pages."""
        index = len(self._nodes)
        parent: Node = self._nodes[-1] if self._nodes else self._pool.index.root.child(self._request.scope)
        self._nodes.append(parent.child(block_key(tokens, self._request.spans, index)))
        if self._pool.cached.returns_too_late(self._nodes[-1].digest):
            self._returning = True
        for name, page in pages.items():
            first_in_page = round_down(index, self._groups[name].page_tokens // BLOCK_TOKENS)
            for node in self._nodes[first_in_page:]:
                self._pool.publish(node, page)

    def priority(self, group: CacheGroup, number: int, at_end: bool) -> Priority:
        """The priority of a page being released, because the window has passed it or the sequence is at its end."""
        start = number * group.page_tokens
        priority = Priority.ANCHORED if at_end else self._anchored_priority(start, group.last_reader(number))
        if self._returning and start >= self.resumes_at:
            return Priority.RETURNING if priority == Priority.ANCHORED else Priority.NONE
        return priority

    def _anchored_priority(self, start: int, last_reader: int | None) -> Priority:
        """That of the best anchor which needs a page."""
        for priority, anchors in self._anchors.items():
            following = bisect.bisect_right(anchors, start)
            if following < len(anchors) and (last_reader is None or anchors[following] <= last_reader):
                return priority
        return Priority.LOOSE

    def _forks(self) -> list[int]:
        """Where some other prompt leaves the matched path."""
        forks = []
        for depth, node in enumerate(self._nodes, 1):
            own_children = 1 if depth < len(self._nodes) else 0
            if len(node.children) > own_children:
                forks.append(depth * BLOCK_TOKENS)
        return forks

    def _next_to_try(self, length: int) -> int | None:
        """None if the sequence can resume at `length`; otherwise the next shorter length at which it might."""
        if span := self._request.span_split_by(length):
            return round_down(span.start, BLOCK_TOKENS)
        for group in self._groups.values():
            numbers = group.needed(length)
            # Whichever way meets a hole soonest: a table that starts at 0 is useless from its first hole on.
            for number in numbers if group.last_reader(0) is None else reversed(numbers):
                if self.found(group, number, length) is None:
                    return min(length, (number + 1) * group.page_tokens) - BLOCK_TOKENS
        return None

    def _resumable(self, position: int) -> int:
        """The latest start of a block, up to this position, that splits no span."""
        block = round_down(position, BLOCK_TOKENS)
        while span := self._request.span_split_by(block):
            block = round_down(span.start, BLOCK_TOKENS)
        return block
