"""Limits on what a connection may hold before it has made a request, and on how long it may stall.

uvicorn has none of them: it takes a head of any size, and waits for the rest of a request for ever.
"""

import asyncio
from typing import Any, ClassVar, cast

from starlette.exceptions import HTTPException
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from transom_server.api.errors import error_response
from transom_server.journal import Journal
from transom_server.reasons import reason_of
from transom_server.record import Record, record_of

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 128
MAX_UNFINISHED_HEADS = 512  # a real head arrives in one packet
SENDING_SECONDS = 20  # for a head, and for each silence in a body
SLOWEST_BODY = 8 << 10  # bytes a second, once those seconds have passed
READING_SECONDS = 300  # for a client that has stopped reading its reply

_MAX_PIPELINED = 16
_FEED_BYTES = 8 << 10  # limits are checked this often


class LimitedConnection(HttpToolsProtocol):
    """One client's socket."""

    _unfinished_heads: ClassVar[dict["LimitedConnection", None]] = {}  # oldest first

    def __init__(self, journal: Journal, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._journal = journal
        self._answering: RequestResponseCycle | None = None  # uvicorn's own `cycle` is the latest to arrive
        self._unclaimed_bytes = 0  # of heads, trailers and pipelined requests, which no exchange accounts for
        self._in_head = False
        self._in_request = False  # its head or its body
        self._ignoring_input = False
        self._sending_deadline = 0.0
        self._sending_timer: asyncio.TimerHandle | None = None
        self._reading_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def connection_lost(self, exc: Exception | None) -> None:
        self._unfinished_heads.pop(self, None)
        for timer in (self._sending_timer, self._reading_timer):
            if timer:
                timer.cancel()
        if self._answering and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest and not (self._ignoring_input or self.transport.is_closing()):
            piece = rest[:_FEED_BYTES]
            rest = rest[_FEED_BYTES:]
            self._unclaimed_bytes += len(piece)
            super().data_received(piece)
            if not self._ignoring_input:
                self._check_limits()
        if self._in_head and not self.transport.is_closing():
            self._unfinished_heads[self] = None
            if len(self._unfinished_heads) > MAX_UNFINISHED_HEADS:
                next(iter(self._unfinished_heads))._refuse(408, "Too many requests are unfinished.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        self._in_request = True
        self._expect_request()

    def on_headers_complete(self) -> None:
        self._in_head = False
        self._unfinished_heads.pop(self, None)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        if not self.pipeline:
            self._unclaimed_bytes = 0
        earned = self._sending_deadline + len(body) / SLOWEST_BODY
        self._sending_deadline = min(earned, self.loop.time() + SENDING_SECONDS)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_request = False
        if not self.pipeline:
            self._unclaimed_bytes = 0
        if self._sending_timer:
            self._sending_timer.cancel()
            self._sending_timer = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._reading_timer = self.loop.call_later(READING_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._reading_timer:
            self._reading_timer.cancel()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not valid HTTP.")

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        super()._start_asgi_task(cycle, app)

    def _expect_request(self) -> None:
        self._sending_deadline = self.loop.time() + SENDING_SECONDS
        self._sending_timer = self._sending_timer or self.loop.call_later(SENDING_SECONDS, self._check_deadline)

    def _check_deadline(self) -> None:
        if (left := self._sending_deadline - self.loop.time()) > 0:
            self._sending_timer = self.loop.call_later(max(left, 0.1), self._check_deadline)
        else:
            self._refuse(408, "The request did not arrive in time.")

    def _check_limits(self) -> None:
        if self._unclaimed_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
            self._refuse(431, f"A request's head may have {MAX_HEADERS} fields and {MAX_HEAD_BYTES >> 10} KiB.")
        elif len(self.pipeline) > _MAX_PIPELINED:
            self._refuse(429, "Too many requests are pipelined.")
        elif self.pipeline:
            self.flow.resume_reading()  # or a hang-up would go unseen until the reply ends

    def _refuse(self, status: int, message: str) -> None:
        """Take no more from this client. An earlier request that it has sent whole is still answered."""
        error = HTTPException(status, message)
        record = self._record_refusal(error)
        self._ignoring_input = True
        self._in_head = False
        self._unfinished_heads.pop(self, None)
        self.pipeline.clear()
        answering = self._answering
        is_busy = answering is not None and not answering.response_complete
        if answering and is_busy and not answering.more_body:
            answering.keep_alive = False
            self.flow.resume_reading()
            return
        if not (answering and answering.more_body and answering.response_started):
            self._write_error(error, record)
        self.transport.close()

    def _record_refusal(self, error: HTTPException) -> Record:
        """Of the latest request to arrive, which may have reached the gate already, or have no whole head."""
        record = record_of(cast(Scope, self.scope)) if self._in_request or self.pipeline else Record.arriving({})
        is_idle = error.status_code == 408 and not self._in_request  # such as a TCP probe, or a browser's spare
        if record.status is None and not is_idle:
            record.status = error.status_code
            record.note_error(reason_of(error))
            self._journal.end(record)
        return record

    def _write_error(self, error: HTTPException, record: Record) -> None:
        response = error_response(error, path="")
        status_line = STATUS_LINE[error.status_code]
        headers = b"".join(b"%s: %s\r\n" % header for header in (*response.raw_headers, record.id_header))
        self.transport.write(b"%s%sconnection: close\r\n\r\n%s" % (status_line, headers, response.body))
