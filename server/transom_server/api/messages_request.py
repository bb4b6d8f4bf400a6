"""From a request to Anthropic's Messages API to a chat."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field

from transom.frontend.chat import Chat, checked_effort
from transom.frontend.conversation.messages import (
    Call,
    History,
    ImagePart,
    Message,
    Part,
    Parts,
    Role,
    checked_call,
    checked_message,
)
from transom.frontend.conversation.refusals import quoted, refusal
from transom.frontend.conversation.tools import Json, Toolbox, ToolList
from transom.params import SamplingParams
from transom_server.api.schema import AgentBody, Objects, structured_outputs

# Claude Code opens its system prompt with this line. It changes with every request, which would defeat the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class MessagesBody(AgentBody):
    """The body of `/v1/messages` and of its `count_tokens`."""

    route_names: ClassVar = {
        "prompt": ("messages",),
        "stop": ("stop_sequences",),
        "structured_outputs": ("output_format", "output_config"),
    }

    messages: Objects
    system: str | Objects = ""
    stop_sequences: Annotated[list[str], Field(fail_fast=True)] | None = None
    tool_choice: Json = Field({"type": "auto"})
    thinking: Json = Field({})
    output_config: Json = Field({})
    output_format: Json | None = None  # the older place of `output_config.format`

    def sampling_params(self) -> SamplingParams:
        if self.output_config.get("format"):
            answer = structured_outputs(self.output_config["format"], "output_config")
        else:
            answer = structured_outputs(self.output_format, "output_format")
        return self.params(stop=self.stop_sequences, structured_outputs=answer)

    def chat(self) -> Chat:
        messages = self._messages()
        ends_with_reply = bool(messages) and messages[-1].role == "assistant" and not messages[-1].calls
        return Chat(
            messages=messages,
            toolbox=self._toolbox(),
            continue_final_message=ends_with_reply,
            variables=self.chat_template_kwargs,
            reasoning_effort=self._effort(),
        )

    def _messages(self) -> list[Message]:
        if not self.messages:
            raise refusal("messages", "must not be empty")
        history = History()
        _read_content(history, "system", self.system, "system")
        for index, entry in enumerate(self.messages):
            role = entry.get("role")
            if role not in ("user", "assistant", "system"):
                raise refusal(f"messages[{index}].role", "must be user, assistant or system")
            _read_content(history, role, entry.get("content"), f"messages[{index}].content")
        return history.messages

    def _toolbox(self) -> Toolbox:
        tools = ToolList()
        for index, tool in enumerate(self.tools):
            # A tool of any other type runs on Anthropic's servers, or has a schema that only its models know.
            if tool.get("type") in (None, "custom"):
                tools.add(
                    f"tools[{index}]",
                    name=tool.get("name"),
                    description=tool.get("description"),
                    parameters=tool.get("input_schema"),
                    strict=tool.get("strict"),
                )
        parallel = not self.tool_choice.get("disable_parallel_tool_use")
        match self.tool_choice:
            case {"type": "auto" | "none" as mode}:
                return tools.toolbox(mode, parallel=parallel)
            case {"type": "any"}:
                return tools.toolbox("required", parallel=parallel)
            case {"type": "tool", "name": str(name)}:
                return tools.forcing(name)
        raise refusal("tool_choice", "must have the type auto, any, none, or tool with a name")

    def _effort(self) -> str | None:
        if not self.thinking:
            return None
        if self.thinking.get("type") == "disabled":
            return "none"
        return checked_effort(self.output_config.get("effort") or "medium", "output_config.effort")


def _read_content(history: History, role: Role, content: Any, where: str) -> None:
    """Add any tool results, and then the rest of the message."""
    parts: Parts = []
    thoughts: list[str] = []
    calls: list[Call] = []
    has_results = False
    for block, place in _blocks(content, where):
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "tool_use"}:
                call = checked_call(
                    place, call_id=block.get("id"), name=block.get("name"), arguments=block.get("input")
                )
                calls.append(call)
            case {"type": "tool_result"}:
                history.add_result(block.get("tool_use_id"), _result(block, place), place)
                has_results = True
            case {"type": str(kind)} if kind == "redacted_thinking" or kind.endswith(("_tool_use", "_tool_result")):
                pass  # what another server did
            case {"type": "text", "text": str(text)}:
                if role == "system":
                    text = _BILLING_LINE.sub("", text)
                if text:
                    parts.append(text)
            case _:
                parts.append(_part(block, place))
    message = checked_message(where, role, parts)
    if role == "assistant":
        message.reasoning = "\n\n".join(thoughts)
        message.calls = calls
    if message.parts or message.calls or (role == "user" and not has_results):
        history.add(message)


def _blocks(content: Any, where: str) -> Iterator[tuple[Any, str]]:
    """Each block, and its place in the request."""
    if isinstance(content, str):
        yield {"type": "text", "text": content}, where
    elif isinstance(content, list):
        yield from ((block, f"{where}[{index}]") for index, block in enumerate(content))
    else:
        raise refusal(where, "must be a string or a list of blocks")


def _result(block: Json, where: str) -> Parts:
    parts = [_part(inner, place) for inner, place in _blocks(block.get("content") or [], f"{where}.content")]
    return ["Error:", *parts] if block.get("is_error") else parts


def _part(block: Any, where: str) -> Part:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return name
        case {"type": "image", "source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            return ImagePart(f"data:{media_type};base64,{data}")
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return ImagePart(url)
    kind = block.get("type") if isinstance(block, dict) else None
    raise refusal(where, f"is a block of type {quoted(kind)}, which is malformed or not supported")
