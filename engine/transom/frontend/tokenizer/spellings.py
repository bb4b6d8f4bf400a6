"""Lists every token's bytes for llguidance."""

from array import array

from transom.frontend.tokenizer.tokenizer import Tokenizer
from transom.protocol.request import NO_TEXT, Spellings


def spellings_of(tokenizer: Tokenizer) -> Spellings:
    def spelled(token: int) -> bytes:
        spelling = tokenizer.spell(token)
        if token in tokenizer.marker_ids:
            return NO_TEXT + spelling
        return b"" if spelling == NO_TEXT else spelling

    spellings = list(map(spelled, range(tokenizer.size)))
    return Spellings(array("I", map(len, spellings)), b"".join(spellings))
