"""Reads a call's arguments as they are generated, and writes them as JSON.

It takes JSON itself and Gemma 4's notation, which has bare keys and unescaped strings between two quote tokens.
"""

import re

from transom.frontend.conversation.tools import to_json

QUOTE_TOKEN = '<|"|>'

_LITERAL = re.compile(r"true|false|null|True|False|None|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # older Gemma 4 templates show null as None


def spelled_key(key: str) -> str:
    """A key in Gemma 4's notation: bare, as the model is used to, unless it would be read back as something else."""
    if key.isidentifier():
        return key
    written, rest = ArgumentReader().read(f"{{{key}:0}}")
    reads_back = bool(key) and not rest and written == f"{{{to_json(key)}:0}}"
    return key if reads_back else f"{QUOTE_TOKEN}{key}{QUOTE_TOKEN}"


class _BareMember:
    """The text of an object's member whose key has no quotes, for as long as it is unclear where the key ends.

    A key may hold colons and braces, as `og:title` and `/users/{id}` do. It ends at the colon that a value follows.
    """

    def __init__(self) -> None:
        self.after_colon = False
        self._characters: list[str] = []
        self._has_colon = False
        self._open_braces = 0

    def takes(self, character: str) -> bool:
        if self.after_colon and character in '{["':
            return False
        if self._open_braces:
            return True
        return character != "}" and not (character == "," and self._has_colon)

    def add(self, character: str) -> None:
        self._characters.append(character)
        if character == "{":
            self._open_braces += 1
        elif character == "}":
            self._open_braces -= 1
        elif character == ":":
            self._has_colon = True
        if not character.isspace():
            self.after_colon = character == ":"

    def as_json(self) -> str:
        """The key, with its value if that is bare too."""
        text = "".join(self._characters).strip()
        key, colon, value = text.rpartition(":")
        if not colon or (value and not _LITERAL.fullmatch(value.strip())):
            key, colon, value = text.partition(":")  # a string with no quotes, such as a URL, keeps its colons
        return to_json(key.strip()) + colon + _bare_value(value)


class ArgumentReader:
    """Turns one call's arguments into JSON text, piece by piece. What is malformed comes out malformed."""

    def __init__(self) -> None:
        self.complete = False
        self.in_token_string = False
        self._started = False
        self._in_json_string = False
        self._escaping = False
        self._at_key = False
        self._open: list[str] = []  # the brackets around this place
        self._member: _BareMember | None = None
        self._word: list[str] = []  # a bare value that follows no bare key

    def read(self, text: str) -> tuple[str, str]:
        """More JSON, and what was left of `text` once the arguments were complete."""
        if self.in_token_string:
            return _escaped(text), ""
        written = []
        for index, character in enumerate(text):
            written.append(self._read_character(character))
            if self.complete:
                return "".join(written), text[index + 1 :]
        return "".join(written), ""

    def read_quote_token(self) -> str:
        if self._in_json_string:
            return ""
        self.in_token_string = not self.in_token_string
        self._at_key = False
        return self._release() + '"'

    def finish(self) -> str:
        """The rest of the JSON, when the call ends."""
        return self._release() if self._started else "{}"

    def _read_character(self, character: str) -> str:
        if self._in_json_string:
            return self._read_in_string(character)
        if not self._open and character != "{":  # not an object at all, so it is passed on as it is
            self._started = self._started or not character.isspace()
            return character if self._started else ""
        self._started = True
        if self._at_key and not character.isspace():
            self._at_key = False
            self._member = None if character in '"}' else _BareMember()
        if self._member:
            if self._member.takes(character):
                self._member.add(character)
                return ""
        elif self._word:
            if character not in ",]}":
                self._word.append(character)
                return ""
        elif character.isspace():
            return ""
        elif character not in '":,[]{}':
            self._word.append(character)
            return ""
        return self._release() + self._read_punctuation(character)

    def _read_in_string(self, character: str) -> str:
        self._in_json_string = self._escaping or character != '"'
        self._escaping = not self._escaping and character == "\\"
        return _escaped(character) if character < " " else character

    def _read_punctuation(self, character: str) -> str:
        if character == '"':
            self._in_json_string = True
        elif character in "{[":
            self._open.append(character)
        elif character in "}]":
            self._open.pop()
            self.complete = not self._open
        self._at_key = character in "{," and self._open[-1] == "{"
        return character

    def _release(self) -> str:
        """The bare text that was held back, as JSON."""
        written = self._member.as_json() if self._member else _bare_value("".join(self._word))
        self._member = None
        self._word = []
        return written


def _bare_value(text: str) -> str:
    word = text.strip()
    if not word or _LITERAL.fullmatch(word):
        return _PYTHON_WORDS.get(word, word)
    return to_json(word)


def _escaped(text: str) -> str:
    return to_json(text)[1:-1]
