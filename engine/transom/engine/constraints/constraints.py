"""Every request's grammar: compiled beside the step loop, and followed in it within a budget."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from transom.engine.constraints.budget import GrammarBudget
from transom.errors import GenerationError
from transom.protocol.request import ReplyGrammar, Request, Spellings

if TYPE_CHECKING:  # these load llguidance, which only a grammar needs
    from transom.engine.constraints.constraint import Constraint, Mask
    from transom.engine.constraints.keys import KeyTracker
    from transom.engine.constraints.matcher import Matcher, TokenIndex

_IDLE_SECONDS = 0.005
_FIRST_MASK_SECONDS = 5  # it is the slowest, and is computed beside the step loop
_LARGE_MATCHER_BYTES = 4 << 20


class _Compiled(NamedTuple):
    start: Matcher
    first_mask: Mask
    keys: KeyTracker | None


@dataclass
class _Sharers:
    """The requests that share one grammar, by id."""

    compiled: futures.Future[_Compiled]
    waiting: dict[int, Request] = field(default_factory=dict)
    started: set[int] = field(default_factory=set)


class Constraints:
    """Holds a request back until its grammar has compiled and has room for a matcher, then keeps its constraint."""

    def __init__(self, spellings: Callable[[], Spellings] | None, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._read_spellings = spellings
        self._vocabulary: tuple[TokenIndex, KeyTracker] | None = None
        self._indexing = threading.Lock()
        # Large grammars take turns, so that they hold up no small one.
        self._small_jobs = futures.ThreadPoolExecutor(2, "grammar")
        self._large_jobs = futures.ThreadPoolExecutor(1, "large grammar")
        self._budget = GrammarBudget()
        self._grammars: dict[int, ReplyGrammar] = {}  # by request
        self._sharers: dict[ReplyGrammar, _Sharers] = {}
        self._constraints: dict[int, Constraint] = {}

    def add(self, request: Request) -> None:
        grammar = request.decoding.grammar
        assert grammar
        if grammar not in self._sharers:
            jobs = self._large_jobs if grammar.matcher_bytes > _LARGE_MATCHER_BYTES else self._small_jobs
            self._sharers[grammar] = _Sharers(jobs.submit(self._compile, grammar))
        self._sharers[grammar].waiting[request.id] = request
        self._grammars[request.id] = grammar

    def remove(self, request_id: int) -> None:
        """Does nothing for a request that has no grammar."""
        if (grammar := self._grammars.pop(request_id, None)) is None:
            return
        self._constraints.pop(request_id, None)
        sharers = self._sharers[grammar]
        sharers.waiting.pop(request_id, None)
        sharers.started.discard(request_id)
        if not (sharers.waiting or sharers.started):
            del self._sharers[grammar]
            sharers.compiled.cancel()

    def clear(self) -> None:
        self._grammars.clear()
        self._sharers.clear()
        self._constraints.clear()

    def begin_step(self, idle: bool) -> Iterator[Request]:
        """Yield the requests that may `start`. An idle engine waits a moment for one, so as not to spin."""
        self._budget.begin_step()
        held_back = [(grammar, sharers) for grammar, sharers in self._sharers.items() if sharers.waiting]
        if idle and held_back:
            futures.wait([sharers.compiled for _, sharers in held_back], _IDLE_SECONDS, futures.FIRST_COMPLETED)
        for grammar, sharers in held_back:
            while sharers.compiled.done() and sharers.waiting and len(sharers.started) < grammar.matchers:
                yield sharers.waiting.pop(next(iter(sharers.waiting)))

    def start(self, request: Request) -> None:
        """Raises what compiling its grammar raised."""
        from transom.engine.constraints.constraint import Constraint

        sharers = self._sharers[self._grammars[request.id]]
        sharers.started.add(request.id)
        start, first_mask, keys = sharers.compiled.result()
        self._constraints[request.id] = Constraint(start, first_mask, keys, request.decoding, self._budget)

    def of(self, request: Request) -> Constraint | None:
        return self._constraints.get(request.id)

    def masks(self, request: Request) -> Sequence[Mask]:
        constraint = self.of(request)
        return constraint.masks if constraint else ()

    def has_mask(self, request: Request) -> bool:
        """Whether a token may be sampled for it now."""
        return request.id not in self._constraints or bool(self._constraints[request.id].masks)

    def lacking_masks(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yield those that need `compute_mask`, cheapest first, for as long as the step's budget lasts."""
        lacking = [request for request in requests if not self.has_mask(request)]
        for request in sorted(lacking, key=lambda request: self._constraints[request.id].cost):
            constraint = self._constraints[request.id]
            if self._budget.allows_masks or constraint.finished:
                yield request
            else:
                constraint.cost /= 2  # so that its turn comes

    def compute_mask(self, request: Request) -> bool:
        """Return whether its text turns out to be at an end."""
        constraint = self._constraints[request.id]
        if not constraint.finished:
            constraint.compute_mask()
        return constraint.finished

    def _compile(self, grammar: ReplyGrammar) -> _Compiled:
        """The first call also indexes the vocabulary. Neither job holds the interpreter lock."""
        from transom.engine.constraints.keys import KeyTracker
        from transom.engine.constraints.matcher import Matcher, TokenIndex

        if self._read_spellings is None:
            raise GenerationError("A grammar needs a model with a tokenizer.")
        with self._indexing:
            if self._vocabulary is None:
                spellings = self._read_spellings().for_matching(self._vocab_size)
                self._vocabulary = (TokenIndex(spellings), KeyTracker(spellings))
        index, keys = self._vocabulary
        start = Matcher.compile(index, grammar.source)
        return _Compiled(start, start.mask(_FIRST_MASK_SECONDS), keys if grammar.counts_keys else None)
