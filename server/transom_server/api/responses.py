"""`/v1/responses`, stateless."""

import itertools
import time
from collections.abc import Iterable, Iterator

from fastapi import APIRouter, Response

from transom.errors import TransomError
from transom.frontend.conversation.tools import Json, arguments_object
from transom.frontend.output import ToolCall
from transom_server.api.blocks import BlocksReply, ContentBlock
from transom_server.api.dependencies import ExchangeDependency, JsonRoute, ServiceDependency
from transom_server.api.responses_request import PLAIN_THOUGHT, DeclaredTool, ResponsesBody
from transom_server.generation import Generation
from transom_server.service import Service

router = APIRouter(route_class=JsonRoute)

_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = ("instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p", "tool_choice", "tools")


class _ResponsesReply(BlocksReply[ResponsesBody]):
    """A reply as OpenAI's response object, or as its events."""

    def __init__(self, service: Service, request: ResponsesBody, generation: Generation) -> None:
        super().__init__(service, request, generation)
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._tools = {tool.full_name: tool for tool in request.declared_tools}

    def body_object(self) -> Json:
        generation = self.generation
        cut_short = self.last.finish_reason == "length"
        return self._response("incomplete" if cut_short else "completed") | {
            "output": [self._item(block, done=True) for block in self.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "usage": {
                "input_tokens": generation.work.prompt_tokens,
                "input_tokens_details": {"cached_tokens": generation.work.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": generation.work.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
                "total_tokens": generation.work.prompt_tokens + generation.work.generated_tokens,
            },
        }

    def framed(self, events: Iterable[Json]) -> bytes:
        return super().framed(event | {"sequence_number": next(self._numbers)} for event in events)

    def first_events(self) -> bytes:
        response = self._response("in_progress")
        return self.framed({"type": f"response.{name}", "response": response} for name in ("created", "in_progress"))

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, done=False)}
        if block.kind != "call":
            yield _event(block, "content_part.added", part=_part(block, ""))

    def grew(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if not self._is_custom(block):  # its input is only known once the arguments around it are whole
            yield _event(block, f"{_EVENT_NAMES[block.kind]}.delta", delta=text)

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        item = self._item(block, done=True)
        if self._is_custom(block):
            yield _event(block, "custom_tool_call_input.delta", delta=item["input"])
            yield _event(block, "custom_tool_call_input.done", input=item["input"])
        elif block.kind == "call":
            yield _event(block, "function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            yield _event(block, f"{_EVENT_NAMES[block.kind]}.done", text=block.text)
            yield _event(block, "content_part.done", part=item["content"][0])
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ended(self, error: TransomError | None) -> Iterator[Json]:
        if error:
            response = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        else:
            response = self.body_object()
        yield {"type": f"response.{response['status']}", "response": response}

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.model_name,
            "output": [],
            "store": False,
            "text": {"format": {"type": "text"}} | self.request.text,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **{name: getattr(self.request, name) for name in _ECHOED},
        }

    def _item(self, block: ContentBlock, done: bool) -> Json:
        text = block.text if done else ""
        item: Json = {"id": _item_id(block), "status": _status(block, done)}
        if block.call:
            return item | self._call_fields(block, block.call, text)
        item["content"] = [_part(block, text)] if done else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if done and "reasoning.encrypted_content" in self.request.include:
            item["encrypted_content"] = PLAIN_THOUGHT + text
        return item | {"type": "reasoning", "summary": []}

    def _call_fields(self, block: ContentBlock, call: ToolCall, arguments: str) -> Json:
        fields: Json = {"call_id": call.id, "name": call.name}
        tool = self._tool(block)
        if tool and tool.namespace:
            fields |= {"name": tool.fields["name"], "namespace": tool.namespace}
        if tool and tool.is_custom:
            given = arguments_object(arguments).get("input")
            return fields | {"type": "custom_tool_call", "input": given if isinstance(given, str) else arguments}
        return fields | {"type": "function_call", "arguments": arguments}

    def _tool(self, block: ContentBlock) -> DeclaredTool | None:
        """None also for a call of a tool that the model made up."""
        return self._tools.get(block.call.name) if block.call else None

    def _is_custom(self, block: ContentBlock) -> bool:
        tool = self._tool(block)
        return tool is not None and tool.is_custom


def _status(block: ContentBlock, done: bool) -> str:
    if not done:
        return "in_progress"
    return "incomplete" if block.cut_short else "completed"


def _item_id(block: ContentBlock) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _part(block: ContentBlock, text: str) -> Json:
    extra: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _EVENT_NAMES[block.kind], "text": text} | extra


def _event(block: ContentBlock, kind: str, **fields: object) -> Json:
    event = {"type": f"response.{kind}", "item_id": _item_id(block), "output_index": block.index, **fields}
    if kind.startswith("output_text"):
        event["logprobs"] = []
    if block.kind != "call":
        event["content_index"] = 0
    return event


@router.post("/v1/responses")
async def create_response(body: ResponsesBody, service: ServiceDependency, exchange: ExchangeDependency) -> Response:
    service.check_model(body.model)
    params = body.sampling_params()
    chat = await service.off_loop(body.chat, len(exchange.body))
    with body.naming_what_was_sent():
        generation = await service.generate([chat], params, exchange)
    return _ResponsesReply(service, body, generation)
