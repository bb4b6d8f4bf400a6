"""A checkpoint's tokenizer and chat template, as saved."""

from dataclasses import dataclass

import tokenizers


@dataclass(frozen=True)
class Vocabulary:
    """What a checkpoint says about text, from a folder or from a GGUF file."""

    tokenizer: tokenizers.Tokenizer
    named_tokens: dict[str, str]  # such as bos_token; templates see them
    adds_bos: bool
    chat_template: str | None


def is_special(token: tokenizers.AddedToken) -> bool:
    """GGUF files pass off the markers of calls and thoughts as text, for llama.cpp's parsers to see."""
    return bool(token.special or token.content.startswith("<|") or token.content.endswith("|>"))
