"""Puts tools into the plain shapes that templates can show. Grammars are built from the schemas as given.

Templates read only `type`, `properties`, `items`, `enum`, `nullable` and `description`. They show nothing of a
parameter that is behind a `$ref` or an `anyOf`, where pydantic and zod put most of them. So references are filled
in, and each format notes in a description what its template would still leave out.
"""

from collections.abc import Callable, Mapping
from typing import Any

from transom.frontend.conversation.references import References
from transom.frontend.conversation.tools import Json, Tool, to_json

# These give a value its shape, but have no plain form.
UNPLAIN_KEYWORDS = ("anyOf", "oneOf", "prefixItems", "additionalProperties", "patternProperties")

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", dict: "object", list: "array"}
_KEYWORD_TYPES: dict[str, Any] = {"enum": list, "required": list, "description": str, "type": str | list}
_BOOKKEEPING = ("$ref", "$defs", "definitions", "$id", "$anchor", "$dynamicAnchor")
_MAX_DEPTH = 32
_GROWTH = 8  # references can multiply a schema's size, so copies are allowed this many times its own size


def declaration(tool: Tool, shown_properties: Callable[[Json], Json]) -> Json:
    """`shown_properties` fits the plain schemas of the parameters, by name, to one family's templates."""
    parameters = _Simplifier(tool.parameters).plain(tool.parameters, depth=0)
    parameters["type"] = "object"
    parameters["properties"] = shown_properties(parameters.get("properties", {}))
    description = noted(tool.description, unplain(parameters))
    return {"type": "function", "function": {"name": tool.name, "description": description, "parameters": parameters}}


def unplain(schema: Json) -> Json:
    """The keywords of a plain schema that shape a value, and that no template shows."""
    return {keyword: schema[keyword] for keyword in UNPLAIN_KEYWORDS if isinstance(schema.get(keyword), list | dict)}


def noted(description: str, unshown: Json) -> str:
    """A description that also gives these keywords, such as `The floor. (enum: [1, 2])`."""
    notes = [f"({keyword}: {to_json(value)})" for keyword, value in unshown.items()]
    return " ".join(filter(None, [description, *notes]))


class _Simplifier:
    """Makes the parts of one schema plain. A reference stays only where it recurs, or once enough has been copied."""

    def __init__(self, root: Json) -> None:
        self._references = References(root)
        # First uses have their own, so that one parameter's tangle of references cannot hide another's simple one.
        self._allowances = dict.fromkeys(("first", "again"), _GROWTH * len(to_json(root)))
        self._used: set[int] = set()  # the identities of the targets that have been copied
        self._inside: set[int] = set()  # and of those that are being copied now

    def plain(self, schema: Any, depth: int) -> Json:
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH:
            return {}
        chain, remainder = self._follow(schema)
        layers = [layer for link in reversed(chain) for layer in self._layers(link, depth + 1)]
        self._inside -= {id(target) for target in chain[1:]}
        return _typed(_merged([remainder, *layers]))

    def _follow(self, schema: Mapping[str, Any]) -> tuple[list[Mapping[str, Any]], Json]:
        """The schema and each that its references lead to in turn, and what stands for one that is not followed."""
        chain = [schema]
        while "$ref" in chain[-1]:
            target = self._references.target(chain[-1])
            if isinstance(target, bool):
                break
            if target is None or id(target) in self._inside or not self._afford(target):
                kind = target.get("type") if target else None
                is_named = kind in _TYPE_NAMES.values()
                return chain, {"type": kind if is_named else "object", "$ref": chain[-1]["$ref"]}
            self._inside.add(id(target))
            chain.append(target)
        return chain, {}

    def _afford(self, target: Mapping[str, Any]) -> bool:
        """Pay for one copy, unless too much has been copied already."""
        use = "again" if id(target) in self._used else "first"
        if self._allowances[use] <= 0:
            return False
        self._allowances[use] -= len(to_json(_without_bookkeeping(target))) + len(str(target.get("$ref", "")))
        self._used.add(id(target))
        return True

    def _layers(self, schema: Mapping[str, Any], depth: int) -> list[Json]:
        """Plain schemas that all hold of the value, with the one whose keywords win last."""
        own = _without_bookkeeping(schema)
        layers = [self.plain(each, depth) for each in _listed(own.pop("allOf", None))]
        for keyword in ("anyOf", "oneOf"):
            variants = [self.plain(each, depth) for each in _listed(own.pop(keyword, None))]
            real = [each for each in variants if each.get("type") != "null"]
            if len(real) < len(variants):
                own["nullable"] = True
            if len(real) == 1:
                layers += real
            elif real:
                own[keyword] = real
        if isinstance(own.get("items"), list):  # a tuple, as drafts before 2020 wrote it
            own["prefixItems"] = own.pop("items")
        if "prefixItems" in own:
            own["prefixItems"] = [self.plain(each, depth) for each in _listed(own["prefixItems"])]
        if "items" in own:
            own["items"] = self.plain(own["items"], depth)
        if isinstance(own.get("additionalProperties"), Mapping):
            own["additionalProperties"] = self.plain(own["additionalProperties"], depth) or True
        for keyword in ("properties", "patternProperties"):
            if keyword in own:
                named = own[keyword] if isinstance(own[keyword], Mapping) else {}
                own[keyword] = {name: self.plain(each, depth) for name, each in named.items()}
        if "const" in own:
            own["enum"] = [own.pop("const")]
        well_formed = {key: value for key, value in own.items() if isinstance(value, _KEYWORD_TYPES.get(key, object))}
        return [*layers, well_formed]


def _without_bookkeeping(schema: Mapping[str, Any]) -> Json:
    return {keyword: value for keyword, value in schema.items() if keyword not in _BOOKKEEPING}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _merged(layers: list[Json]) -> Json:
    merged = {keyword: value for layer in layers for keyword, value in layer.items()}
    if "properties" in merged:
        merged["properties"] = {name: each for layer in layers for name, each in layer.get("properties", {}).items()}
    if "required" in merged:
        names = (name for layer in layers for name in layer.get("required", ()) if isinstance(name, str))
        merged["required"] = list(dict.fromkeys(names))
    return merged


def _typed(schema: Json) -> Json:
    """With one string for its type, wherever that can be told."""
    names = schema.get("type") or _implied_types(schema)
    if isinstance(names, list) and names:
        real = [str(name) for name in names if name != "null"]
        if len(real) < len(names):
            schema["nullable"] = True
        schema["type"] = " | ".join(real) or "null"
    if schema.get("type") == "object":
        schema.setdefault("properties", {})  # or Gemma's template takes the other keywords for properties
    return schema


def _implied_types(schema: Json) -> list[str]:
    if "properties" in schema:
        return ["object"]
    if "items" in schema or "prefixItems" in schema:
        return ["array"]
    return list(dict.fromkeys(_TYPE_NAMES.get(type(value), "null") for value in schema.get("enum", ())))
