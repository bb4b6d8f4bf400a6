"""The boundary round every request: the checks before its body is parsed, its record, and the end of all it holds."""

import asyncio
import ipaddress
import secrets
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.frontend.claims import Claim
from transom.system.logs import about_request
from transom_server.api.body import check_size, measure_json
from transom_server.api.errors import count_unstarted, refuse
from transom_server.exchange import Exchange
from transom_server.page_files import PAGE_FILES
from transom_server.reasons import CLIENT_DISCONNECTED
from transom_server.record import OPEN_PATHS, Record, record_of
from transom_server.service import Service

_REQUEST_BYTES = 48 << 10  # its connection, tasks and objects, beside its head and body
_PIECE_BYTES = 256 << 10


class Gate:
    """Admits a request, stops its work if the client hangs up, and answers for any error that its route lets out."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service
        self._api_key = service.options.api_key
        self._origins: Sequence[str] = service.options.allowed_origins
        self._entrance: ASGIApp = self._admit
        if self._origins:  # here, so that a preflight has an id and a refusal has its CORS headers
            self._entrance = CORSMiddleware(
                self._admit,
                allow_origins=self._origins,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                expose_headers=["X-Request-Id"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        exchange = Exchange(Claim(self._service.memory), record)
        scope["state"]["exchange"] = exchange
        self._service.journal.begin(exchange)
        try:
            with about_request(record.id):
                await self._entrance(scope, receive, _Sender(send, record))
        finally:
            exchange.stop()
            self._service.reclaimer.close(exchange.claim)
            self._service.journal.end(record)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        exchange: Exchange = request.state.exchange
        record = exchange.record
        try:
            if scope["path"] not in PAGE_FILES:  # a page that loads can say what to do about its origin
                self._check_origin(request.headers)
            if scope["path"] not in OPEN_PATHS:
                self._check_key(request.headers)
            if scope["path"] in OPEN_PATHS or request.method != "POST":  # no such route reads a body
                await self._app(scope, receive, send)
            else:
                await self._read_body(request, exchange)
                await self._run_until_hang_up(request, record, send)
        except ClientDisconnect:
            if not (exchange.generation or record.replied):
                count_unstarted(request, "rejected" if record.error else "aborted")  # its connection may have refused
            record.note_error(CLIENT_DISCONNECTED)
        except Exception as error:
            if exchange.generation:
                exchange.generation.close("error")
            response = await refuse(request, error)
            if record.status is None:  # otherwise uvicorn closes the connection
                await response(scope, receive, send)

    async def _read_body(self, request: Request, exchange: Exchange) -> None:
        check_size(int(request.headers.get("content-length", 0)))
        head_bytes = sum(len(name) + len(value) for name, value in request.headers.raw) + len(request.scope["path"])
        exchange.claim.add(_REQUEST_BYTES + 2 * head_bytes, "its head")
        received = bytearray()
        async for chunk in request.stream():
            check_size(len(received) + len(chunk))
            exchange.claim.add(len(chunk), "its body")
            received += chunk
        exchange.body = body = bytes(received)
        del received
        exchange.parsed_bytes = await self._service.off_loop(lambda: measure_json(body), len(body))
        exchange.claim.add(exchange.parsed_bytes, "its body")

    async def _run_until_hang_up(self, request: Request, record: Record, send: Send) -> None:
        answering = asyncio.ensure_future(self._app(request.scope, request.receive, send))
        over = asyncio.ensure_future(request.receive())  # the body has been read, so only the end can come
        try:
            await asyncio.wait((answering, over), return_when=asyncio.FIRST_COMPLETED)
            if not (answering.done() or record.replied):
                raise ClientDisconnect
            await answering
        finally:
            answering.cancel()
            over.cancel()

    def _check_origin(self, headers: Headers) -> None:
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins or _is_own(origin, headers.get("host")):
            return
        raise HTTPException(403, "Pages from this origin may not call the server; allow it with --allowed-origins.")

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        offered = (key if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if not any(secrets.compare_digest(each.encode("latin-1"), self._api_key.encode()) for each in offered):
            message = "Send the API key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


class _Sender:
    """Sends a reply under its request's id, and records how far it got.

    A long body goes in pieces, each once the client has taken the last, so that it stays under its claim.
    """

    def __init__(self, send: Send, record: Record) -> None:
        self._send = send
        self._record = record

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._record.status = self._record.status or message["status"]
            await self._send({**message, "headers": [*message.get("headers", ()), self._record.id_header]})
            return
        body = message.get("body", b"")
        starts = range(0, max(1, len(body)), _PIECE_BYTES)
        for start in starts[:-1]:
            await self._send({**message, "body": body[start : start + _PIECE_BYTES], "more_body": True})
        await self._send({**message, "body": body[starts[-1] :]})
        self._record.replied = not message.get("more_body", False)


def _is_own(origin: str, host: str | None) -> bool:
    """A page that this server served. A DNS name proves nothing, since its owner can point it at localhost."""
    try:
        parts = urlsplit(origin)
        return parts.netloc == host and (
            parts.hostname == "localhost" or bool(ipaddress.ip_address(parts.hostname or ""))
        )
    except ValueError:
        return False
