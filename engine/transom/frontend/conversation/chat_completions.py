"""Reads messages and tools in the shapes of OpenAI's chat completions, which `LLM.chat` also takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from transom.frontend.conversation.messages import (
    ROLES,
    Call,
    History,
    ImagePart,
    Message,
    Part,
    Parts,
    checked_call,
    checked_message,
)
from transom.frontend.conversation.refusals import quoted, refusal
from transom.frontend.conversation.tools import Toolbox, ToolList


def read_messages(given: Sequence[Any]) -> list[Message]:
    history = History()
    for index, entry in enumerate(given):
        where = f"messages[{index}]"
        role = _string(entry, "role") if isinstance(entry, Mapping) else None
        if role == "function" or (role and entry.get("function_call")):
            raise refusal(where, "uses function_call, which is not supported; use tool_calls")
        if role == "tool":
            history.add_result(entry.get("tool_call_id"), _parts(entry, where), where)
        elif role in ROLES:
            history.add(_message(entry, where))
        else:
            raise refusal(where, f"needs a role, one of {', '.join(ROLES)}, tool")
    return history.messages


def read_toolbox(given: Sequence[Any], choice: Any, *, parallel: bool) -> Toolbox:
    tools = ToolList()
    for index, entry in enumerate(given):
        where = f"tools[{index}]"
        function = _function(entry)
        if not function or entry.get("type", "function") != "function":
            raise refusal(where, "must be a function tool, with a name")
        tools.add(
            where,
            name=function.get("name"),
            description=function.get("description"),
            parameters=function.get("parameters"),
            strict=function.get("strict"),
        )
    match choice:
        case "auto" | "required" | "none":
            return tools.toolbox(choice, parallel=parallel)
        case {"type": "function"}:
            return tools.forcing(_function(choice).get("name"))
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            return tools.toolbox(mode, parallel=parallel, only=[_function(entry).get("name") for entry in listed])
    raise refusal("tool_choice", "must be auto, none, required, a function or allowed_tools")


def _message(entry: Mapping[str, Any], where: str) -> Message:
    message = checked_message(where, ROLES[entry["role"]], _parts(entry, where))
    message.name = _string(entry, "name")
    if message.role == "assistant":
        message.reasoning = _string(entry, "reasoning") or _string(entry, "reasoning_content") or ""
        calls = entry.get("tool_calls") or []
        listed = calls if isinstance(calls, list) else [calls]
        message.calls = [_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(listed)]
    return message


def _parts(entry: Mapping[str, Any], where: str) -> Parts:
    content = entry.get("content")
    if content is None and entry["role"] in ("assistant", "tool"):
        return []
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise refusal(where, "needs content: a string, or a list of parts")
    return [_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]


def _part(part: Any, where: str) -> Part:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return ImagePart(url)
        case {"type": "image_url"}:
            raise refusal(where, "is an image_url part, and needs a url")
        case {"type": "text" | "refusal" as kind}:
            raise refusal(where, f"is a {kind} part, and needs a string named {kind}")
    kind = part.get("type") if isinstance(part, Mapping) else None
    raise refusal(where, f"has the type {quoted(kind)}, but only text and image_url parts are supported")


def _call(entry: Any, where: str) -> Call:
    function = _function(entry)
    if not function:
        raise refusal(where, "needs a function with a name")
    return checked_call(where, call_id=entry.get("id"), name=function.get("name"), arguments=function.get("arguments"))


def _function(entry: Any) -> Mapping[str, Any]:
    """Of a tool, a call or a choice. It is empty if there is none."""
    function = entry.get("function") if isinstance(entry, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _string(entry: Mapping[str, Any], key: str) -> str | None:
    value = entry.get(key)
    return value if isinstance(value, str) else None
