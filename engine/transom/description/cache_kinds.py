"""The kinds of cache. A kind alone knows what a position sees, how many pages that takes, and where one can resume."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from transom_kernels.geometry import BLOCK_TOKENS, ceil_div, round_down

Positions = TypeVar("Positions", int, Any)  # one, or an array of them


class CacheKind(ABC):
    """How far back a layer looks. Layers whose kinds have one name share a page table."""

    name: ClassVar[str]  # in metrics and in the log

    @abstractmethod
    def first_visible(self, position: Positions) -> Positions:
        """The earliest position that a query at this one sees. Near the start of a sequence it may be negative."""

    @abstractmethod
    def last_reader(self, position: int) -> int | None:
        """The last position that sees this one, or None if all later ones do."""

    @abstractmethod
    def most_pages(self, page_tokens: int, chunk_tokens: int) -> int | None:
        """The most that a chunk which starts a block can touch, or None if that grows with the sequence."""

    @abstractmethod
    def widened(self, tokens: int) -> "CacheKind":
        """The kind that keeps this many more tokens."""

    @property
    def window(self) -> int:
        """How many tokens a query sees at most, as it is reported: 0 if there is no bound."""
        return 0


@dataclass(frozen=True)
class Full(CacheKind):
    """A global layer sees everything, so its table only grows."""

    name = "global"

    def first_visible(self, position: Positions) -> Positions:
        return 0 * position

    def last_reader(self, position: int) -> None:
        return None

    def most_pages(self, page_tokens: int, chunk_tokens: int) -> None:
        return None

    def widened(self, tokens: int) -> "Full":
        return self


@dataclass(frozen=True)
class Window(CacheKind):
    """A local layer sees a token and the `size - 1` before it, so its table is a ring."""

    name = "local"
    size: int

    def first_visible(self, position: Positions) -> Positions:
        return position - self.size + 1

    def last_reader(self, position: int) -> int:
        return position + self.size - 1

    def most_pages(self, page_tokens: int, chunk_tokens: int) -> int:
        touched = self.size + chunk_tokens - 1
        return ceil_div(touched - 1, page_tokens) + 1  # its first token may be the last of a page

    def widened(self, tokens: int) -> "Window":
        return Window(self.size + tokens)

    @property
    def window(self) -> int:
        return self.size


@dataclass(frozen=True, kw_only=True)
class CacheGroup:
    """All the layers of one kind. A page of the group holds a run of tokens for every one of them."""

    kind: CacheKind
    token_bytes: int
    page_tokens: int

    @property
    def name(self) -> str:
        return self.kind.name

    def needed(self, length: int) -> range:
        """The numbers of the pages that a sequence must hold in order to go on from the start of this block."""
        first = max(0, self.kind.first_visible(round_down(length, BLOCK_TOKENS)))
        return range(first // self.page_tokens, ceil_div(length, self.page_tokens))

    def last_reader(self, number: int) -> int | None:
        """The last position that reads this page, or None if all later ones do."""
        return self.kind.last_reader((number + 1) * self.page_tokens - 1)

    def ring_slots(self, chunk_tokens: int) -> int | None:
        """The most pages held while a chunk that starts anywhere is computed, or None if there is no bound."""
        return self.kind.most_pages(self.page_tokens, chunk_tokens + BLOCK_TOKENS - 1)

    def pages_for(self, length: int, indivisible: int = 0) -> int:
        """The fewest with which a sequence reaches this length, if some step must take `indivisible` tokens."""
        most = self.ring_slots(indivisible) if indivisible else self.kind.most_pages(self.page_tokens, 1)
        pages = ceil_div(length, self.page_tokens)
        return pages if most is None else min(pages, most)
