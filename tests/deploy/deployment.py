"""The files in deploy/, and the programs that check them. deploy/install-check-tools installs those."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml

from serving import wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/transom"
KEDA = {"keda.enabled": "true", "keda.prometheusUrl": "http://prometheus:9090", "serviceMonitor.enabled": "true"}


def needs(*programs):
    missing = ", ".join(program for program in programs if not shutil.which(program))
    return pytest.mark.skipif(bool(missing), reason=f"not on PATH: {missing} (see deploy/install-check-tools)")


def run(*command, env=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def template(values=None):
    settings = [f"--set={name}={value}" for name, value in ({"image": "transom:test"} | (values or {})).items()]
    return run("helm", "template", "chat", CHART, "--namespace=llm", *settings)


def render(values=None):
    """The chart's objects, by kind and name."""
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(template(values)) if item}


def pod(objects, name="chat-transom"):
    return objects["Deployment", name]["spec"]["template"]


def container(objects, name="chat-transom"):
    return pod(objects, name)["spec"]["containers"][0]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, port, ready_path):
    """Yield a client of a program that listens on `port`."""
    with (
        tempfile.NamedTemporaryFile("w+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):
        process = subprocess.Popen(command, stdout=log, stderr=log)

        def ready():
            assert process.poll() is None, Path(log.name).read_text()
            with contextlib.suppress(httpx.TransportError):
                return http.get(ready_path).is_success

        try:
            wait_for(ready)
            yield http
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def held(http, route, **body):
    """A request that has its first token, and runs until the block ends."""
    with http.stream("POST", route, json=body | {"stream": True, "max_tokens": 4000, "ignore_eos": True}) as response:
        assert response.status_code == 200, response.read()
        lines = response.iter_lines()
        next(line for line in lines if line.startswith("data:"))
        yield
