"""Finds what a chat template writes at the end of the model's turn.

A fine-tune often changes the template and leaves its base model's stop tokens in the config.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from transom.frontend.tokenizer.tokenizer import Tokenizer

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


@dataclass(frozen=True)
class TurnEnd:
    """What ends a reply: one token, or else text that takes several. A template may show neither."""

    token: int | None = None
    text: str | None = None


def find_turn_end(followers: Iterable[str], tokenizer: Tokenizer) -> TurnEnd:
    """Each of `followers` is text that the template writes right after a reply. The first with a marker decides."""
    for follower in followers:
        tokens, _ = tokenizer.encode(follower, add_bos=False)
        special = [re.escape(tokenizer.piece(token)) for token in tokens if token in tokenizer.special_ids]
        marker = re.search("|".join([*special, _TAG]), follower)
        words = follower[: marker.start()] if marker else follower
        if re.search(r"\w", words):  # space and punctuation alone would also end many a sentence
            return TurnEnd(text=words.rstrip())
        if marker:
            token = tokenizer.token_id(marker[0])
            return TurnEnd(text=marker[0]) if token is None else TurnEnd(token=token)
    return TurnEnd()
