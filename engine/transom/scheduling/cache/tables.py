"""A sequence's page tables, one for each group: a ring for local layers, and a growing list for global ones."""

import bisect
from array import array
from collections.abc import Mapping
from typing import NamedTuple

from transom.description.cache_kinds import CacheGroup
from transom.description.cache_layout import CacheLayout
from transom.scheduling.cache.path import PrefixPath
from transom.scheduling.cache.pool import PagePool
from transom.scheduling.cache.retention import Priority
from transom_kernels.geometry import BLOCK_TOKENS, ceil_div


class PageCopy(NamedTuple):
    source: int
    target: int


class PageTable:
    """Holds the sequence's pages numbered `start` to `stop`. Page `p` is in slot `p % slots`; with no slots, in `p`."""

    def __init__(self, pool: PagePool, group: CacheGroup, slots: int | None, start: int) -> None:
        self.group = group
        self.entries = array("i", [0] * (slots or 0))
        self.start = start
        self.stop = start
        self._pool = pool
        self._slots = slots

    def __len__(self) -> int:
        return self.stop - self.start

    def page(self, number: int) -> int:
        assert self.start <= number < self.stop
        return self.entries[number % len(self.entries)]

    def missing(self, length: int) -> int:
        """How many more pages it needs for a sequence of this length."""
        return max(0, ceil_div(length, self.group.page_tokens) - self.stop)

    def grow(self, length: int) -> None:
        for _ in range(self.missing(length)):
            self.append(self._pool.take(self.group.name))

    def append(self, page: int) -> None:
        if self._slots:
            assert len(self) < self._slots
            self.entries[self.stop % self._slots] = page
        else:
            self.entries.append(page)
        self.stop += 1

    def pop(self) -> int:
        page = self.page(self.stop - 1)
        self.stop -= 1
        if not self._slots:
            self.entries.pop()
        return page


class SequencePages:
    """The pages that one running sequence holds. It takes them from the pool, publishes them and gives them back."""

    def __init__(self, layout: CacheLayout, pool: PagePool, slots: Mapping[str, int | None], path: PrefixPath) -> None:
        """Hold the pages that the path found. `copies` must be made before the next forward pass."""
        self._pool = pool
        self._path = path
        self.tables = {name: self._resumed_table(group, slots[name]) for name, group in layout.groups.items()}
        self.copies = [
            self._own_last_page(table) for table in self.tables.values() if path.resumes_at % table.group.page_tokens
        ]

    def __len__(self) -> int:
        return sum(map(len, self.tables.values()))

    def missing(self, length: int) -> int:
        return sum(table.missing(length) for table in self.tables.values())

    def grow(self, length: int) -> int:
        """Take pages for `length` tokens, or for as many as the pool allows. Return the length reached."""
        if self.missing(length) > self._pool.available:
            length = bisect.bisect_right(range(1, length), self._pool.available, key=self.missing)
        for table in self.tables.values():
            table.grow(length)
        return length

    def publish(self, tokens: "array[int]", computed: int) -> None:
        """Let other sequences find the whole blocks among the first `computed` tokens."""
        for start in range(self._path.published, computed - BLOCK_TOKENS + 1, BLOCK_TOKENS):
            pages = {name: table.page(start // table.group.page_tokens) for name, table in self.tables.items()}
            self._path.publish_block(tokens, pages)

    def slide(self, position: int) -> None:
        """Release the pages that nothing from this position on can see."""
        for table in self.tables.values():
            while table.start < table.group.needed(position).start:
                self._release(table, table.start, at_end=False)
                table.start += 1

    def trim(self, length: int) -> None:
        """Give back pages that were taken for tokens past this length, and never filled."""
        for table in self.tables.values():
            while table.stop > ceil_div(length, table.group.page_tokens):
                self._pool.release(table.pop(), Priority.NONE)

    def release(self) -> None:
        """Tail first, so that what is evicted last is the start that other prompts may share."""
        for table in self.tables.values():
            while table:
                self._release(table, table.stop - 1, at_end=True)
                table.stop -= 1

    def _resumed_table(self, group: CacheGroup, slots: int | None) -> PageTable:
        numbers = group.needed(self._path.resumes_at)
        table = PageTable(self._pool, group, slots, numbers.start)
        for number in numbers:
            page = self._path.found(group, number, self._path.resumes_at)
            assert page is not None
            self._pool.hold(page)
            table.append(page)
        return table

    def _release(self, table: PageTable, number: int, at_end: bool) -> None:
        page = table.page(number)
        priority = self._path.priority(table.group, number, at_end)
        self._pool.release(page, priority)
        # Another sequence may have published the same blocks since; then it is that page which must be kept.
        found = self._path.found(table.group, number, self._path.published)
        if found is not None and found != page:
            self._pool.hold(found)
            self._pool.release(found, priority)

    def _own_last_page(self, table: PageTable) -> PageCopy:
        """A page has one writer, so a match that ends inside one continues in a copy."""
        source = table.pop()
        self._pool.release(source, Priority.ANCHORED)  # copies are made in order, so it may be taken again at once
        target = self._pool.take(table.group.name)
        table.append(target)
        return PageCopy(source, target)
