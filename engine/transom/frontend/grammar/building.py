"""Builds llguidance grammars, and refuses what cannot be enforced. It runs in a worker, since llguidance may crash."""

import json
from collections.abc import Mapping
from typing import Any

from transom.errors import RequestError
from transom.frontend.conversation.tools import Json, Tool, Toolbox, to_json
from transom.frontend.grammar.schemas import tightened
from transom.frontend.grammar.trial import MAX_CHARACTERS, problem_with

# Space is bounded, or a model could write it for ever. An answer may be indented.
_ANSWER_SPACING = {"whitespace_pattern": r" |\n[ \t]{0,24}"}
_ARGUMENT_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OPEN_OBJECT_KEYS = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "allOf", "$ref"}
_KINDS = "json, json_object, regex, choice or grammar"

literal = to_json  # Lark's strings are JSON's


class Grammar:
    """One reply's grammar: rules in Lark, which may refer to the caller's grammar for the answer."""

    def __init__(self, structured_outputs: Mapping[str, Any] | None) -> None:
        self.answer = "@answer" if structured_outputs is not None else ""
        self._answer = [] if structured_outputs is None else [_answer(structured_outputs) | {"name": "answer"}]
        self._lines = ["TEXT: /(?s:.+)/"]
        self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def define(self, name: str, body: str, options: str = "") -> str:
        self._lines.append(f"{name}{options}: {body}")
        return name

    def rule(self, body: str, options: str = "") -> str:
        return self.define(self.new_name(), body, options)

    def terminal(self, body: str) -> str:
        return self.define(self.new_name().upper(), body)

    def json_rule(self, schema: Json) -> str:
        return self.rule(f"%json {to_json(_for_llguidance(schema, _ARGUMENT_SPACING))}")

    def arguments_schema(self, tool: Tool, toolbox: Toolbox) -> Json:
        """What a call must fit, checked. Arguments that a tool does not list are left out unless it invites them."""
        if not (tool.strict or toolbox.required):
            return {"type": "object"}
        schema = tool.parameters
        _checked([{"json_schema": _for_llguidance(schema, _ARGUMENT_SPACING)}], f"The tool {tool.name}", "tools")
        listed = "properties" in schema and set(schema.get("required", ())) <= set(schema["properties"])
        return schema | {"additionalProperties": False} if listed and not _OPEN_OBJECT_KEYS & set(schema) else schema

    def compiled(self, start: str) -> str:
        if start.strip() == self.answer:
            return json.dumps({"grammars": self._answer})
        own = {"lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        return _checked([own, *self._answer], "The grammar of this reply", "tools", names_tokens=True)


def _answer(structured_outputs: Mapping[str, Any]) -> Json:
    import llguidance

    from transom.frontend.grammar.gbnf import as_lark

    subject = "The structured output's"
    param = "structured_outputs"
    given = [(kind, value) for kind, value in structured_outputs.items() if value is not None and value is not False]
    try:
        match given:
            case [("json_object", True)]:
                grammar: Json = {"json_schema": {"type": "object", "x-guidance": _ANSWER_SPACING}}
            case [("json", str() | Mapping() as schema)]:
                grammar = {"json_schema": _for_llguidance(_object(schema), _ANSWER_SPACING)}
            case [("regex", str(pattern))]:
                grammar = {"lark_grammar": f"start: /{llguidance.regex_to_lark(pattern, 'dw')}/"}
            case [("choice", [_, *_] as choices)] if all(isinstance(choice, str) for choice in choices):
                grammar = {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}"}
            case [("grammar", str(source))] if len(source) <= MAX_CHARACTERS:
                grammar = {"lark_grammar": as_lark(source)}
            case _:
                raise RequestError(f"structured_outputs needs a valid value for exactly one of {_KINDS}.", param)
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # llguidance's GBNF reader raises nothing more exact
        raise unenforceable(f"{subject} {given[0][0]}", str(error), param) from None
    _checked([grammar], f"{subject} {'schema' if 'json_schema' in grammar else given[0][0]}", param)
    return grammar


def _for_llguidance(schema: Mapping[str, Any], spacing: Json) -> Json:
    return {**tightened(schema), "x-guidance": spacing}


def _object(schema: str | Mapping[str, Any]) -> Mapping[str, Any]:
    parsed = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(parsed, Mapping):
        raise ValueError("a schema must be a JSON object")
    return parsed


def _checked(grammars: list[Json], subject: str, param: str, names_tokens: bool = False) -> str:
    text = json.dumps({"grammars": grammars})
    if problem := problem_with(text, names_tokens):
        raise unenforceable(subject, problem, param)
    return text


def unenforceable(subject: str, problem: str, param: str) -> RequestError:
    cause = problem if len(problem) < 400 else f"{problem[:150]} ... {problem[-200:]}"
    return RequestError(f"{subject} cannot be enforced: {cause.rstrip('.')}.", param)
