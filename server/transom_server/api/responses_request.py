"""From a request to OpenAI's Responses API to a chat."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import Field

from transom.frontend.chat import Chat, checked_effort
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
from transom.frontend.conversation.tools import Json, Toolbox, ToolList
from transom.params import SamplingParams
from transom_server.api.schema import AgentBody, Objects, require, structured_outputs

# A stateless client hands `encrypted_content` back untouched, so a thought can travel there. This marks it as ours.
PLAIN_THOUGHT = "plain:"

_STATEFUL = "is not supported, because the server stores nothing; send the whole conversation as input"
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_OWN_TOOL_TYPES = ("function", "custom")  # the others are hosted


@dataclass(frozen=True)
class DeclaredTool:
    """A tool as the client knows it. The model sees a function, with the namespace in its name."""

    fields: Json
    namespace: Any
    where: str

    @property
    def full_name(self) -> Any:
        return _full_name(self.fields, self.namespace)

    @property
    def is_custom(self) -> bool:
        return bool(self.fields["type"] == "custom")


class ResponsesBody(AgentBody):
    """The body of `/v1/responses`."""

    route_names: ClassVar = {
        "prompt": ("input",),
        "messages": ("input",),
        "max_tokens": ("max_output_tokens",),
        "structured_outputs": ("text",),
    }

    input: str | Objects
    instructions: str | None = None
    max_output_tokens: int | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = Field({})
    text: Json = Field({})
    include: list[Any] = Field([])
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: bool = False
    top_logprobs: int = 0

    def sampling_params(self) -> SamplingParams:
        for name in ("previous_response_id", "conversation", "prompt", "background"):
            if getattr(self, name):
                raise refusal(name, _STATEFUL)
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        require(not scored, "For top_logprobs and other log-probabilities, use chat completions.", "top_logprobs")
        answer = structured_outputs(self.text.get("format"), "text")
        return self.params(max_tokens=self.max_output_tokens, structured_outputs=answer)

    @functools.cached_property
    def declared_tools(self) -> list[DeclaredTool]:
        """Those of `tools`, and those that input items add."""
        listed = list(_objects(self.tools, "tools"))
        for item, where in self._items():
            if item.get("type") == "additional_tools":
                listed += _objects(item.get("tools"), f"{where}.tools")
        declared = []
        for tool, where in listed:
            if tool.get("type") == "namespace":
                members = _objects(tool.get("tools"), f"{where}.tools")
                declared += [DeclaredTool(member, tool.get("name"), place) for member, place in members]
            else:
                declared.append(DeclaredTool(tool, None, where))
        return [tool for tool in declared if tool.fields.get("type") in _OWN_TOOL_TYPES]

    def chat(self) -> Chat:
        return Chat(
            messages=self._messages(),
            toolbox=self._toolbox(),
            variables=self.chat_template_kwargs,
            reasoning_effort=checked_effort(self.reasoning.get("effort"), "reasoning.effort"),
            messages_field="input",
        )

    def _items(self) -> Iterator[tuple[Json, str]]:
        if isinstance(self.input, str):
            yield {"role": "user", "content": self.input}, "input"
        else:
            yield from _objects(self.input, "input")

    def _messages(self) -> list[Message]:
        if self.input == []:
            raise refusal("input", "must not be empty")
        reader = _InputReader(self.instructions)
        for item, where in self._items():
            reader.read(item, where)
        return reader.finish()

    def _toolbox(self) -> Toolbox:
        tools = ToolList()
        for tool in self.declared_tools:
            tools.add(
                tool.where,
                name=tool.full_name,
                description=_custom_description(tool.fields) if tool.is_custom else tool.fields.get("description"),
                parameters=_CUSTOM_PARAMETERS if tool.is_custom else tool.fields.get("parameters"),
                strict=tool.fields.get("strict"),
            )
        choice: Any = self.tool_choice
        match choice:
            case "auto" | "required" | "none":
                return tools.toolbox(choice, parallel=self.parallel_tool_calls)
            case {"type": "function" | "custom"}:
                return tools.forcing(_full_name(choice, choice.get("namespace")))
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode}:
                names = [
                    _full_name(tool, tool.get("namespace"))
                    for tool, _ in _objects(choice.get("tools"), "tool_choice.tools")
                    if tool.get("type") in _OWN_TOOL_TYPES
                ]
                return tools.toolbox(mode, parallel=self.parallel_tool_calls, only=names)
        raise refusal("tool_choice", "must be auto, none, required, a function, a custom tool or allowed_tools")


class _InputReader:
    """Reads input items into messages. The thoughts, text and calls of one reply are several items, and one message."""

    def __init__(self, instructions: str | None) -> None:
        self._history = History()
        self._thoughts: list[str] = []
        self._parts: Parts = []
        self._calls: list[Call] = []
        if instructions:
            self._history.add(Message("system", [instructions]))

    def read(self, item: Json, where: str) -> None:
        match kind := item.get("type") or "message":
            case "message":
                self._read_message(item, where)
            case "reasoning":
                self._thoughts += _thoughts(item, where)
            case "function_call" | "custom_tool_call":
                name = _full_name(item, item.get("namespace"))
                arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
                self._calls.append(checked_call(where, call_id=item.get("call_id"), name=name, arguments=arguments))
            case "function_call_output" | "custom_tool_call_output":
                self._end_reply()
                self._history.add_result(item.get("call_id"), _parts(item.get("output"), f"{where}.output"), where)
            case "item_reference" | "compaction":
                raise refusal(where, f"is an item of type {kind}, which {_STATEFUL}")
            case _ if not _records_a_hosted_tool(str(kind)):
                raise refusal(where, f"is an item of type {quoted(kind)}, which is not supported")

    def finish(self) -> list[Message]:
        self._end_reply()
        return self._history.messages

    def _read_message(self, item: Json, where: str) -> None:
        role = ROLES.get(str(item.get("role")))
        if role is None:
            raise refusal(f"{where}.role", f"must be one of {', '.join(ROLES)}")
        message = checked_message(where, role, _parts(item.get("content"), f"{where}.content"))
        if role == "assistant":
            self._parts += message.parts
        else:
            self._end_reply()
            self._history.add(message)

    def _end_reply(self) -> None:
        if self._parts or self._calls:
            reply = Message("assistant", self._parts, reasoning="\n\n".join(self._thoughts), calls=self._calls)
            self._history.add(reply)
        self._thoughts = []
        self._parts = []
        self._calls = []


def _records_a_hosted_tool(item_type: str) -> bool:
    return item_type.endswith(("_call", "_output", "_tools")) or item_type.startswith("mcp_")


def _full_name(named: Json, namespace: Any) -> Any:
    name = named.get("name")
    return f"{namespace}__{name}" if namespace and isinstance(name, str) else name


def _objects(listed: Any, where: str) -> Iterator[tuple[Json, str]]:
    """Each object of a list that may be left out, and its place in the request."""
    if not listed:
        return
    if not isinstance(listed, list) or not all(isinstance(each, dict) for each in listed):
        raise refusal(where, "must be a list of objects")
    for index, each in enumerate(listed):
        yield each, f"{where}[{index}]"


def _custom_description(tool: Json) -> str:
    note = "Pass the raw text as the string `input`."
    match tool.get("format"):
        case {"syntax": str(syntax), "definition": str(definition)}:
            note += f" It must fit this {syntax} grammar:\n{definition}"
    return f"{tool.get('description') or ''}\n{note}".strip()


def _thoughts(item: Json, where: str) -> list[str]:
    carried = item.get("encrypted_content")
    if isinstance(carried, str) and carried.startswith(PLAIN_THOUGHT):
        return [carried.removeprefix(PLAIN_THOUGHT)]
    key = "content" if item.get("content") else "summary"
    return [part["text"] for part, _ in _objects(item.get(key), f"{where}.{key}") if isinstance(part.get("text"), str)]


def _parts(content: Any, where: str) -> Parts:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        raise refusal(where, "must be a string or a list of parts")
    return [_part(part, f"{where}[{index}]") for index, part in enumerate(content)]


def _part(part: Any, where: str) -> Part:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": "input_image", "image_url": str(url)}:
            return ImagePart(url)
    kind = part.get("type") if isinstance(part, dict) else None
    raise refusal(where, f"is a part of type {quoted(kind)}, which is malformed or not supported")
