"""Keeps special-token text inside a message from being read as the token.

A guard goes in after the marker's first character. The tokenizer looks for special tokens in raw text, so it finds
none there; its normaliser then deletes the guard, and the marker is encoded as the ordinary text that it is.
"""

import dataclasses
import itertools
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from transom.errors import RequestError
from transom.frontend.tokenizer.vocabulary import is_special

MAX_MARKERS = 100_000  # each guard is longer than its marker
_SLICE_CHARACTERS = 1 << 18


class MarkerGuard:
    """Puts guards into what a caller sends, for one tokenizer and template."""

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        """Changes `tokenizer` so that it deletes guards."""
        # Unicode noncharacters, drawn afresh so that no message can hold a guard by design.
        self._guard = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(10))
        markers = [
            token
            for token in tokenizer.get_added_tokens_decoder().values()
            # Fine-tunes and converters often forget to call their turn markers special.
            if is_special(token) or (token.content.startswith(("<", "[")) and token.content in template)
        ]
        tokenizer.add_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, special=t.special, normalized=False)
                for t in markers
                if t.normalized
            ]
        )
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(self._guard, ""), *own])
        words = sorted(token.content for token in markers if len(token.content) > 1)
        self._marker_starts = re.compile(f"(?={_any_of(words)})") if words else None
        self._longest_marker = max(map(len, words), default=0)

    def protect(self, value: Any) -> Any:
        """Guard every string in a JSON value, or in a dataclass of them."""
        guards = itertools.count(1)

        def guarded(value: Any) -> Any:
            if isinstance(value, str):
                return self._guarded_text(value, guards)
            if dataclasses.is_dataclass(value) and not isinstance(value, type):
                return dataclasses.replace(value, **guarded(vars(value)))
            if isinstance(value, Mapping):
                return {guarded(key): guarded(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [guarded(item) for item in value]
            return value

        return guarded(value)

    def _guarded_text(self, text: str, guards: Iterator[int]) -> str:
        """It is searched a slice at a time, since one search holds the interpreter until it finds something."""
        if self._marker_starts is None:
            return text
        pieces = []
        copied = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            stop = start + _SLICE_CHARACTERS
            for match in self._marker_starts.finditer(text, start, stop + self._longest_marker):
                if match.start() >= stop:
                    break
                if next(guards) > MAX_MARKERS:
                    raise RequestError(f"A chat may spell out at most {MAX_MARKERS:,} special tokens.", "messages")
                pieces.append(text[copied : match.start() + 1])
                copied = match.start() + 1
        return self._guard.join([*pieces, text[copied:]])


def _any_of(sorted_words: Iterable[str]) -> str:
    """A pattern shaped as a trie: Gemma has six thousand markers, and a flat list would try each in turn."""
    branches = []
    for first, words in itertools.groupby(sorted_words, key=lambda word: word[:1]):
        if not first:
            return ""
        branches.append(re.escape(first) + _any_of(word[1:] for word in words))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
