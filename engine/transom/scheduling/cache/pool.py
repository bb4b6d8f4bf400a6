"""The one free list."""

from collections import Counter

from transom.scheduling.cache.prefix import Node, PrefixIndex
from transom.scheduling.cache.retention import Priority, Retention


class PagePool:
    """Owns every page, and counts its holders. A released page stays findable until it is taken again.

    Freed pages go out before new ones, so memory that is not needed is never touched.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used: Counter[str] = Counter()  # by kind
        self.index = PrefixIndex()
        self.cached = Retention(capacity)
        self._references: list[int] = []
        self._kinds: dict[int, str] = {}
        self._priorities: dict[int, Priority] = {}  # of held pages: the most that any holder has claimed
        self._free: list[int] = []

    @property
    def available(self) -> int:
        return self.capacity - len(self._references) + len(self._free) + len(self.cached)

    def is_held(self, page: int) -> bool:
        return self._references[page] > 0

    def take(self, kind: str) -> int:
        if self._free:
            page = self._free.pop()
        elif len(self._references) < self.capacity:
            page = len(self._references)
            self._references.append(0)
        else:
            page = self.cached.victim()
            self.cached.evict(page, self.index.forget(page, self._kinds[page]))
        self._kinds[page] = kind
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        if not self._references[page]:
            self.used[self._kinds[page]] += 1
            self._priorities[page] = Priority.NONE
            if self.cached.priority(page) is not None:
                self.cached.remove(page)
        self._references[page] += 1

    def release(self, page: int, priority: Priority) -> None:
        assert self._references[page]
        self._references[page] -= 1
        self._priorities[page] = max(self._priorities[page], priority)
        if not self._references[page]:
            self.used[self._kinds[page]] -= 1
            if page in self.index:
                self.cached.add(page, self._priorities[page])
            else:
                self._free.append(page)

    def publish(self, node: Node, page: int) -> None:
        """Make a held page the one that is found for a block. It takes on the priority of the page it displaces."""
        old = self.index.assign(node, self._kinds[page], page)
        if old is None or (priority := self.cached.priority(old)) is None:
            return
        self._priorities[page] = max(self._priorities[page], priority)
        if old not in self.index:
            self.cached.remove(old)
            self._free.append(old)
