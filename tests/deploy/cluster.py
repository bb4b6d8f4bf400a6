"""The chart's router on loopback addresses, with stand-ins for the cluster's DNS and for replicas."""

import contextlib
import http.server
import ipaddress
import itertools
import os
import socket
import socketserver
import struct
import tempfile
import threading
from pathlib import Path

from deployment import container, free_port, render, running

from serving import wait_for

ROUTER = "chat-transom-router"
POD_PORT = 8000
# Since 3.2, HAProxy picks among idle replicas at random. This many requests miss one of three once in 4 million tries.
DRAWS = 40
# Every pod has the same port, so each takes an address of its own, in a range that is this process's.
_ADDRESSES = (str(ipaddress.ip_address("127.1.0.0") + os.getpid() % 2**15 * 256 + host) for host in itertools.count(1))


def pod_address():
    return next(_ADDRESSES)


@contextlib.contextmanager
def in_thread(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


class NameServer(socketserver.UDPServer):
    """Knows one name, whose A records are `addresses`."""

    def __init__(self, name, addresses):
        super().__init__(("127.0.0.1", 0), None)
        self.addresses = addresses
        self._name = b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"

    def finish_request(self, request, client):
        query, connection = request
        question = query[12 : query.index(b"\0", 12) + 5]
        type_and_class = b"\0\1\0\1"  # A, IN
        found = list(self.addresses) if question == self._name + type_and_class else []
        header = query[:2] + struct.pack("!5H", 0x8180, 1, len(found), 0, 0)
        record = b"\xc0\x0c" + type_and_class + struct.pack("!IH", 30, 4)  # it begins by pointing at the question
        answers = b"".join(record + socket.inet_aton(address) for address in found)
        connection.sendto(header + question + answers, client)


class StandIn(http.server.ThreadingHTTPServer):
    """Answers with its address, and keeps the last request. With `x-hold`, the answer ends only on `release`."""

    request_queue_size = 64

    def __init__(self):
        self.address = pod_address()
        self.status = 200
        self.health = 200
        self.last = None
        self.release = threading.Event()
        super().__init__((self.address, POD_PORT), _Handler)

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # HTTPServer would look its address up in DNS

    def shutdown(self):
        self.release.set()
        super().shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            self._answer(self.server.health)
        else:
            self.do_POST()

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.last = (self.command, self.path, self.headers, body)
        if self.headers["x-hold"] == "all":
            self.server.release.wait()
        self._answer(401 if self.headers["x-api-key"] == "wrong" else self.server.status)
        self.wfile.write(b"data: first\n\n")
        if self.headers["x-hold"] == "end":
            self.server.release.wait()

    def _answer(self, status):
        self.send_response(status)
        self.send_header("x-replica", self.server.address)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def router(addresses, values=None, edit=lambda config: config):
    """Yield a client of the chart's command, run on the chart's configuration. DNS follows changes to `addresses`."""
    with (
        in_thread(NameServer("chat-transom-discovery.llm.svc.cluster.local", addresses)) as dns,
        tempfile.TemporaryDirectory() as volume,
    ):
        objects = render({"router.nameserver": f"127.0.0.1:{dns.server_address[1]}"} | (values or {}))
        for name, text in objects["ConfigMap", ROUTER]["data"].items():
            Path(volume, name).write_text(edit(text))
        chart = container(objects, ROUTER)
        (mount,) = chart["volumeMounts"]
        (listen,) = chart["env"]
        command = [word.replace(mount["mountPath"], volume) for word in chart["command"]]
        port = free_port()
        ready_path = chart["readinessProbe"]["httpGet"]["path"]
        with running(["env", f"{listen['name']}=127.0.0.1:{port}", *command], port, ready_path) as client:
            yield client


def answering(client):
    """The stand-ins that are in use now."""
    return {client.get("/v1/models").headers.get("x-replica") for _ in range(DRAWS)}


@contextlib.contextmanager
def fleet(count, **options):
    """Yield a client of a router, and the stand-ins behind it by address."""
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(in_thread(StandIn())) for _ in range(count)]
        by_address = {replica.address: replica for replica in replicas}
        client = stack.enter_context(router(by_address, **options))
        wait_for(lambda: answering(client) == set(by_address))
        yield client, by_address
