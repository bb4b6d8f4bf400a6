"""Sends a generation as one JSON body or as server-sent events."""

import functools
import json
import time
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from transom.errors import TransomError
from transom.frontend.conversation.tools import Json
from transom.frontend.output import Output
from transom_server.api.schema import SamplingBody
from transom_server.generation import Generation
from transom_server.service import Service

BodyT = TypeVar("BodyT", bound=SamplingBody)

_KEEP_ALIVE_SECONDS = 5
_BYTES_PER_TOKEN = 16  # a rough guess, which only picks a thread pool
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationReply(Response, Generic[BodyT]):
    """A subclass gives one protocol's bytes."""

    keep_alive = b": keep-alive\n\n"
    repeats_prompt = False

    def __init__(self, service: Service, request: BodyT, generation: Generation) -> None:
        super().__init__()
        self.request = request
        self.generation = generation
        self.model_name = service.model_name
        self._repeated: set[int] = set()  # the choices whose prompt has been sent
        self._off_loop = service.off_loop

    @abstractmethod
    def collect(self, index: int, output: Output) -> None:
        """Keep a piece of one choice for the unstreamed body."""

    @abstractmethod
    def whole(self) -> bytes:
        """The unstreamed body."""

    def first_events(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, index: int, output: Output) -> bytes: ...

    @abstractmethod
    def last_events(self, error: TransomError | None) -> bytes: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.request.stream:
            await self._stream(send)
            return
        async for news in self.generation.outputs(_KEEP_ALIVE_SECONDS, keeping=True):
            if news:
                self.collect(*news)
        response = Response(await self._in_thread(self.whole), media_type="application/json")
        await response(scope, receive, send)

    async def _in_thread(self, job: Callable[..., bytes], *args: Any) -> bytes:
        """A whole reply, or a scored prompt, can run to many megabytes."""
        tokens = self.generation.work.generated_tokens
        if self.repeats_prompt:
            tokens += self.generation.work.prompt_tokens
        return await self._off_loop(functools.partial(job, *args), tokens * _BYTES_PER_TOKEN)

    async def _stream(self, send: Send) -> None:
        async def write(events: bytes, more: bool = True) -> float:
            await send({"type": "http.response.body", "body": events, "more_body": more})
            return time.monotonic()

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        written_at = await write(self.first_events())
        failure = None
        try:
            async for news in self.generation.outputs(_KEEP_ALIVE_SECONDS, keeping=False):
                events = await self._events_of(*news) if news else b""
                if events or not news or time.monotonic() - written_at > _KEEP_ALIVE_SECONDS:
                    written_at = await write(events or self.keep_alive)
        except Exception as error:  # the status has been sent, so it is the stream's last event that must say so
            failure = self.generation.fail(error)
        await write(self.last_events(failure), more=False)

    async def _events_of(self, index: int, output: Output) -> bytes:
        if self.repeats_prompt and index not in self._repeated:
            self._repeated.add(index)
            return await self._in_thread(self.events, index, output)
        return self.events(index, output)


def encode(value: Json) -> bytes:
    """ASCII only: some clients split a stream's lines at Unicode line breaks too."""
    return json.dumps(value, separators=(",", ":")).encode()
