"""The load tester against Transom, and against a scripted server with a peer's habits."""

import asyncio
import json
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from serving import COMMAND, refusal, serve
from transom.errors import TransomError
from transom_server.bench.level import summarise
from transom_server.bench.limit import find_limit
from transom_server.bench.load import Load
from transom_server.bench.prompt_file import read_prompts
from transom_server.bench.target import Measurement
from transom_server.bench.watch import ServerView
from transom_server.options import BenchOptions


def bench(url, *flags):
    done = subprocess.run(
        [*COMMAND, "bench", url, "--output-len", "8", *map(str, flags)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout) if "--json" in flags else done.stdout


def test_a_sweep_agrees_with_the_servers_counters(server, tmp_path):
    before = server.wait_until_idle()
    report = bench(
        f"{server.url}/v1", "--concurrency", "1,5", "--input-len", 200, "--json", "--plot", tmp_path / "a.png"
    )
    generated = server.metrics()["transom_generated_tokens_total"] - before["transom_generated_tokens_total"]
    assert generated == sum(level["output_tokens"] for level in report["levels"]) + 2  # and two trial requests
    assert [(level["concurrency"], level["completed"], level["failed"]) for level in report["levels"]] == [
        (1, 4, 0),
        (5, 15, 0),
    ]
    for level in report["levels"]:
        assert level["prompt_tokens"] / level["completed"] == pytest.approx(200, rel=0.25)
        assert level["cached_tokens"] == level["server"]["preemptions"] == 0
        assert 0 < level["ttft_seconds"]["p50"] <= level["ttft_seconds"]["p99"] < level["seconds"]
        processes = level["server"]["peak_resident_bytes_by_process"]
        if psutil.LINUX:
            assert 0 < processes["http"] < processes["engine"] < level["server"]["peak_resident_bytes"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("workload", ["chat", "document"])
def test_workloads_that_share_prefixes(server, workload):
    levels = bench(server.url, "--workload", workload, "--concurrency", "2,2", "--json")["levels"]
    assert all(0.4 < level["cached_tokens"] / level["prompt_tokens"] < 0.8 for level in levels)


def test_finding_a_limit_set_by_the_cache_on_a_model_with_no_tokenizer(tiny_folder):
    flags = ["--load-format", "dummy", "--kv-cache-memory-bytes", "300KiB", "--max-num-queued-reqs", "3"]
    with serve(tiny_folder("gemma3_text") / "config.json", *flags) as server:
        table = bench(
            server.url, "--find-limit", "--input-len", 500, "--output-len", 60, "--max-ttft", 60, "--max-itl", 60
        )
    assert "stopped by cache" in table
    assert "HTTP 429" in table
    assert re.search(r"Peak memory\n +local +global +all (.*\n)+ +\d+( +[\d.]+ KiB){3}", table)


class Peer(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["authorization"])
        habit = next(
            (word for word in ("refuse", "break", "cut", "uncounted", "garble") if word in str(body.get("prompt"))),
            None,
        )
        self.send_response(503 if habit == "refuse" else 200)
        self.end_headers()
        self.emit({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        time.sleep(0.1)
        self.emit({"choices": [{"delta": {"content": "two tokens"}}]})
        if habit in ("break", "garble"):
            self.emit({"error": {"message": "\x1b[2J"}} if habit == "break" else [])
        elif habit != "cut":
            self.emit({"choices": [{"delta": {}, "finish_reason": "length"}]})
            usage = {"prompt_tokens": len(str(body.get("prompt") or body["messages"]).split()), "completion_tokens": 2}
            self.emit({"choices": [], "usage": None if habit == "uncounted" else usage})

    def emit(self, chunk):
        self.wfile.write(f": comment\r\n\r\ndata:{json.dumps(chunk)}\r\n\r\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def peer():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Peer)
    server.bodies, server.url = [], f"127.0.0.1:{server.server_port}"
    server.keys = set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_failures_are_counted_by_cause(peer, tmp_path):
    (tmp_path / "prompts.txt").write_text("fine\nrefuse\nbreak\ncut\nuncounted\ngarble\n")
    (level,) = bench(peer.url, "--prompts", tmp_path / "prompts.txt", "--concurrency", 2, "--json")["levels"]
    assert level["failures"] == dict.fromkeys(
        ["HTTP 503", "error in stream", "cut off", "no usage", "malformed stream"], 1
    )
    assert (level["completed"], level["failed"], level["output_tokens"]) == (1, 5, 2)
    assert level["ttft_seconds"]["p50"] >= 0.1, "the bare role was timed as a token"
    assert level["inter_token_seconds"]["p50"] is level["server"]["preemptions"] is None


def test_a_seed_repeats_a_run_and_levels_share_no_prefix(peer):
    runs = []
    for seed in (1, 1, 2):
        flags = [
            "--request-rate",
            "200,100",
            "--num-prompts",
            4,
            "--seed",
            seed,
            "--extra-body",
            '{"ignore_eos": null}',
        ]
        assert f"Seed {seed}" in bench(peer.url, *flags)
        assert not any("ignore_eos" in body for body in peer.bodies)
        runs.append({body["prompt"][:40] for body in peer.bodies[2:]})
        peer.bodies.clear()
    assert runs[0] == runs[1]
    assert len(runs[0] | runs[2]) == 16


def test_the_servers_own_key_is_never_sent(peer, monkeypatch):
    def keys_sent(*flags):
        peer.keys.clear()
        bench(peer.url, "--concurrency", 1, "--num-prompts", 1, *flags)
        return peer.keys

    monkeypatch.setenv("TRANSOM_API_KEY", "the server's")
    assert keys_sent() == {None}
    monkeypatch.setenv("TRANSOM_BENCH_API_KEY", "variable")
    assert keys_sent() == {"Bearer variable"}
    assert keys_sent("--api-key", "flag") == {"Bearer flag"}


def test_every_field_of_a_row_is_sent(peer, tmp_path):
    parts = [{"type": "text", "text": "a"}]
    fields = {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "response_format": {"type": "json_object"},
        "temperature": 0,
        "ignore_eos": False,
        "max_completion_tokens": 5,
    }
    rows = [
        {"messages": [{"role": "user", "content": parts}], "stream": False} | fields,
        {"text": "b", "stop": ["c"], "max_tokens": None},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    bench(peer.url, "--prompts", tmp_path / "rows.jsonl", "--concurrency", 1, "--num-prompts", 2)
    chat, completion = peer.bodies[-2:]
    assert chat.items() >= (fields | {"stream": True}).items()
    assert "max_tokens" not in chat
    assert chat["messages"][0]["content"][1:] == parts
    assert completion.items() >= {"stop": ["c"], "max_tokens": 8, "ignore_eos": True}.items()


def test_a_server_that_is_not_there(peer):
    peer.shutdown()
    peer.server_close()
    assert "connection" in refusal("bench", peer.url)


def test_prompt_files(tmp_path):
    chat = {"messages": [{"role": "user", "content": "c"}], "max_tokens": 3}
    path = tmp_path / "prompts.JSONL"
    path.write_text(
        f'"a\u2028é"\n\n{{"prompt": "b", "id": 7}}\n{json.dumps(chat)}', encoding="utf-8-sig", newline="\r\n"
    )
    assert read_prompts(path) == [{"prompt": "a\u2028é"}, {"prompt": "b", "id": 7}, chat]
    for content, cause in [("", "no prompts"), ('"a"\n{', "line 2, is not JSON"), ('{"q": "a"}', "line 1, needs")]:
        path.write_text(content)
        with pytest.raises(TransomError, match=cause):
            read_prompts(path)


STALLS = {"cache": 0, "slots": 0, "compute": 9}


@pytest.mark.parametrize(
    ("arrivals", "view", "cause"),
    [
        ([9, 9.1], ServerView(preemptions=2, admission_stalls=STALLS), "cache"),
        ([9, 9.1], ServerView(admission_stalls=STALLS | {"cache": 5}), "cache"),
        ([9, 9.1], ServerView(admission_stalls=STALLS | {"slots": 5}), "queue"),
        ([9, 9.1], ServerView(admission_stalls=STALLS), "compute"),
        ([1, 2], ServerView(admission_stalls=STALLS | {"slots": 5}), "compute"),
        ([9, 9.1], ServerView(peak_cache_usage=0.99), "cache"),
        ([9, 9.1], ServerView(), "queue"),
        ([1, 2], ServerView(), "compute"),
    ],
)
def test_the_search_finds_the_edge_and_names_its_cause(arrivals, view, cause):
    tried = []

    async def run_level(clients):
        tried.append(clients)
        load = Load(None)
        load.samples, load.seconds = [Measurement(0, arrivals if clients > 11 else [0.1, 0.2])], 10
        return summarise(load, view, clients, None)

    limit = asyncio.run(find_limit(run_level, BenchOptions()))
    assert (limit.concurrency, limit.stopped_by, tried) == (11, cause, [1, 2, 4, 8, 16, 12, 10, 11])
    assert asyncio.run(find_limit(run_level, BenchOptions(max_concurrency=6))).stopped_by is None
