"""From a JSON schema to Lark rules for Gemma 4's arguments: bare keys in order, and strings between quote tokens.

A part of a schema with any keyword that is not handled here is left to llguidance, and so is written as JSON.
The parser reads both notations.
"""

from collections import deque
from typing import Any

from transom.frontend.conversation.references import References
from transom.frontend.conversation.tools import Json, to_json
from transom.frontend.formats.arguments import spelled_key
from transom.frontend.grammar.building import Grammar, literal

_KEY_CHARACTER = r'[^\x00-\x1f\s:,{}\[\]"]'
# What stands between the colons of a key that no schema lists, such as `og`, `/users/{id}` or `tags[]`.
_KEY_WORD = rf"/{_KEY_CHARACTER}({_KEY_CHARACTER}| |\{{[A-Za-z0-9_]*\}}|\[[A-Za-z0-9_]*\])*/"
# The keywords that limit a value. JSON Schema takes any other for a remark, or for a place to keep definitions.
_CONSTRAINTS = {
    *("$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("type", "enum", "const", "multipleOf", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains"),
    *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
_OWN_KEYWORDS = {
    "string": {"minLength", "maxLength"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}


class _NeedsWholeSchemaError(Exception):
    """A part that is left to llguidance has a reference, which means nothing away from its root."""


class GemmaNotation:
    """Adds to a grammar the rules for the arguments of its tools."""

    def __init__(self, grammar: Grammar, quote: str) -> None:
        self._grammar = grammar
        self._quote = quote
        self._names: dict[int, str] = {}  # by a schema's identity, so that each has one rule however it is reached
        self._schemas: list[Any] = []  # keeps those identities from being used again
        self._undefined: deque[tuple[str, Any]] = deque()  # a queue, since a chain of references may be of any length
        self._key_word = grammar.terminal(_KEY_WORD)
        self._any = grammar.new_name()
        scalar = grammar.json_rule({"type": ["number", "boolean", "null"]})
        grammar.define(self._any, f"{scalar} | {self._string({})} | {self._array({})} | {self._object({})}")

    def rule(self, schema: Json) -> str:
        """`schema` has passed llguidance's own checks."""
        references = References(schema)
        self._names.clear()  # two tools can share a part, whose references mean something else in each
        root = self._value(schema)
        try:
            while self._undefined:
                name, part = self._undefined[0]
                self._grammar.define(name, self._body(part, references))
                self._undefined.popleft()
        except _NeedsWholeSchemaError:
            for unused, _ in self._undefined:
                self._grammar.define(unused, self._any)
            self._undefined.clear()
            return self._grammar.json_rule(schema)
        return root

    def _value(self, schema: Any) -> str:
        """The name of a schema's rule, which is defined later."""
        if schema is True:
            return self._any
        if id(schema) not in self._names:
            self._names[id(schema)] = self._grammar.new_name()
            self._schemas.append(schema)
            self._undefined.append((self._names[id(schema)], schema))
        return self._names[id(schema)]

    def _body(self, schema: Any, references: References) -> str:
        if schema is False:
            raise _NeedsWholeSchemaError
        keywords = schema.keys() & _CONSTRAINTS
        if not keywords:
            return self._any
        if keywords == {"$ref"} and (target := references.target(schema)) is not None:
            return self._value(target)
        if body := self._own_notation(schema, keywords):
            return body
        if '"$ref"' in to_json(schema):
            raise _NeedsWholeSchemaError
        return self._grammar.json_rule(schema)

    def _own_notation(self, schema: Json, keywords: set[str]) -> str | None:
        kind = schema.get("type")
        if keywords == {"anyOf"}:
            return " | ".join(map(self._value, schema["anyOf"]))
        if keywords - {"type"} in ({"enum"}, {"const"}):
            values = schema["enum"] if "enum" in keywords else [schema["const"]]
            if kind in (None, "string") and all(isinstance(value, str) and value for value in values):
                return self._quoted(self._grammar.terminal(" | ".join(map(literal, values))))
            return None
        if isinstance(kind, list):
            return " | ".join(self._value({"type": each}) for each in kind) if keywords == {"type"} else None
        if kind not in _OWN_KEYWORDS or not keywords <= {"type", *_OWN_KEYWORDS[kind]}:
            return None
        return {"string": self._string, "array": self._array, "object": self._object}[kind](schema)

    def _string(self, schema: Json) -> str | None:
        least = int(schema.get("minLength", 0))
        most = schema.get("maxLength")
        if most == 0:
            return None
        if least <= 1 and most is None:
            text = "TEXT"
        else:
            text = self._grammar.terminal(f"/(?s:.{_repeats(max(least, 1), most)})/")
        return self._quoted(text if least else f"{text}?")

    def _array(self, schema: Json) -> str | None:
        least = int(schema.get("minItems", 0))
        most = schema.get("maxItems")
        items = schema.get("items", True)
        if most == 0 or not (items is True or isinstance(items, dict)):
            return None
        item = self._value(items)
        listed = item
        if most != 1:
            most_after_first = None if most is None else most - 1
            listed += f' ("," {item}){_repeats(max(least - 1, 0), most_after_first)}'
        return f'"[" {listed} "]"' if least else f'"[" ({listed})? "]"'

    def _object(self, schema: Json) -> str | None:
        properties = schema.get("properties", {})
        required = set(schema.get("required", ()))
        others = schema.get("additionalProperties", "properties" not in schema)
        if not required <= properties.keys() or (properties and others is not False):
            return None
        if others is not False:
            member = f'(({self._key_word} ":")+ | {self._string({})} ":") {self._value(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From the last property back: `first` opens with whichever one comes first, and `later` follows another.
        first = '"}"'
        later = '"}"'
        for name in sorted(properties, key=lambda name: spelled_key(name).lower(), reverse=True):
            member = f"{self._key(name)} {self._value(properties[name])} {later}"
            first = self._grammar.rule(member if name in required else f"{member} | {first}")
            later = self._grammar.rule(f'"," {member}' if name in required else f'"," {member} | {later}')
        return f'"{{" {first}'

    def _key(self, name: str) -> str:
        """With its colon, as the template writes it."""
        if spelled_key(name) == name:
            return literal(f"{name}:")
        return f'{self._quoted(literal(name) if name else "")} ":"'

    def _quoted(self, text: str) -> str:
        return f"{self._quote} {text} {self._quote}"


def _repeats(least: int, most: float | None) -> str:
    return f"{{{least},}}" if most is None else f"{{{least},{int(most)}}}"
