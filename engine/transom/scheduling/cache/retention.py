"""Which cached page to give up next."""

import enum
from collections import OrderedDict

_SPARED_SHARE = 1 / 8


class Priority(enum.IntEnum):
    """Lower priorities go first, and within one the least recently released page."""

    NONE = 0  # a returning conversation's pages that end no turn; never spared
    LOOSE = 1  # local pages in no anchor's window
    MINOR = 2  # the window at an earlier message boundary
    RETURNING = 3  # the state of a conversation that did not fit last time round
    ANCHORED = 4  # global pages, and the windows at a conversation's end and where prompts part


class Retention:
    """Orders the pages that no sequence holds, for eviction. Time is counted in pages released.

    Two rules amend the order of priority. The most recently released share of the cache is spared, or stale anchors
    would fill a long-running server and a new document would lose its middle at once. And a conversation that comes
    back after being evicted does not push out those that stayed: with chats taking turns, it would evict the very
    chat that is next, and every one of them would miss.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._queues: list[OrderedDict[int, int]] = [OrderedDict() for _ in Priority]  # page -> when it was released
        self._priorities: dict[int, Priority] = {}
        self._evicted: OrderedDict[int, int] = OrderedDict()  # block digest -> when it was released
        self._clock = 0

    def __len__(self) -> int:
        return len(self._priorities)

    def priority(self, page: int) -> Priority | None:
        return self._priorities.get(page)

    def add(self, page: int, priority: Priority) -> None:
        self._clock += 1
        self._priorities[page] = priority
        self._queues[priority][page] = self._clock

    def remove(self, page: int) -> None:
        del self._queues[self._priorities.pop(page)][page]

    def victim(self) -> int:
        """The oldest page of the lowest priority whose oldest page is not spared; failing that, of the lowest."""
        spared_after = self._clock - self._capacity * _SPARED_SHARE
        queues = [(priority, queue) for priority, queue in zip(Priority, self._queues, strict=True) if queue]
        for priority, queue in queues:
            page, released_at = next(iter(queue.items()))
            if released_at <= spared_after or priority == Priority.NONE:
                return page
        _, lowest = queues[0]
        return next(iter(lowest))

    def evict(self, page: int, digest: int) -> None:
        if self._priorities[page] >= Priority.RETURNING:
            self._evicted[digest] = self._queues[self._priorities[page]][page]
            if len(self._evicted) > 4 * self._capacity:
                self._evicted.popitem(last=False)
        self.remove(page)

    def returns_too_late(self, digest: int) -> bool:
        """Whether this block was evicted, and had been idle for longer than anything now kept."""
        when = self._evicted.pop(digest, None)
        anchored = self._queues[Priority.ANCHORED]
        return when is not None and bool(anchored) and when < next(iter(anchored.values()))
