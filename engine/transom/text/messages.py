"""Checks OpenAI-style messages, and reduces each to a role and a string."""

from collections.abc import Mapping, Sequence
from typing import Any

from transom.errors import RequestError

Message = dict[str, str]

_ROLES = ("system", "developer", "user", "assistant")


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    if not messages:
        raise RequestError("messages must not be empty.", "messages")
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain(message: Mapping[str, Any], where: str) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if role in ("tool", "function") or (role and (message.get("tool_calls") or message.get("function_call"))):
        raise RequestError(f"{where}: tool calls and tool results are not supported.", "messages")
    if role not in _ROLES:
        raise RequestError(f"{where} needs a role, one of {', '.join(_ROLES)}.", "messages")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_part_text(part, where) for part in content)
    elif content is None and role == "assistant":
        content = ""
    if not isinstance(content, str):
        raise RequestError(f"{where} needs content: a string, or a list of text parts.", "messages")
    name = message.get("name")
    return {"role": role, "content": content} | ({"name": name} if isinstance(name, str) else {})


def _part_text(part: Any, where: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal"):
        raise RequestError(
            f"{where}: only text parts are supported, and this one's type is {str(kind)[:40]!r}.", "messages"
        )
    if not isinstance(text := part.get(kind), str):
        raise RequestError(f"{where}: a {kind} part needs a string named {kind}.", "messages")
    return text
