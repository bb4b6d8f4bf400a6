"""Byte counts as people write and read them."""

import re

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(text: str) -> int:
    """Plain bytes, or a unit. As in vLLM, a bare capital (`4G`) is binary and a bare small letter is decimal."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(i?)(b?)", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size; write bytes, or a unit as in 4GiB or 500MB")
    number, prefix, binary, suffix = match.groups()
    base = 1024 if binary or (prefix.isupper() and not suffix) else 1000
    return int(float(number) * base ** _POWERS[prefix.lower()])


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} GiB"
