"""Overload, a short soak, and generated requests."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import aiohttp

from serving import serve
from tiny import random_prompt
from transom.system.host import raise_open_file_limit


async def post_all(server, bodies):
    """Every connection is open before any reply is read."""
    async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        responses = await asyncio.gather(*(session.post("/v1/completions", json=body) for body in bodies))
        return [(response.status, await response.text()) for response in responses]


def test_a_thousand_open_streams(server):
    raise_open_file_limit()
    bodies = [{"prompt": random_prompt(9, seed), "stream": True, "ignore_eos": True} for seed in range(1000)]
    for status, text in asyncio.run(post_all(server, bodies)):
        assert (status, text.count('"choices"')) == (200, 16)
        assert text.endswith("data: [DONE]\n\n")
    assert server.wait_until_idle()["transom_kv_used_bytes"] == 0


def test_ten_times_the_cache_gives_solo_answers_or_429(tiny_folder):
    flags = ["--dtype", "float32", "--kv-cache-memory-bytes", "700KiB", "--max-num-queued-reqs", "40"]
    options = {"max_tokens": 120, "ignore_eos": True, "return_token_ids": True}
    bodies = [{"prompt": random_prompt(30 + seed, seed), "seed": seed, **options} for seed in range(70)]
    with serve(tiny_folder("gemma3_text"), *flags) as server:
        answers = asyncio.run(post_all(server, bodies))
        assert {status for status, _ in answers} == {200, 429}
        assert server.metrics()["transom_preemptions_total"] > 0
        assert server.metrics()["transom_cached_tokens_total"] == 0
        for body, (status, text) in zip(bodies, answers, strict=True):
            if status == 200:
                solo = server.http.post("/v1/completions", json=body | {"cache_salt": "cold"}).json()
                assert json.loads(text)["choices"] == solo["choices"]


def test_a_short_soak(tiny_folder):
    script = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    flags = ["--seconds", "10", "--dtype", "float32", "--kv-cache-memory-bytes", "2MiB"]
    done = subprocess.run([sys.executable, script, tiny_folder("gemma3_text"), *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_request_that_the_schema_suggests_gets_a_5xx(tiny_folder, tmp_path):
    with serve(tiny_folder("gemma3_text"), "--max-model-len", "64") as server:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "0"]
        command += ["--checks", "not_a_server_error", "--max-examples", "40", "--phases", "coverage,fuzzing"]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout
        assert server.metrics()["transom_generated_tokens_total"] > 0
        assert "Traceback" not in server.log
