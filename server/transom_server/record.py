"""What may be told of a request: its log line, its span and its row on the dashboard. None of it is a caller's text."""

import os
import re
import time
from dataclasses import dataclass, field
from typing import Any, Self

from starlette.types import Scope

from transom_server.page_files import PAGE_FILES
from transom_server.reasons import REFUSALS

OPEN_PATHS = ("/health", "/metrics", *PAGE_FILES)  # for probes, scrapers and browsers; they reveal no text
GENERATING_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
REQUEST_LIST_ROUTE = "/dashboard/requests"
_ROUTES = {
    *OPEN_PATHS,
    *GENERATING_ROUTES,
    REQUEST_LIST_ROUTE,
    "/v1/messages/count_tokens",
    "/v1/models",
    "/tokenize",
    "/detokenize",
    "/version",
    "/openapi.json",
}

_ID_HEADER = b"x-request-id"
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_TRACE_HEADERS = (b"traceparent", b"tracestate")
_LONGEST_TRACE_HEADER = 512


@dataclass(kw_only=True)
class Work:
    """What the engine has done for a request, over all its choices. Times are by the monotonic clock."""

    prompt_tokens: int
    sequences: int
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    running: set[int] = field(default_factory=set)  # the engine's ids of the choices that hold pages
    queued_at: float = field(default_factory=time.monotonic)
    admitted_at: float | None = None
    first_token_at: float | None = None
    ended_at: float | None = None
    outcome: str | None = None

    @property
    def state(self) -> str:
        if self.outcome:
            return "sending"
        if not self.running:
            return "preempted" if self.preemptions else "queued"
        return "decode" if self.first_token_at else "prefill"

    def phases(self) -> dict[str, tuple[float, float]]:
        """The start and end of each that has begun."""
        starts = {"queue": self.queued_at, "prefill": self.admitted_at, "decode": self.first_token_at}
        phases = {}
        end = self.ended_at or time.monotonic()
        for name, start in reversed(starts.items()):
            if start is not None:
                phases[name] = (start, end)
                end = start
        return dict(reversed(phases.items()))

    def end(self, outcome: str) -> None:
        self.outcome = outcome
        self.ended_at = time.monotonic()
        self.running.clear()


@dataclass(eq=False, kw_only=True)
class Record:
    """One request's facts, filled in as it goes. It outlives the request, so it holds nothing large."""

    id: str
    method: str | None
    route: str
    trace_headers: dict[str, str]
    arrived_at: float = field(default_factory=time.monotonic)
    ended_at: float | None = None
    status: int | None = None
    replied: bool = False  # to the last byte
    error: str | None = None
    work: Work | None = None

    @classmethod
    def arriving(cls, scope: Scope) -> Self:
        """The scope of a request whose head is refused has only some of its parts."""
        headers = dict(scope.get("headers", ()))
        offered = headers.get(_ID_HEADER, b"")
        return cls(
            id=offered.decode() if _USABLE_ID.fullmatch(offered) else os.urandom(16).hex(),
            method=scope.get("method"),
            route=_route_of(scope.get("path", "")),
            trace_headers={
                name.decode(): headers[name].decode("latin-1")
                for name in _TRACE_HEADERS
                if 0 < len(headers.get(name, b"")) <= _LONGEST_TRACE_HEADER
            },
        )

    @property
    def id_header(self) -> tuple[bytes, bytes]:
        return _ID_HEADER, self.id.encode()

    @property
    def is_routine(self) -> bool:
        """A probe, a scrape, or the dashboard at work."""
        if self.route == REQUEST_LIST_ROUTE:
            return self.error is None
        return self.route in OPEN_PATHS and self.error in (None, "engine_down", "shutting_down")

    @property
    def was_refused(self) -> bool:
        return self.error in REFUSALS and (self.work is None or self.work.outcome == "rejected")

    def note_error(self, reason: str) -> None:
        """The first is the cause."""
        self.error = self.error or reason

    def facts(self) -> dict[str, Any]:
        """As far as it has got."""
        facts = {
            "request_id": self.id,
            "method": self.method,
            "route": self.route,
            "status": self.status,
            "error": self.error,
            "seconds": _between(self.arrived_at, self.ended_at or time.monotonic()),
        }
        if work := self.work:
            phases = {f"{name}_seconds": _between(start, end) for name, (start, end) in work.phases().items()}
            facts |= {
                "outcome": work.outcome,
                "sequences": work.sequences,
                "prompt_tokens": work.prompt_tokens,
                "cached_tokens": work.cached_tokens,
                "output_tokens": work.generated_tokens,
                "preemptions": work.preemptions,
                "ttft_seconds": _between(self.arrived_at, work.first_token_at) if work.first_token_at else None,
                "prepare_seconds": _between(self.arrived_at, work.queued_at),
                **phases,
            }
        return facts


def record_of(scope: Scope) -> Record:
    """The gate and the connection may each be the first to ask."""
    state = scope.setdefault("state", {})
    if "record" not in state:
        state["record"] = Record.arriving(scope)
    record: Record = state["record"]
    return record


def _route_of(path: str) -> str:
    """A path is a caller's text, and there is no end of them."""
    if path.startswith("/v1/models/"):
        return "/v1/models/{name}"
    return path if path in _ROUTES else "other"


def _between(start: float, end: float) -> float:
    return round(end - start, 4)
