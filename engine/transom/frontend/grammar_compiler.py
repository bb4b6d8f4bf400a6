"""Turns what a caller asks of a reply into a grammar that the engine can trust, by way of the workers."""

import dataclasses
import hashlib
import json
import pickle
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from transom.errors import RequestError
from transom.frontend.claims import Claim
from transom.frontend.formats.format import Turn
from transom.frontend.grammar.building import Grammar, unenforceable
from transom.frontend.sandbox.jobs import JobError, LimitError, Limits
from transom.frontend.sandbox.usage import peak_private_bytes
from transom.frontend.sandbox.worker import UNCLAIMED_BYTES, Worker
from transom.params import SamplingParams
from transom.protocol.request import ReplyGrammar

# Every grammar gets a short try first. Only those that need more queue for the second worker, behind each other.
_QUICK = Limits(seconds=0.1, nbytes=UNCLAIMED_BYTES)
_THOROUGH = Limits(seconds=10, nbytes=256 << 20)
MOST_WAITING = 16
_KEPT_CHARACTERS = 8 << 20  # an agent sends the same tools at every step
_MATCHERS_BYTES = 128 << 20  # for all the choices of one request


def needs_grammar(params: SamplingParams, turn: Turn | None) -> bool:
    return params.structured_outputs is not None or (turn is not None and turn.toolbox.needs_grammar)


class GrammarCompiler:
    """Owns the two workers that grammars are built in, and remembers recent results. Threads may share it."""

    def __init__(self) -> None:
        self.quick = Worker(_warm_up)
        self.thorough = Worker(_warm_up, most_waiting=MOST_WAITING)
        self._kept: OrderedDict[bytes, ReplyGrammar] = OrderedDict()
        self._kept_characters = 0
        self._keeping = threading.Lock()

    def compile(self, params: SamplingParams, turn: Turn | None, running: int, claim: Claim) -> ReplyGrammar:
        """Blocks until a worker has answered. `running` is how many of the request's choices could run at once."""
        structured_outputs = _as_json(params.structured_outputs)
        # With the salt, or one tenant could tell by the time taken which schemas another has sent.
        key = hashlib.sha256(pickle.dumps((params.cache_salt, structured_outputs, turn))).digest()
        with self._keeping:
            grammar = self._kept.get(key)
        grammar = grammar or self._build(structured_outputs, turn, claim)
        self._keep(key, grammar)
        matchers = max(1, min(running, _MATCHERS_BYTES // grammar.matcher_bytes))
        claim.add((1 + matchers) * grammar.matcher_bytes, "its grammar")  # they are copies of one that is kept fresh
        return dataclasses.replace(grammar, matchers=matchers)

    def _build(self, structured_outputs: str, turn: Turn | None, claim: Claim) -> ReplyGrammar:
        try:
            try:
                return self.quick.run(_build, structured_outputs, turn, limits=_QUICK, claim=claim)
            except LimitError:
                return self.thorough.run(_build, structured_outputs, turn, limits=_THOROUGH, claim=claim)
        except JobError as error:
            if structured_outputs == "null":
                raise unenforceable("The grammar of these tools", str(error), "tools") from None
            raise unenforceable("The structured output", str(error), "structured_outputs") from None

    def _keep(self, key: bytes, grammar: ReplyGrammar) -> None:
        with self._keeping:
            if self._kept.pop(key, None) is None:
                self._kept_characters += len(grammar.source)
            self._kept[key] = grammar
            while self._kept_characters > _KEPT_CHARACTERS:
                _, oldest = self._kept.popitem(last=False)
                self._kept_characters -= len(oldest.source)


def _as_json(structured_outputs: Mapping[str, Any] | None) -> str:
    """A library's caller may pass types of its own, which a worker could not import."""
    try:
        return json.dumps(structured_outputs, default=dict, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise RequestError("structured_outputs must be plain JSON data.", "structured_outputs") from None


# The rest runs in a worker.

_LEAST_MATCHER_BYTES = 128 << 10


def _warm_up() -> None:
    _build('{"json_object": true}', None)


def _build(structured_outputs: str, turn: Turn | None) -> ReplyGrammar:
    before = peak_private_bytes()
    grammar = Grammar(json.loads(structured_outputs))
    source = grammar.compiled(turn.format.reply_rule(turn, grammar) if turn else grammar.answer)
    matcher_bytes = _LEAST_MATCHER_BYTES + max(0, peak_private_bytes() - before)
    return ReplyGrammar(source=source, matcher_bytes=matcher_bytes, counts_keys="minProperties" in source)
