"""A real `transom serve` process on a real socket."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "transom_server"]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log_file):
        self.process, self._log_file = process, log_file
        started = wait_for(
            lambda: re.search(r'Serving on (http\S+?)("}|)\n', self.log) or process.poll() is not None, 280
        )
        assert process.poll() is None, self.log
        self.url = started.group(1)
        self.port = int(self.url.rpartition(":")[2])
        self.http = httpx.Client(base_url=self.url, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unset", max_retries=0)
        (self.engine,) = self.children("transom.engine.process")

    def children(self, module):
        return [child for child in psutil.Process(self.process.pid).children() if module in child.cmdline()]

    @property
    def log(self):
        with open(self._log_file.name) as file:
            return file.read()

    def metrics(self):
        """Keyed by name, or by name and label values where there are labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {(s.name, *s.labels.values()) if s.labels else s.name: s.value for s in samples}

    def wait_until_idle(self):
        def idle():
            metrics = self.metrics()
            return not (metrics["transom_requests_running"] or metrics["transom_requests_waiting"]) and metrics

        return wait_for(idle)


@contextlib.contextmanager
def serve(model, *flags, env=None, program=COMMAND):
    command = [*program, "serve", str(model), "--port", "0", "--served-model-name", "m", *flags]
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))
        try:
            yield Server(process, log)
        finally:
            process.kill()
            process.wait()


def refusal(*arguments, env=None):
    """What a command that must fail says."""
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=120)
    assert done.returncode != 0
    assert "Traceback" not in done.stderr, done.stderr
    return done.stderr.splitlines()[-1]


@contextlib.contextmanager
def raw_request(server, prompt=(5, 6), headers="", **fields):
    """Sent, and never read."""
    body = json.dumps({"prompt": prompt, "max_tokens": 10**6, "ignore_eos": True} | fields).encode()
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        head += f"{headers}Content-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        yield connection
