"""Sends a generation as one JSON body or as server-sent events, and stops it when the client hangs up."""

import asyncio
import contextlib
import functools
import json
import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from typing import Any, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from transom.errors import TransomError
from transom.text.reply import Output, joined
from transom_server.api.errors import error_object, error_response
from transom_server.api.schema import GenerationBody
from transom_server.generation import Generation
from transom_server.service import Service

Json = dict[str, Any]
BodyT = TypeVar("BodyT", bound=GenerationBody)

_KEEP_ALIVE_SECONDS = 5
_BYTES_PER_TOKEN = 16  # a rough guess, which only picks a thread pool
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class OpenAIReply(Response, Generic[BodyT]):
    """The envelope that chat and completions share. A subclass shapes the choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, service: Service, request: BodyT, generation: Generation) -> None:
        super().__init__()
        self.generation = generation
        self.request, self.tokenizer = request, service.encoder.tokenizer
        self._off_loop = service.off_loop
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if request.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.model_name,
        }

    @abstractmethod
    def choice(self, index: int, output: Output, first: bool) -> Json:
        """A choice's own fields, for all of its output or for one piece."""

    def extras(self, first: bool) -> Json:
        """Further fields for the whole body, or for a chunk."""
        return {}

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) if self.tokenizer else f"token_id:{token}".encode()

    def token_text(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it, so that no two tokens look alike."""
        spelled = self.token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replying = asyncio.ensure_future(
            self._stream(send) if self.request.stream else self._whole(scope, receive, send)
        )
        hung_up = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait((replying, hung_up), return_when=asyncio.FIRST_COMPLETED)
            if replying.done():
                replying.result()
        finally:
            self.generation.close()
            replying.cancel()
            hung_up.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = defaultdict(list)
        try:
            async for news in self.generation.outputs(_KEEP_ALIVE_SECONDS):
                if news:
                    pieces[news[0]].append(news[1])
        except TransomError as error:
            response = error_response(error)
        else:
            response = Response(await self._in_thread(self._body, pieces), media_type="application/json")
        await response(scope, receive, send)

    def _body(self, pieces: dict[int, list[Output]]) -> bytes:
        # Choice by choice, since one call to the JSON encoder holds the interpreter until it returns.
        choices = (_encode(self._choice(index, joined(pieces.pop(index)), True)) for index in sorted(pieces))
        head = _encode(self._envelope | {"usage": self._usage()} | self.extras(True))
        return b'%s,"choices":[%s]}' % (head[:-1], b",".join(choices))

    async def _in_thread(self, job: Callable[..., bytes], *args: Any) -> bytes:
        """A whole reply, or a scored prompt, can run to many megabytes."""
        tokens = self.generation.prompt_tokens + self.generation.generated_tokens
        return await self._off_loop(functools.partial(job, *args), tokens * _BYTES_PER_TOKEN)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async with contextlib.aclosing(self._events()) as events:
            async for event in events:
                await send({"type": "http.response.body", "body": event, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self) -> AsyncGenerator[bytes, None]:
        begun: set[int] = set()
        try:
            async for news in self.generation.outputs(_KEEP_ALIVE_SECONDS):
                if news is None:
                    yield b": keep-alive\n\n"
                    continue
                index, output = news
                args = (index, output, index not in begun, not begun)
                yield await self._in_thread(self._chunk, *args) if output.prompt_logprobs else self._chunk(*args)
                begun.add(index)
            if self.request.stream_options.include_usage:
                yield _event(self._envelope | {"choices": [], "usage": self._usage()})
        except TransomError as error:
            yield _event(error_object(error)[1])

    def _chunk(self, index: int, output: Output, first_of_choice: bool, first: bool) -> bytes:
        chunk = self._envelope | {"choices": [self._choice(index, output, first_of_choice)]} | self.extras(first)
        if (options := self.request.stream_options).include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return _event(chunk)

    def _choice(self, index: int, output: Output, first: bool) -> Json:
        choice = {"index": index, **self.choice(index, output, first), "finish_reason": output.finish_reason}
        return choice | {"token_ids": output.token_ids} if self.request.return_token_ids else choice

    def _usage(self) -> Json:
        generation = self.generation
        return {
            "prompt_tokens": generation.prompt_tokens,
            "completion_tokens": generation.generated_tokens,
            "total_tokens": generation.prompt_tokens + generation.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": generation.cached_tokens},
        }


def _event(value: Json) -> bytes:
    return b"data: %s\n\n" % _encode(value)


def _encode(value: Json) -> bytes:
    """ASCII only: some clients split a stream's lines at Unicode line breaks too."""
    return json.dumps(value, separators=(",", ":")).encode()
