"""`/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterator

from fastapi import APIRouter, Response

from transom.errors import TransomError
from transom.frontend.conversation.tools import Json, arguments_object, to_json
from transom.frontend.output import Output
from transom_server.api.blocks import BlocksReply, ContentBlock
from transom_server.api.dependencies import ExchangeDependency, JsonRoute, ServiceDependency
from transom_server.api.errors import anthropic_error_object
from transom_server.api.messages_request import MessagesBody

router = APIRouter(route_class=JsonRoute)

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _MessagesReply(BlocksReply[MessagesBody]):
    """A reply as Anthropic's message, or as its events."""

    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'
    _begun = False

    def body_object(self) -> Json:
        return self._message() | self._ending() | {"content": [_content(block, block.text) for block in self.blocks]}

    def events(self, index: int, output: Output) -> bytes:
        """The message starts with its first token, since only then is its use of the cache known."""
        start = [] if self._begun else [{"type": "message_start", "message": self._message()}]
        self._begun = True
        return self.framed(start) + super().events(index, output)

    def opened(self, block: ContentBlock) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}

    def grew(self, block: ContentBlock, text: str) -> Iterator[Json]:
        if block.kind != "call":
            name = "thinking" if block.kind == "thought" else "text"
            yield _delta(block, {"type": f"{name}_delta", name: text})

    def closed(self, block: ContentBlock) -> Iterator[Json]:
        if block.kind == "call":  # sent whole, because clients fail on input that turns out not to be JSON
            yield _delta(block, {"type": "input_json_delta", "partial_json": to_json(_input(block, block.text))})
        elif block.kind == "thought":
            yield _delta(block, {"type": "signature_delta", "signature": block.id})
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, error: TransomError | None) -> Iterator[Json]:
        if error:
            yield anthropic_error_object(error)[1]
        else:
            yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
            yield {"type": "message_stop"}

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reason = _STOP_REASONS[self.last.finish_reason or "stop"]
        stop = self.last.stop_string if reason == "end_turn" else None
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "input_tokens": generation.work.prompt_tokens - generation.work.cached_tokens,
            "cache_read_input_tokens": generation.work.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": generation.work.generated_tokens,
            "output_tokens_details": {"thinking_tokens": generation.reasoning_tokens},
        }


def _content(block: ContentBlock, text: str) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block, text)}
    if block.kind == "thought":  # the signature is never checked, but some clients drop a thought that has none
        return {"type": "thinking", "thinking": text, "signature": block.id if text else ""}
    return {"type": "text", "text": text}


def _input(block: ContentBlock, text: str) -> Json:
    return {} if block.cut_short else arguments_object(text)


def _delta(block: ContentBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


@router.post("/v1/messages")
async def create_message(body: MessagesBody, service: ServiceDependency, exchange: ExchangeDependency) -> Response:
    service.check_model(body.model)
    chat = await service.off_loop(body.chat, len(exchange.body))
    with body.naming_what_was_sent():
        generation = await service.generate([chat], body.sampling_params(), exchange)
    return _MessagesReply(service, body, generation)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, service: ServiceDependency, exchange: ExchangeDependency) -> dict[str, int]:
    service.check_model(body.model)
    chat = await service.off_loop(body.chat, len(exchange.body))
    prompt = await service.encoding(lambda: service.encoder.encode(chat, claim=exchange.claim), chat, exchange)
    return {"input_tokens": len(prompt.token_ids)}
