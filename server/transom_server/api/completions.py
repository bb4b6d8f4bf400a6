"""`/v1/completions`."""

import itertools
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from transom.frontend.conversation.tools import Json
from transom.frontend.output import Output
from transom.frontend.reply import Detokenizer
from transom.protocol.events import Logprobs
from transom_server.api.choices import ChoicesReply
from transom_server.api.dependencies import ExchangeDependency, JsonRoute, ServiceDependency
from transom_server.api.schema import GenerationBody, TokenIds, require
from transom_server.generation import Generation
from transom_server.service import Service

router = APIRouter(route_class=JsonRoute)

_DEFAULT_MAX_TOKENS = 16  # OpenAI's


class CompletionBody(GenerationBody):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)] = Field(union_mode="left_to_right")
    echo: bool = False
    logprobs: int | None = None


class _CompletionReply(ChoicesReply[CompletionBody]):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, request: CompletionBody, generation: Generation) -> None:
        super().__init__(service, request, generation)
        self._echoed_lengths: dict[int, int] = {}
        self.repeats_prompt = request.echo or request.return_token_ids

    def choice(self, index: int, output: Output, first: bool) -> Json:
        prompt = self.generation.prompt_of(index)
        text = output.text
        tokens = output.token_ids
        scores: list[Logprobs | None] = list(output.logprobs)
        offsets = []
        if self.request.echo and first:
            pieces = Detokenizer(self.tokenizer, self.request.skip_special_tokens is not False).pieces(prompt.token_ids)
            echoed = "".join(pieces) if prompt.text is None else prompt.text
            offsets = [min(end, len(echoed)) for end in itertools.accumulate(map(len, pieces[:-1]), initial=0)]
            text = echoed + text
            tokens = [*prompt.token_ids, *tokens]
            scores = [None, *output.prompt_logprobs, *scores]
            self._echoed_lengths[index] = len(echoed)
        offsets += [self._echoed_lengths.get(index, 0) + offset for offset in output.text_offsets]
        choice: Json = {"text": text, "logprobs": None}
        if self.request.logprobs is not None:
            choice["logprobs"] = {
                "tokens": [self.token_text(token) for token in tokens],
                "token_logprobs": [score and score.chosen for score in scores],
                "top_logprobs": [
                    score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)
                ],
                "text_offset": offsets,
            }
        if first and self.request.return_token_ids:
            choice["prompt_token_ids"] = list(prompt.token_ids)
        return choice

    def _top(self, token: int, scores: Logprobs) -> dict[str, float]:
        """Best first, and always with the token itself, as OpenAI has it."""
        top: dict[str, float] = {}
        for candidate, logprob in (*scores.top, (token, scores.chosen)):
            top.setdefault(self.token_text(candidate), logprob)
        return top


@router.post("/v1/completions")
async def create_completion(body: CompletionBody, service: ServiceDependency, exchange: ExchangeDependency) -> Response:
    service.check_model(body.model)
    require(body.prompt != [], "prompt must not be an empty list.", "prompt")
    prompts: list[Any] = (
        body.prompt if isinstance(body.prompt, list) and not isinstance(body.prompt[0], int) else [body.prompt]
    )
    params = body.sampling_params(body.logprobs, body.logprobs if body.echo else None, _DEFAULT_MAX_TOKENS)
    copies = params.n if body.echo or body.return_token_ids else 0
    with body.naming_what_was_sent():
        generation = await service.generate(prompts, params, exchange, add_bos=body.add_special_tokens, echoes=copies)
    return _CompletionReply(service, body, generation)
