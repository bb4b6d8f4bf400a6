"""Checks that come before a request's body is parsed."""

import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom_server.api.errors import refuse

MAX_BODY_BYTES = 32 << 20
_OPEN_PATHS = ("/health", "/metrics")  # for probes and scrapers; they reveal no text


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._api_key = app, api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        try:
            headers = Headers(scope=scope)
            if scope["path"] not in _OPEN_PATHS:
                self._check_key(headers)
            _check_size(int(headers.get("content-length", 0)))
        except HTTPException as error:
            response = await refuse(Request(scope), error)
            await response(scope, receive, send)
            return
        await self._app(scope, receive_within_limit, send)

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode("latin-1"), self._api_key.encode()):
            raise HTTPException(401, "Send the API key as `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"})


def _check_size(nbytes: int) -> None:
    if nbytes > MAX_BODY_BYTES:
        raise HTTPException(413, f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")
