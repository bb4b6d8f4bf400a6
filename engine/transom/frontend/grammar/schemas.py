"""Narrows a JSON schema wherever llguidance would allow a value that does not validate."""

from collections.abc import Mapping
from typing import Any

from transom.errors import RequestError

# llguidance reads every number as a 64-bit float, which holds whole numbers exactly only this far.
_LARGEST_EXACT = 2**53 - 1
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")

_VALUE_KEYWORDS = ("const", "enum")
_ANNOTATIONS = ("default", "examples", "description", "title", "$comment")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_MULTIPLE_OF_FOUR = "(?:0[48]|[2468][048]|[13579][26])"  # in two digits, and not zero
_LEAP_DAY = f"(?:[0-9]{{2}}{_MULTIPLE_OF_FOUR}|{_MULTIPLE_OF_FOUR}00)-02-29"
_DAY_OF_ANY_YEAR = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY_OF_ANY_YEAR}|{_LEAP_DAY})"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_MINUTE})"
# llguidance's own formats allow 29 February in any year, a leap second in any minute, and host names of any length.
_FORMATS: dict[str, dict[str, Any]] = {
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}T{_TIME}$"},
    "hostname": {"format": "hostname", "maxLength": 253},
}


def tightened(schema: Any) -> Any:
    """A copy that allows no more than the original. Every part stays in its place, so references still hold."""
    if isinstance(schema, list):
        return [tightened(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    narrow = {keyword: _tightened_value(keyword, value) for keyword, value in schema.items()}
    _replace_format(narrow)
    _keep_bounds_exact(narrow)
    return narrow


def _tightened_value(keyword: str, value: Any) -> Any:
    if keyword in _VALUE_KEYWORDS:
        _check_exact(keyword, value)
        return value
    if keyword in _ANNOTATIONS:
        return value
    if keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
        return {name: tightened(each) for name, each in value.items()}
    return tightened(value)  # a reference may lead under any keyword, even an unknown one


def _replace_format(schema: dict[str, Any]) -> None:
    name = schema.get("format")
    if not isinstance(name, str) or name not in _FORMATS:
        return
    del schema["format"]
    if schema.keys().isdisjoint(_FORMATS[name]):
        schema.update(_FORMATS[name])
    else:
        schema["allOf"] = [*schema.get("allOf", ()), _FORMATS[name]]


def _keep_bounds_exact(schema: dict[str, Any]) -> None:
    """Generators often give the ends of a 64-bit integer as bounds. Those move inwards, to where they are exact."""
    for keyword in (*_LOWER_BOUNDS, *_UPPER_BOUNDS):
        bound = schema.get(keyword)
        if not isinstance(bound, int | float) or abs(bound) <= _LARGEST_EXACT:
            continue
        if (bound > 0) == (keyword in _LOWER_BOUNDS):
            raise _inexact(keyword)
        schema[keyword] = _LARGEST_EXACT if bound > 0 else -_LARGEST_EXACT


def _check_exact(keyword: str, value: Any) -> None:
    if isinstance(value, int | float) and abs(value) > _LARGEST_EXACT:
        raise _inexact(keyword)
    if isinstance(value, list | Mapping):
        for each in value.values() if isinstance(value, Mapping) else value:
            _check_exact(keyword, each)


def _inexact(keyword: str) -> RequestError:
    return RequestError(
        f"A schema's {keyword} cannot be enforced: it asks for a number beyond ±{_LARGEST_EXACT:,}; use a string."
    )
