"""`/v1/chat/completions`."""

from fastapi import APIRouter, Response

from transom.frontend.conversation.tools import Json
from transom.frontend.output import Output, ToolCall
from transom_server.api.choices import ChoicesReply
from transom_server.api.dependencies import ExchangeDependency, JsonRoute, ServiceDependency
from transom_server.api.schema import ChatFields, GenerationBody, require

router = APIRouter(route_class=JsonRoute)


class ChatBody(GenerationBody, ChatFields):
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True


class _ChatReply(ChoicesReply[ChatBody]):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def choice(self, index: int, output: Output, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = output.text or (None if self.request.tools else "")
        if output.reasoning and self.request.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message["tool_calls"] = [self._call(call) for call in output.tool_calls]
        logprobs = None
        if self.request.logprobs:
            content = [
                self._entry(token, scores.chosen) | {"top_logprobs": [self._entry(*pair) for pair in scores.top]}
                for token, scores in zip(output.token_ids, output.logprobs, strict=True)
            ]
            logprobs = {"content": content}
        return {"delta" if self.request.stream else "message": message, "logprobs": logprobs}

    def extras(self, first: bool) -> Json:
        wanted = first and self.request.return_token_ids
        return {"prompt_token_ids": list(self.generation.prompts[0].token_ids)} if wanted else {}

    def _call(self, call: ToolCall) -> Json:
        entry: Json = {"index": call.index} if self.request.stream else {}
        if call.id is None:
            return entry | {"function": {"arguments": call.arguments}}
        return entry | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.token_text(token), "logprob": logprob, "bytes": list(self.token_bytes(token))}


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatBody, service: ServiceDependency, exchange: ExchangeDependency) -> Response:
    service.check_model(body.model)
    require(body.logprobs or not body.top_logprobs, "top_logprobs needs logprobs to be true.", "top_logprobs")
    params = body.sampling_params(body.top_logprobs if body.logprobs else None, None, max_tokens=None)
    chat = await service.off_loop(body.chat, len(exchange.body))
    with body.naming_what_was_sent():
        generation = await service.generate([chat], params, exchange, echoes=1 if body.return_token_ids else 0)
    return _ChatReply(service, body, generation)
