"""A JSON body. Its limits are checked before it is parsed: parsing holds the interpreter, and so every stream."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.exceptions import HTTPException

from transom.errors import RequestError

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_KEYS = 500_000
MAX_VALUES = 2_000_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_SLICE_BYTES = 1 << 20
# What each part takes as an object, with the copies that validation makes of it.
_VALUE_BYTES = 80
_KEY_BYTES = 160
_CONTAINER_BYTES = 400


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")


def measure_json(body: bytes) -> int:
    """Refuse a body that is past a limit on its structure. Otherwise return what it will take once it is parsed."""
    values = 0
    keys = 0
    brackets = []
    for marks in _structure(body):
        values += int(np.count_nonzero(marks == ord(",")))
        keys += int(np.count_nonzero(marks == ord(":")))
        brackets.append(marks[(marks != ord(",")) & (marks != ord(":"))])
        containers = sum(map(len, brackets)) // 2
        if values > MAX_VALUES or keys > MAX_KEYS or containers > MAX_CONTAINERS:
            raise HTTPException(
                400,
                f"The body may hold at most {MAX_VALUES:,} values, {MAX_KEYS:,} keys and {MAX_CONTAINERS:,} arrays "
                "and objects.",
            )
    opening = np.isin(np.concatenate(brackets), list(b"[{"))
    if np.where(opening, 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
        raise HTTPException(400, f"The body's JSON is nested deeper than the limit of {MAX_DEPTH}.")
    # One character past ASCII can make every character of its string take four bytes.
    character_bytes = 1 if body.isascii() and b"\\u" not in body else 4
    parts = values * _VALUE_BYTES + keys * _KEY_BYTES + containers * _CONTAINER_BYTES
    return int(character_bytes * len(body) + parts)


def parse_json(body: bytes) -> Any:
    """Strictly: as UTF-8, for which the limits were checked, and with no number that JSON could not give back."""
    all_finite = True

    def number(text: str) -> float:
        nonlocal all_finite
        all_finite = all_finite and math.isfinite(float(text))
        return float(text)

    try:
        parsed = json.loads(body.decode("utf-8-sig"), parse_float=number, parse_constant=number)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON in UTF-8: {str(error)[:200]}.") from None
    if not all_finite and isinstance(parsed, dict):
        for field, value in parsed.items():
            if _holds_nan_or_infinity(value):
                raise RequestError(f"{field[:100]} holds a number that is not finite.", field[:100])
    return parsed


def _structure(body: bytes) -> Iterator[NDArray[np.uint8]]:
    """The brackets, commas and colons outside strings, a slice at a time so that other threads get their turn."""
    in_string = False
    escaping = b""
    for start in range(0, max(1, len(body)), _SLICE_BYTES):
        unescaped = (escaping + body[start : start + _SLICE_BYTES]).replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escaping = b"\\" if unescaped.endswith(b"\\") else b""
        marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
        quotes = marks == ord('"')
        inside = np.logical_xor.accumulate(quotes) != in_string
        in_string = bool(inside[-1]) if len(inside) else in_string
        yield marks[~(inside | quotes)]


def _holds_nan_or_infinity(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_nan_or_infinity, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not math.isfinite(value)
