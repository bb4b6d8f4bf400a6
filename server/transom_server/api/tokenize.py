"""`/tokenize` and `/detokenize`, in vLLM's shapes."""

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from transom_server.api.dependencies import ExchangeDependency, JsonRoute, ServiceDependency
from transom_server.api.schema import ChatFields, ModelBody, TokenIds, require

router = APIRouter(route_class=JsonRoute)

_TOKEN_BYTES = 200  # a token and its text, as objects and as JSON


class TokenizeBody(ModelBody, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(ModelBody):
    tokens: TokenIds


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, service: ServiceDependency, exchange: ExchangeDependency) -> Response:
    service.check_model(body.model)
    require((body.prompt is None) == bool(body.messages), "Give either prompt or messages.", "prompt")
    tokenizer = service.encoder.required_tokenizer()
    given = await service.off_loop(body.chat, len(exchange.body)) if body.prompt is None else body.prompt

    def job() -> Response:
        tokens = service.encoder.encode(given, body.add_special_tokens, exchange.claim).token_ids
        exchange.claim.add(len(tokens) * _TOKEN_BYTES, "its reply")
        pieces = [tokenizer.piece(token) for token in tokens] if body.return_token_strs else None
        limit = service.info.capacity.max_model_len
        return JSONResponse({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces})

    return await service.encoding(job, given, exchange)


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, service: ServiceDependency, exchange: ExchangeDependency) -> Response:
    service.check_model(body.model)
    tokenizer = service.encoder.required_tokenizer()

    def job() -> Response:
        service.requests.check_ids(body.tokens, "tokens")
        exchange.claim.add(len(body.tokens) * _TOKEN_BYTES, "its reply")
        return JSONResponse({"prompt": tokenizer.decode(body.tokens)})

    return await service.off_loop(job, len(exchange.body))
