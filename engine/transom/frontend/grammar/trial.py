"""Tries a grammar, so that the engine meets only those that compile. A bad one can end the process that tries it."""

import functools
import re
from typing import Any

MAX_CHARACTERS = 1 << 20


def problem_with(grammar: str, names_tokens: bool) -> str:
    """What is wrong with a grammar, or nothing. One that names the model's tokens by id is compiled, but not run."""
    from llguidance import LLMatcher

    if len(grammar) > MAX_CHARACTERS:
        return f"it is longer than the limit of {MAX_CHARACTERS:,} characters"
    if names_tokens:
        return _without_listing(LLMatcher.validate_grammar(grammar))
    matcher = LLMatcher(byte_tokenizer(), grammar, log_level=0)
    first_bytes = matcher.compute_bitmask()[: 256 // 8]
    if error := matcher.get_error():
        return _without_listing(error)
    return "" if any(first_bytes) else "it allows no text"


@functools.cache
def byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


def _without_listing(error: str) -> str:
    """llguidance follows its message with a numbered listing of the grammar, or with the parser's state."""
    return " ".join(re.split(r"\n\s*\d+ \||\n<state>", error)[0].split())
