import json
import os
import re
import subprocess
import sys

import pytest
from deployment import DEPLOY, ROOT, free_port, needs, run

from transom_server.options import ServerOptions

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")


@needs("hadolint")
def test_hadolint():
    run("hadolint", ROOT / "Dockerfile")


def test_the_build_context_holds_what_is_copied():
    copied = {path for line in re.findall(r"^COPY (.*)", DOCKERFILE, re.M) for path in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert all((ROOT / path).exists() for path in copied)


def test_the_health_check_follows_the_server(server):
    _, *arguments = json.loads(re.search(r"^HEALTHCHECK .*? CMD (.*)", DOCKERFILE, re.M).group(1))
    for port, status in ((server.port, 0), (free_port(), 1)):
        done = subprocess.run([sys.executable, *arguments], env={"TRANSOM_PORT": str(port)}, capture_output=True)
        assert done.returncode == status


@needs("docker-compose")
@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.cuda.yaml"]])
def test_compose(files):
    flags = [f"--file={DEPLOY / file}" for file in files]
    env = {"PATH": os.environ["PATH"], "MODEL": "a/b"}
    services = json.loads(run("docker-compose", *flags, "config", "--format=json", env=env))["services"]
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all(os.path.exists(mount["source"]) for mount in service["volumes"] if mount["type"] == "bind")
    transom = services["transom"]
    assert transom["command"] == ["a/b"]
    assert transom["environment"].get("TRANSOM_API_KEY") != ""  # the server refuses an empty key
    assert int(transom["stop_grace_period"].removesuffix("s")) > ServerOptions().shutdown_timeout
    assert transom["build"].get("args") == ({"DEVICE": "cuda"} if len(files) == 2 else None)
