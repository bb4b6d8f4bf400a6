"""OpenTelemetry spans, made from the records of requests that have ended. This module needs the `otel` extra."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from transom.errors import StartupError
from transom_server.record import Record
from transom_server.version import installed_version

_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)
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


class _FixedResource(Resource):
    """The exporter hashes it for every span, which the SDK does by writing it out as JSON."""

    def __hash__(self) -> int:
        return id(self)


class Tracing:
    """Sends a span for each request, with one inside it for each phase. No request waits for the collector.

    Spans are made whole once their request has ended, since a tracer's live ones cost far more.
    """

    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote a caller's tracestate
        # Not `Resource.create`, which may run detectors that call other hosts.
        own = {"service.name": "transom", "service.version": installed_version()}
        self._resource = _FixedResource({**own, **OTELResourceDetector().detect().attributes})
        self._scope = InstrumentationScope("transom")
        self._sampler = TracerProvider(resource=self._resource, shutdown_on_exit=False).sampler  # as variables set it
        self._processor = BatchSpanProcessor(_exporter(endpoint))
        self._propagator = TraceContextTextMapPropagator()
        self._ids = RandomIdGenerator()

    def add(self, record: Record, facts: dict[str, Any]) -> str:
        """Return the id of the request's trace."""
        context = self._propagator.extract(record.trace_headers)
        caller = trace.get_current_span(context).get_span_context()
        trace_id = caller.trace_id or self._ids.generate_trace_id()
        if self._sampler.should_sample(context, trace_id, record.route).decision.is_sampled():
            for span in self._spans(record, facts, trace_id, caller):
                self._processor.on_end(span)
        return trace.format_trace_id(trace_id)

    def close(self) -> None:
        """Send what is left, unless the collector is slow to take it."""
        exporting = threading.Thread(target=self._processor.shutdown, daemon=True)
        exporting.start()
        exporting.join(_LAST_EXPORT_SECONDS)

    def _spans(
        self, record: Record, facts: dict[str, Any], trace_id: int, caller: SpanContext
    ) -> Iterator[ReadableSpan]:
        clock_offset = time.time() - time.monotonic()

        def new_context() -> SpanContext:
            span_id = self._ids.generate_span_id()
            return SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED, trace_state=caller.trace_state)

        def nanoseconds(moment: float) -> int:
            return int((moment + clock_offset) * 1e9)

        assert record.ended_at and record.status
        failed = record.status >= 500 or facts.get("outcome") == "error"  # a stream fails after its status is sent
        request = new_context()
        yield ReadableSpan(
            name=f"{record.method or 'HTTP'} {record.route}",
            context=request,
            parent=caller if caller.is_valid else None,
            kind=trace.SpanKind.SERVER,
            attributes={name: facts[fact] for fact, name in _ATTRIBUTES.items() if facts.get(fact) is not None},
            status=trace.Status(trace.StatusCode.ERROR if failed else trace.StatusCode.UNSET),
            start_time=nanoseconds(record.arrived_at),
            end_time=nanoseconds(record.ended_at),
            resource=self._resource,
            instrumentation_scope=self._scope,
        )
        phases = record.work.phases() if record.work else {}
        for name, (start, end) in phases.items():
            yield ReadableSpan(
                name=name,
                context=new_context(),
                parent=request,
                start_time=nanoseconds(start),
                end_time=nanoseconds(end),
                resource=self._resource,
                instrumentation_scope=self._scope,
            )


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
