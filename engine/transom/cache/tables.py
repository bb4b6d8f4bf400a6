"""A sequence's two page tables: a ring for local layers, and a growing list for global ones."""

import bisect
from array import array

from transom.cache.layout import CacheLayout
from transom.cache.pool import PagePool
from transom_kernels.geometry import ceil_div


class PageTable:
    """Holds the sequence's pages numbered `start` to `stop`. Page `p` is in slot `p % slots`; with no slots, in `p`."""

    def __init__(self, pool: PagePool, kind: str, page_tokens: int, slots: int | None) -> None:
        self.kind, self.page_tokens = kind, page_tokens
        self.entries = array("i", [0] * (slots or 0))
        self.start = self.stop = 0
        self._pool, self._slots = pool, slots

    def __len__(self) -> int:
        return self.stop - self.start

    def page(self, number: int) -> int:
        assert self.start <= number < self.stop
        return self.entries[number % len(self.entries)]

    def missing(self, length: int) -> int:
        return max(0, ceil_div(length, self.page_tokens) - self.stop)

    def grow(self, length: int) -> None:
        for _ in range(self.missing(length)):
            self.append(self._pool.take(self.kind))

    def append(self, page: int) -> None:
        if self._slots:
            assert len(self) < self._slots
            self.entries[self.stop % self._slots] = page
        else:
            self.entries.append(page)
        self.stop += 1

    def release_below(self, number: int) -> None:
        while self.start < number:
            self._pool.release(self.page(self.start))
            self.start += 1


class SequencePages:
    def __init__(self, layout: CacheLayout, pool: PagePool, tokens_in_flight: int) -> None:
        self._pool, self._window = pool, layout.window
        slots = {"local": layout.ring_slots(tokens_in_flight), "global": None}
        self.tables = {
            kind: PageTable(pool, kind, tokens, slots[kind])
            for kind, tokens in layout.page_tokens.items()
            if layout.token_bytes[kind]
        }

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

    def slide(self, position: int) -> None:
        """Release the local pages that no query from `position` on can see."""
        if ring := self.tables.get("local"):
            ring.release_below((position - self._window + 1) // ring.page_tokens)

    def release(self) -> None:
        for table in self.tables.values():
            table.release_below(table.stop)
