"""OpenTelemetry spans, made from the records of requests that have ended. This module needs the `otel` extra."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from transom.errors import StartupError
from transom_server.record import Record
from transom_server.version import installed_version

_GATHERING_SECONDS = 1  # spans cost a fraction of the time when many are made in a row
_MOST_GATHERED = 32  # making them holds up every stream
_LAST_EXPORT_SECONDS = 3
_GRPC_PORT = 4317

# The facts of the log line that a span carries, under the conventions' names where there are any.
_ATTRIBUTES = {
    "request_id": "transom.request_id",
    "method": "http.request.method",
    "route": "http.route",
    "status": "http.response.status_code",
    "error": "error.type",
    "model": "gen_ai.request.model",
    "outcome": "transom.outcome",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "preemptions": "transom.preemptions",
    "ttft_seconds": "gen_ai.latency.time_to_first_token",
}


class _Ended(NamedTuple):
    record: Record
    facts: dict[str, Any]
    parent: Context
    trace_id: int


class _ChosenIds(RandomIdGenerator):
    """Gives a new trace the id that its request's log line already has."""

    next_trace_id = 0

    def generate_trace_id(self) -> int:
        return self.next_trace_id


class Tracing:
    """Sends a span for each request, with one inside it for each phase. No request waits for the collector."""

    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote a caller's tracestate
        # Not `Resource.create`, which may run detectors that call other hosts.
        resource = Resource({"service.name": "transom", "service.version": installed_version()})
        self._ids = _ChosenIds()
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), id_generator=self._ids, shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("transom")
        self._propagator = TraceContextTextMapPropagator()
        self._random_ids = RandomIdGenerator()
        self._ended: deque[_Ended] = deque()

    def add(self, record: Record, facts: dict[str, Any]) -> str:
        """Return the id of the request's trace."""
        parent = self._propagator.extract(record.trace_headers)
        trace_id = trace.get_current_span(parent).get_span_context().trace_id or self._random_ids.generate_trace_id()
        self._ended.append(_Ended(record=record, facts=facts, parent=parent, trace_id=trace_id))
        if len(self._ended) == 1:
            asyncio.get_running_loop().call_later(_GATHERING_SECONDS, self._make_spans)
        elif len(self._ended) >= _MOST_GATHERED:
            self._make_spans()
        return trace.format_trace_id(trace_id)

    def close(self) -> None:
        """Send what is left, unless the collector is slow to take it."""
        self._make_spans()
        exporting = threading.Thread(target=self._provider.shutdown, daemon=True)
        exporting.start()
        exporting.join(_LAST_EXPORT_SECONDS)

    def _make_spans(self) -> None:
        clock_offset = time.time() - time.monotonic()
        while self._ended:
            self._make_request_spans(self._ended.popleft(), clock_offset)

    def _make_request_spans(self, ended: _Ended, clock_offset: float) -> None:
        def nanoseconds(moment: float) -> int:
            return int((moment + clock_offset) * 1e9)

        record = ended.record
        facts = ended.facts
        assert record.ended_at and record.status
        self._ids.next_trace_id = ended.trace_id
        span = self._tracer.start_span(
            f"{record.method or 'HTTP'} {record.route}",
            context=ended.parent,
            kind=trace.SpanKind.SERVER,
            attributes={name: facts[fact] for fact, name in _ATTRIBUTES.items() if facts.get(fact) is not None},
            start_time=nanoseconds(record.arrived_at),
        )
        if record.work and span.is_recording():
            inside = trace.set_span_in_context(span)
            for name, (start, end) in record.work.phases().items():
                self._tracer.start_span(name, inside, start_time=nanoseconds(start)).end(nanoseconds(end))
        if record.status >= 500 or facts.get("outcome") == "error":  # a stream fails after its status is sent
            span.set_status(trace.StatusCode.ERROR)
        span.end(nanoseconds(record.ended_at))


def _exporter(endpoint: str) -> SpanExporter:
    parts = urlsplit(endpoint)
    chosen = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    protocol = chosen or ("grpc" if parts.port == _GRPC_PORT else "http/protobuf")
    if parts.scheme == "grpc" or protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter(parts.netloc, insecure=parts.scheme != "https")
    if protocol != "http/protobuf":
        raise StartupError(f"The OTLP protocol {protocol!r} is not supported; use grpc or http/protobuf.")
    return HttpExporter(endpoint if parts.path.strip("/") else parts._replace(path="/v1/traces").geturl())
