"""Tools, in the one shape that every protocol's are read into, and the JSON of their calls."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transom.errors import RequestError
from transom.frontend.conversation.refusals import quoted, refusal

Json = dict[str, Any]

MAX_TOOLS = 1024
MAX_ARGUMENT_DEPTH = 128  # templates and JSON writers recurse, so they fail on some of what `json.loads` takes
TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,256}")


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: Json  # the JSON schema of an object
    strict: bool


@dataclass(frozen=True, kw_only=True)
class Toolbox:
    """A chat's tools, and what its reply may do with them.

    The prompt shows all of `tools` whatever the choice, so that a change of choice keeps the cache.
    """

    tools: list[Tool] = field(default_factory=list)
    allowed: list[Tool] = field(default_factory=list)
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        return self.required or len(self.allowed) < len(self.tools) or any(tool.strict for tool in self.allowed)


class ToolList:
    """Checks a request's tools one by one, and then its choice among them."""

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}

    def add(self, where: str, *, name: Any, description: Any, parameters: Any, strict: Any) -> None:
        if len(self._tools) == MAX_TOOLS:
            raise refusal(where, f"is one too many: a request may have at most {MAX_TOOLS} tools")
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise refusal(where, "needs a name of 1 to 256 letters, digits or any of _ . : -")
        if name in self._tools:
            raise refusal(where, f"makes two tools named {name}")
        if description and not isinstance(description, str):
            raise refusal(where, "has a description that is not a string")
        if parameters and not _describes_an_object(parameters):
            raise refusal(where, "needs parameters that are the JSON schema of an object")
        schema = {**(parameters or {"properties": {}}), "type": "object"}
        self._tools[name] = Tool(name=name, description=description or "", parameters=schema, strict=strict is True)

    def toolbox(self, mode: str, *, parallel: bool, only: Iterable[Any] | None = None) -> Toolbox:
        """`mode` is auto, required or none. `only` names the tools to choose from, if not all."""
        tools = list(self._tools.values())
        if mode == "none":
            allowed = []
        elif only is None:
            allowed = tools
        else:
            allowed = list({tool.name: tool for tool in map(self._named, only)}.values())
        if mode == "required" and not allowed:
            raise RequestError("tool_choice requires a call, but there is no tool to call.", "tool_choice")
        return Toolbox(tools=tools, allowed=allowed, required=mode == "required", parallel=parallel)

    def forcing(self, name: Any) -> Toolbox:
        """For exactly one call of this tool."""
        return self.toolbox("required", parallel=False, only=[name])

    def _named(self, name: Any) -> Tool:
        if not isinstance(name, str):
            raise refusal("tool_choice", "needs a function with a name")
        if name not in self._tools:
            raise refusal("tool_choice", f"names {quoted(name)}, which is not in tools")
        return self._tools[name]


def _describes_an_object(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    kind = schema.get("type", "object")
    return "object" in kind if isinstance(kind, list) else bool(kind == "object")


def arguments_object(text: str) -> Json:
    """Text that is no JSON object is wrapped, not refused: a model wrote it, and an agent has to be able to go on."""
    try:
        value = json.loads(text.strip() or "{}", parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, dict) and _depth(value) <= MAX_ARGUMENT_DEPTH:
        return value
    return {"INVALID_JSON": text}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _depth(value: Json) -> int:
    depth = 0
    level: list[Any] = [value]
    while level:
        depth += 1
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        level = [child for child in children if isinstance(child, dict | list)]
    return depth


def to_json(value: Any) -> str:
    """For a prompt, where an escaped character would be harder for a model to read."""
    return json.dumps(value, ensure_ascii=False)
