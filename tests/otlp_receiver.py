"""An OTLP/HTTP receiver on loopback that decodes what it is sent with the official protobuf classes."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages


class Receiver:
    def __init__(self):
        self.exports = []

    def spans(self, trace_id):
        """By name."""
        scopes = [scope for export in self.exports for each in export.resource_spans for scope in each.scope_spans]
        return {span.name: span for scope in scopes for span in scope.spans if span.trace_id.hex() == trace_id}


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@contextlib.contextmanager
def over_http():
    receiver = Receiver()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["content-length"]))
            receiver.exports.append(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        receiver.url = f"http://127.0.0.1:{server.server_port}"
        yield receiver
        server.shutdown()
