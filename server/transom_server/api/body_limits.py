"""Limits on a JSON body, checked before it is parsed: parsing holds the interpreter, and so every stream."""

import numpy as np
from starlette.exceptions import HTTPException

MAX_BODY_BYTES = 32 << 20
MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_VALUES = 2_000_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")


def check_structure(body: bytes) -> None:
    marks = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    brackets = marks[marks != ord(",")]
    if len(marks) - len(brackets) > MAX_VALUES or len(brackets) > 2 * MAX_CONTAINERS:
        raise HTTPException(
            400, f"The body may hold at most {MAX_VALUES:,} values and {MAX_CONTAINERS:,} arrays and objects."
        )
    opening = (brackets == ord("[")) | (brackets == ord("{"))
    if np.where(opening, 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
        raise HTTPException(400, f"The body's JSON is nested deeper than the limit of {MAX_DEPTH}.")
