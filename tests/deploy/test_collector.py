"""Traces, sent to the OpenTelemetry Collector's own OTLP receiver. otel-tui holds it, and shows what it accepts."""

import os
import pty
import select
import socket
import subprocess
import termios

import pytest
from deployment import free_port, needs

from serving import wait_for
from transom_server.record import Record
from transom_server.tracing import Tracing


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def trace_one_request(url):
    tracing = Tracing(url)
    record = Record(id="a", method="GET", route="/version", trace_headers={}, status=200)
    record.ended_at = record.arrived_at + 1
    tracing.add(record, record.facts())
    tracing.close()


@needs("otel-tui")
@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_last_spans_reach_a_collector(scheme):
    ports = {"http": free_port(), "grpc": free_port()}
    command = ["otel-tui", "--host", "127.0.0.1", "--disable-internal-metrics"]
    command += [f"--{name}={port}" for name, port in ports.items()]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (50, 200))
    shown = bytearray()

    def shows(text):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 1 << 16))
        return text in shown

    collector = subprocess.Popen(
        command, env={**os.environ, "TERM": "xterm"}, preexec_fn=lambda: os.login_tty(terminal)
    )
    try:
        wait_for(lambda: shows(b"Traces") and listens(ports[scheme]))
        trace_one_request(f"{scheme}://127.0.0.1:{ports[scheme]}")
        wait_for(lambda: shows(b"transom") and shows(b"/version"))
    finally:
        collector.kill()
        collector.wait()
        os.close(screen)
        os.close(terminal)
