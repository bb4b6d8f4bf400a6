"""Keeps a JSON object from repeating a key, which no grammar can express.

A repeated key is valid, but counts once. So a reply could meet a schema's `minProperties` without having that many.
"""

import contextlib
import json
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from transom.errors import GenerationError
from transom.protocol.request import NO_TEXT, Spellings

_QUOTE, _BACKSLASH = b'"\\'


class KeyState(NamedTuple):
    """How far a reply has got through nested objects and arrays."""

    containers: tuple[frozenset[bytes] | None, ...] = ()  # each open object's keys; None for an array
    at_key: bool = False
    in_string: bool = False
    escaping: bool = False
    key: bytes = b""  # as far as it is written


class KeyTracker:
    """Reads tokens as JSON. It keeps no state of its own, so every request may share it."""

    def __init__(self, spellings: Spellings) -> None:
        self._joined = spellings.joined
        self._ends = np.cumsum(spellings.lengths, dtype=np.int64)
        quotes = np.flatnonzero(np.frombuffer(spellings.joined, np.uint8) == _QUOTE)
        self._closing: dict[bytes, list[int]] = defaultdict(list)  # tokens, by what comes before their first quote
        for token in np.unique(np.searchsorted(self._ends, quotes, side="right")).tolist():
            self._closing[self._spelling(token).partition(b'"')[0]].append(token)

    def after(self, state: KeyState, token: int) -> KeyState:
        spelling = self._spelling(token)
        if spelling.startswith(NO_TEXT):  # a thought or a call begins or ends, and the JSON with it
            return KeyState()
        for byte in spelling:
            state = _in_string(state, byte) if state.in_string else _outside_strings(state, byte)
        return state

    def repeating(self, state: KeyState) -> list[int]:
        """The tokens that would end the key being written as one that its object has already."""
        if not (state.in_string and state.at_key) or state.escaping:
            return []
        written = _unescaped(state.key)
        rests = (key.removeprefix(written) for key in state.containers[-1] or () if key.startswith(written))
        return [token for rest in rests for token in self._closing.get(rest, ())]

    def _spelling(self, token: int) -> bytes:
        return self._joined[self._ends[token - 1] if token else 0 : self._ends[token]]


def _outside_strings(state: KeyState, byte: int) -> KeyState:
    containers = state.containers
    match chr(byte):
        case "{":
            return KeyState((*containers, frozenset()), at_key=True)
        case "[":
            return KeyState((*containers, None))
        case "}" | "]":
            return KeyState(containers[:-1])
        case ",":
            return KeyState(containers, at_key=bool(containers) and containers[-1] is not None)
        case ":":
            return KeyState(containers)
        case '"' if containers:
            return state._replace(in_string=True)
    return state


def _in_string(state: KeyState, byte: int) -> KeyState:
    if state.escaping or byte != _QUOTE:
        key = state.key + bytes([byte]) if state.at_key else b""
        return state._replace(escaping=byte == _BACKSLASH and not state.escaping, key=key)
    if not state.at_key:
        return KeyState(state.containers)
    key = _unescaped(state.key)
    keys = state.containers[-1] or frozenset()
    if key in keys:  # one token held a whole key, or its end was escaped
        raise GenerationError("The model repeated a key in an object whose schema counts its properties.")
    return KeyState((*state.containers[:-1], keys | {key}))


def _unescaped(key: bytes) -> bytes:
    with contextlib.suppress(ValueError):  # it may stop inside a character or an escape
        return str(json.loads(b'"%s"' % key)).encode()
    return key
