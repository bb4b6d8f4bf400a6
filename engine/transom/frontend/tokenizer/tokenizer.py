"""Text to token ids, and token ids to bytes."""

import bisect
import re
from collections.abc import Iterable, Sequence
from typing import Any

from transom.errors import RequestError
from transom.frontend.tokenizer.vocabulary import Vocabulary, is_special

# Byte-level vocabularies show a printable byte as itself, and number the others from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
THOUGHT_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


class Tokenizer:
    """A checkpoint's tokenizer, which also knows its special tokens and the bytes of every token."""

    def __init__(self, vocabulary: Vocabulary, needs_bos: bool) -> None:
        inner = vocabulary.tokenizer
        self._inner = inner
        self._added = inner.get_added_tokens_decoder()
        self._byte_level = "ByteLevel" in repr(inner.decoder)
        self._bytes: dict[int, bytes] = {}
        self.size: int = inner.get_vocab_size()
        self.special_ids = frozenset(token for token, added in self._added.items() if is_special(added))
        # Tokens that formats read by id. A grammar must not take one for the text that it is spelled with.
        self.marker_ids = self.special_ids | self.token_ids(tag for pair in THOUGHT_TAGS for tag in pair)
        self.longest_piece = max(len(inner.id_to_token(token) or "") for token in range(self.size))
        wants_bos = needs_bos or vocabulary.adds_bos
        self.bos = self.token_id(vocabulary.named_tokens.get("bos_token", "<bos>")) if wants_bos else None

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._inner.token_to_id(piece)
        return token

    def token_ids(self, pieces: Iterable[str]) -> set[int]:
        """Of those that the vocabulary has."""
        return {token for token in map(self.token_id, pieces) if token is not None}

    def piece(self, token: int) -> str:
        return self._inner.id_to_token(token) or ""

    def encode(self, text: str, add_bos: bool = True, marks: Sequence[int] = ()) -> tuple[list[int], list[int]]:
        """Token ids, and for each character offset in `marks`, how many tokens end at or before it."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text is not valid Unicode: it holds half of a surrogate pair.") from None
        encoding: Any = self._inner.encode_batch([text], add_special_tokens=False)[0]  # the batch form frees the GIL
        ids: list[int] = encoding.ids
        offsets = [
            bisect.bisect_right(range(len(ids)), mark, key=lambda t: encoding.token_to_chars(t)[1]) for mark in marks
        ]
        if not add_bos or self.bos is None:
            return ids, offsets
        typed = next((index for index, token in enumerate(ids) if token != self.bos), len(ids))
        return [self.bos, *ids[typed:]], [max(0, offset - typed) + 1 for offset in offsets]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """Empty for the padding rows that some models have past their vocabulary."""
        if token not in self._bytes:
            self._bytes[token] = self.spell(token)
        return self._bytes[token]

    def spell(self, token: int) -> bytes:
        """`token_bytes`, with nothing kept."""
        piece = self.piece(token)
        if self._byte_level:
            plain = token in self._added or not set(piece) <= _BYTE_OF.keys()
            return piece.encode() if plain else bytes(map(_BYTE_OF.__getitem__, piece))
        if re.fullmatch(r"<0x[0-9A-Fa-f]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()
