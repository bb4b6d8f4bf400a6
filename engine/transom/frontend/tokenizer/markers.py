"""Keeps special-token text inside a message from being read as the token.

A guard goes in after the marker's first character. The tokenizer looks for special tokens in raw text, so it finds
none there; its normaliser then deletes the guard, and the marker is encoded as the ordinary text that it is.
"""

import dataclasses
import itertools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

from transom.frontend.tokenizer.vocabulary import is_special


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
        self._first_characters = re.compile(f"(?={_any_of(words)}).", re.DOTALL) if words else None

    def protect(self, value: Any) -> Any:
        """Guard every string in a JSON value, or in a dataclass of them."""
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **self.protect(vars(value)))
        if isinstance(value, Mapping):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        if isinstance(value, str) and self._first_characters:
            return self._first_characters.sub(rf"\g<0>{self._guard}", value)
        return value


def _any_of(sorted_words: Iterable[str]) -> str:
    """A pattern shaped as a trie: Gemma has six thousand markers, and a flat list would try each in turn."""
    branches = []
    for first, words in itertools.groupby(sorted_words, key=lambda word: word[:1]):
        if not first:
            return ""
        branches.append(re.escape(first) + _any_of(word[1:] for word in words))
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
