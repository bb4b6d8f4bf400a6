"""The one free list."""

from collections import Counter


class PagePool:
    """Reference-counted pages. Freed pages go out again before new ones, so unneeded memory is never touched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used: Counter[str] = Counter()  # by kind
        self._references: list[int] = []
        self._kinds: list[str] = []
        self._free: list[int] = []

    @property
    def available(self) -> int:
        return self.capacity - len(self._references) + len(self._free)

    def take(self, kind: str) -> int:
        assert self.available
        if not self._free:
            self._free.append(len(self._references))
            self._references.append(0)
            self._kinds.append(kind)
        page = self._free.pop()
        self._kinds[page] = kind
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self.used[self._kinds[page]] += not self._references[page]
        self._references[page] += 1

    def release(self, page: int) -> None:
        assert self._references[page]
        self._references[page] -= 1
        if not self._references[page]:
            self.used[self._kinds[page]] -= 1
            self._free.append(page)
