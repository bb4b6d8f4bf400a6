"""The command line, and a stand-in for the hub on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch

import tiny
from gguf_writing import write_gguf
from serving import refusal, serve

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.server.silent_on in self.path:
            return self.rfile.read()  # until the client hangs up
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        repo, action, name = parts[1], "".join(parts[2:3]), "/".join(parts[4:])
        files = self.server.repos.get(repo)
        if files is None:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if action == "tree":
            listing = [
                {"type": "file", "path": n, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for n, data in files.items()
            ]
            return self.answer(200, json.dumps(listing).encode())
        if action != "resolve":
            info = {"id": f"org/{repo}", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self.answer(200, json.dumps(info).encode())
        if repo == "gated":
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        self.server.fetched.add(name)
        return self.answer(200, files[name], {"ETag": hashlib.sha1(files[name]).hexdigest(), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    model = tiny.tiny_model("gemma2")
    folder = tiny.save(model, tmp_path / "model", max_shard_size="100KB")
    files = {path.name: path.read_bytes() for path in folder.iterdir()} | {
        "pytorch_model.bin": b"x",
        "modeling.py": b"x",
    }
    config = json.loads(files["config.json"])
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fetched = set()
    server.silent_on = "no path"
    server.repos = {
        "good": files,
        "gated": files,
        "gptq": files
        | {"config.json": json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}).encode()},
        "huge": files
        | {"config.json": json.dumps(config | {"hidden_size": 2**20, "intermediate_size": 2**20}).encode()},
        "gguf": {"mmproj-F32.gguf": b"x", "tiny-F32.gguf": write_gguf(model, tmp_path / "m.gguf").read_bytes()},
    }
    server.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "home")}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("model", ["org/good", "org/gguf:f32"])
def test_serving_from_the_hub_then_offline(hub, model):
    for env in (hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}):
        with serve(model, "--dtype", "float32", env=env) as server:
            assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
    assert not hub.fetched & {"pytorch_model.bin", "modeling.py", "mmproj-F32.gguf"}


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("org/gated", "accept its licence"),
        ("org/absent", "check the name"),
        ("org/gptq", "quantised with gptq"),
        ("org/huge", "use a smaller model"),
        ("org/gguf", "org/gguf:Q8_0"),
        ("org/gguf:Q2_K", "choose among: tiny-F32.gguf"),
        ("./absent", "check the path"),
    ],
)
def test_models_are_refused_before_their_weights_download(hub, model, advice):
    assert advice in refusal("serve", model, "--port", "0", env=hub.env)
    assert not any(name.endswith((".safetensors", ".gguf")) for name in hub.fetched)


IMPATIENT = {"HF_HUB_ETAG_TIMEOUT": "1", "HF_HUB_DOWNLOAD_TIMEOUT": "1"}
OPEN_WEIGHTS = """
import sys
from transom.loading.checkpoint import open_checkpoint
from transom.loading.sources import open_source
from transom.options import EngineOptions

open_source(open_checkpoint(sys.argv[1], EngineOptions()))
"""


@pytest.mark.parametrize("model", ["org/good", "org/gguf:f32"])
def test_a_hub_that_never_answers(hub, model):
    def open_weights(**env):
        command = [sys.executable, "-c", OPEN_WEIGHTS, model]
        subprocess.run(command, env=os.environ | hub.env | env, check=True, timeout=120)

    hub.silent_on = "/"
    assert "timed out" in refusal("serve", model, "--port", "0", env=hub.env | IMPATIENT)
    hub.silent_on = "no path"
    open_weights()
    hub.silent_on = "/"
    open_weights(**IMPATIENT)


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another with --port" in refusal("serve", "./absent", "--port", taken.getsockname()[1])


def test_unknown_flags_are_refused_together():
    message = refusal("serve", "./absent", "--trust-remote-code", "--swap-space=4", "--block-size", "8")
    assert "--trust-remote-code --swap-space --block-size" in message
    assert "from-vllm.md" in message


def test_variables():
    assert "enableServiceLinks" in refusal("serve", "./absent", env={"TRANSOM_PORT": "tcp://10.0.0.1:80"})
    assert "key is empty" in refusal("serve", "./absent", env={"TRANSOM_API_KEY": ""})
    assert "does not exist" in refusal("serve", "./absent", "--port", "0", env={"TRANSOM_PORT": "overridden"})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu(tiny_folder):
    assert "--device cpu" in refusal("serve", tiny_folder("llama"), "--port", "0", "--device", "cuda")


def test_help_needs_no_transformers():
    script = "import sys, transom_server.cli.main; assert not {'torch', 'transformers'} & sys.modules.keys()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
