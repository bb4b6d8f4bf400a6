"""Finds the part of a JSON schema that a `$ref` names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urljoin

from transom.frontend.conversation.tools import Json

_ROOT_URI = "https://tool.invalid/"  # what relative ids start from; nothing is ever fetched
_LONGEST_URI = 2048  # each id inside a schema repeats the one around it
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")


class References:
    """An index of one schema, for references by JSON pointer, by anchor and by `$id`."""

    def __init__(self, root: Json) -> None:
        self._root = root  # which keeps alive the objects whose identities are held
        self._named: dict[tuple[str, str], Any] = {(_ROOT_URI, ""): root}  # by URI and anchor
        self._base_uris: dict[int, str] = {}  # by the identity of each schema that has a `$ref`
        pending: list[tuple[Mapping[str, Any], str]] = [(root, _ROOT_URI)]
        while pending:
            schema, outer_uri = pending.pop()
            uri = self._index(schema, outer_uri)
            pending += ((inner, uri) for inner in _subschemas(schema))

    def target(self, schema: Mapping[str, Any]) -> Mapping[str, Any] | bool | None:
        """What the `$ref` of this part of the root names, or None if the root has no such schema."""
        reference = schema["$ref"]
        if not isinstance(reference, str):
            return None
        address, _, fragment = reference.partition("#")
        uri = _joined(self._base_uris.get(id(schema), _ROOT_URI), address)
        fragment = unquote(fragment)
        if fragment.startswith("/"):
            found = _follow(self._named.get((uri, "")), fragment)
        else:
            found = self._named.get((uri, fragment))
        return found if isinstance(found, Mapping | bool) else None

    def _index(self, schema: Mapping[str, Any], uri: str) -> str:
        """Return the URI that references inside the schema start from."""
        if isinstance(schema.get("$id"), str):
            address, _, anchor = schema["$id"].partition("#")  # before 2019, an anchor was written as an id
            uri = _joined(uri, address)
            self._named.setdefault((uri, anchor), schema)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(keyword), str):
                self._named.setdefault((uri, schema[keyword]), schema)
        if "$ref" in schema:
            self._base_uris[id(schema)] = uri
        return uri


def _subschemas(schema: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Unknown keywords count, since OpenAPI keeps its schemas under `components`."""
    for keyword, value in schema.items():
        if keyword in _DATA_KEYWORDS:
            continue
        if keyword in _NAMING_KEYWORDS and isinstance(value, Mapping):
            inner = list(value.values())
        else:
            inner = value if isinstance(value, list) else [value]
        yield from (each for each in inner if isinstance(each, Mapping))


def _joined(base: str, address: str) -> str:
    if not address:
        return base
    try:
        return urljoin(base, address)[-_LONGEST_URI:]
    except ValueError:  # it is no URI, but can still serve as a name
        return address[-_LONGEST_URI:]


def _follow(value: Any, pointer: str) -> Any:
    for escaped in pointer.split("/")[1:]:
        step = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(value, Mapping):
            value = value.get(step)
        elif isinstance(value, list) and _INDEX.fullmatch(step) and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value
