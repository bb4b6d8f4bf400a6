"""Lists every token's bytes for llguidance."""

from array import array

from transom.frontend.tokenizer.tokenizer import Tokenizer
from transom.protocol.request import Spellings

_SPECIAL = b"\xff"  # never in UTF-8, so llguidance marks with it the tokens that no text matches


def spellings_of(tokenizer: Tokenizer, vocab_size: int) -> Spellings:
    def spelled(token: int) -> bytes:
        spelling = tokenizer.spell(token)
        if token in tokenizer.marker_ids:
            return _SPECIAL + spelling
        return b"" if spelling == _SPECIAL else spelling

    spellings = [*map(spelled, range(vocab_size)), _SPECIAL + b"<end of the grammar>"]
    return Spellings(array("I", map(len, spellings)).tobytes(), b"".join(spellings))
