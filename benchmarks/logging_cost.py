"""The CPU time that the log line and the trace add to a request, in the HTTP process with all its threads.

Three servers of a tiny model take turns under the same load. The quiet one logs nothing and sends no trace.
"""

import asyncio
import contextlib
import json
import statistics
import tempfile
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from servers import TRANSOM, Running, running

from transom_server.bench.target import connect

_CONFIG = {
    "model_type": "gemma3_text",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_ROUNDS = 11
_CLIENTS = 8
_REQUESTS_EACH = 64  # so that a round's spans fill whole batches


class _Sink(BaseHTTPRequestHandler):
    """Takes traces, and drops them."""

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


@contextlib.contextmanager
def _collector() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Sink) as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{sink.server_port}"
        sink.shutdown()


def _cpu_seconds(server: Running) -> float:
    times = server.process.cpu_times()
    return times.user + times.system


async def _milliseconds_a_request(server: Running) -> float:
    before = _cpu_seconds(server)
    async with connect(server.url, {}) as target:

        async def client() -> None:
            for _ in range(_REQUESTS_EACH):
                sample = await target.send({"prompt": [2, 5, 6], "max_tokens": 2})
                assert not sample.failure, sample.detail

        async with asyncio.TaskGroup() as clients:
            for _ in range(_CLIENTS):
                clients.create_task(client())
    return 1000 * (_cpu_seconds(server) - before) / (_CLIENTS * _REQUESTS_EACH)


def main() -> None:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        command = [*TRANSOM, folder, "--load-format", "dummy", "--kv-cache-memory-bytes", "16MiB"]
        setups = {
            "quiet": ["--log-level", "error"],
            "JSON log": ["--log-format", "json"],
            "JSON log and traces": [
                "--log-format",
                "json",
                "--otlp-traces-endpoint",
                stack.enter_context(_collector()),
            ],
        }
        servers = {name: stack.enter_context(running(command + flags)) for name, flags in setups.items()}
        rounds = [
            {name: asyncio.run(_milliseconds_a_request(server)) for name, server in servers.items()}
            for _ in range(_ROUNDS)
        ]
    for name in setups:
        whole = statistics.median(each[name] for each in rounds)
        added = sorted(each[name] - each["quiet"] for each in rounds)
        print(
            f"{name}: {whole:.3f} ms a request; adds {statistics.median(added):.3f} ({added[0]:.3f} to {added[-1]:.3f})"
        )


if __name__ == "__main__":
    main()
