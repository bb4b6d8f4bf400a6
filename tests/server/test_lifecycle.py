"""Hang-ups, faults, keys and metrics, over real sockets."""

import contextlib
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from serving import raw_request, serve, wait_for
from tiny import POISON, WINDOW, random_prompt

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def narrow(slow_folder):
    with serve(
        slow_folder,
        "--max-num-seqs",
        "2",
        "--max-num-queued-reqs",
        "2",
        "--vllm-metrics",
        "--allowed-origins",
        '["https://app.example"]',
    ) as server:
        yield server


def wait_for_load(server, running, waiting=0):
    def reached():
        metrics = server.metrics()
        return (metrics["transom_requests_running"], metrics["transom_requests_waiting"]) == (
            running,
            waiting,
        ) and metrics

    return wait_for(reached)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_hanging_up_stops_the_work(narrow, stage, stream):
    before = narrow.wait_until_idle()
    with contextlib.ExitStack() as others:
        ahead = 2 if stage == "queued" else 0
        if ahead:
            others.enter_context(raw_request(narrow, n=2))
            wait_for_load(narrow, 2)
        with raw_request(narrow, [5] * (300_000 if stage == "prefill" else 3), stream=stream):
            wait_for_load(narrow, *((2, 1) if ahead else (1, 0)))
            assert narrow.http.get("/health").status_code == 200
        after = wait_for_load(narrow, ahead)
        assert after["transom_requests_total", "aborted"] == before["transom_requests_total", "aborted"] + 1
    after = narrow.wait_until_idle()
    assert after["transom_kv_used_bytes"] == 0
    if stage == "prefill":
        assert after["transom_generated_tokens_total"] == before["transom_generated_tokens_total"]


def test_a_full_queue_answers_429(narrow):
    narrow.wait_until_idle()
    with raw_request(narrow, n=4):
        wait_for_load(narrow, 2, 2)
        response = narrow.http.post("/v1/completions", json={"prompt": "a"})
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")


@pytest.mark.parametrize("stream", [False, True])
def test_logits_that_are_not_finite_fail_one_request(narrow, stream):
    def ask(prompt):
        options = {"max_tokens": 300, "seed": 0, "stream": stream, "extra_body": {"ignore_eos": True}}
        answer = narrow.openai.completions.create(model="m", prompt=prompt, **options)
        return "".join(chunk.choices[0].text for chunk in (answer if stream else [answer]))

    errors = narrow.wait_until_idle()["transom_requests_total", "error"]
    alone = ask([5, 6])
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(ask, [5, 6])
        with pytest.raises(openai.APIError, match="not finite"):
            ask([5, POISON] * 20)
    assert beside.result() == alone == ask([5, 6])  # the last one inherits pages full of NaN
    assert narrow.metrics()["transom_requests_total", "error"] == errors + 1


def test_cache_metrics_add_up(narrow):
    narrow.wait_until_idle()
    with raw_request(narrow, [5] * 500):
        metrics = wait_for(lambda: (m := narrow.metrics())["transom_kv_uniform_bytes"] > 600 * 768 and m)
    layer_bytes = {key[1:]: value for key, value in metrics.items() if key[0] == "transom_kv_layer_bytes"}
    assert sum(layer_bytes.values()) + metrics["transom_kv_padding_bytes"] == metrics["transom_kv_used_bytes"] > 0
    assert (
        sum(metrics[f"transom_kv_{part}_bytes"] for part in ("used", "cached", "free"))
        == metrics["transom_kv_capacity_bytes"]
    )
    assert (
        metrics["vllm:kv_cache_usage_perc", "m"]
        == metrics["transom_kv_used_bytes"] / metrics["transom_kv_capacity_bytes"]
    )
    assert (metrics["vllm:num_requests_running", "m"], metrics["vllm:num_requests_waiting", "m"]) == (1, 0)
    assert metrics["transom_kv_layer_window_tokens", "local", "0"] == WINDOW
    assert metrics["transom_kv_layer_window_tokens", "global", "2"] == 0
    assert (
        metrics["transom_kv_layer_tokens", "local", "0"] <= 48 < 600 < metrics["transom_kv_layer_tokens", "global", "2"]
    )
    assert metrics["transom_model_weight_bytes"] > 0
    if psutil.LINUX:
        assert metrics["process_resident_memory_bytes"] > 0 < metrics["transom_engine_process_resident_memory_bytes"]


def test_counters_follow_usage(narrow):
    before = narrow.wait_until_idle()
    body = {"prompt": [5] * 30, "n": 2, "max_tokens": 7, "ignore_eos": True}
    assert narrow.http.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == 44
    narrow.http.post("/v1/completions", json={"prompt": "a", "n": 0})
    change = {key: value - before[key] for key, value in narrow.metrics().items()}
    assert (change["transom_prompt_tokens_total"], change["transom_generated_tokens_total"]) == (30, 14)
    assert change["vllm:generation_tokens_total", "m"] == change["vllm:request_generation_tokens_sum", "m"] == 14
    assert change["vllm:request_max_num_generation_tokens_sum", "m"] == 7
    assert change["vllm:request_success_total", "length", "m"] == 2
    assert change["vllm:request_decode_time_seconds_sum", "m"] == pytest.approx(
        change["transom_inter_token_seconds_sum"]
    )
    outcomes = {key[1]: value for key, value in change.items() if key[0] == "transom_requests_total"}
    assert outcomes == {"stop": 0, "length": 1, "aborted": 0, "rejected": 1, "error": 0}
    counts = [
        change[f"transom_{name}_seconds_count"] for name in ("time_to_first_token", "inter_token", "queue", "request")
    ]
    assert counts == [2, 12, 2, 1]


def test_a_small_cache_and_an_api_key(tiny_folder):
    flags = ["--kv-cache-memory-bytes", "200KiB", "--max-model-len", "4096"]
    with serve(tiny_folder("gemma3_text"), *flags, env={"TRANSOM_API_KEY": "sesame"}) as server:
        for path in (
            "/v1/completions",
            "/v1/chat/completions",
            "/tokenize",
            "/detokenize",
            "/v1/models",
            "/health/../v1/models",
        ):
            for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é".encode()}):
                assert server.http.post(path, json={"prompt": "a"}, headers=headers).status_code == 401
        assert server.http.get("/health").status_code == server.http.get("/metrics").status_code == 200

        limit = server.http.get("/v1/models", headers=KEY).json()["data"][0]["max_model_len"]
        assert limit < 4000
        answers = [
            server.http.post(
                "/v1/completions", json={"prompt": random_prompt(length), "ignore_eos": True}, headers=KEY
            ).json()
            for length in (4000, limit - 1)
        ]
        assert answers[0]["error"]["code"] == "context_length_exceeded"
        assert answers[1]["usage"]["total_tokens"] == limit
        assert server.metrics()["transom_preemptions_total"] == 0
        assert "sesame" not in server.log
        assert "fit at once" in server.log

        server.process.kill()
        wait_for(lambda: not server.engine.is_running() or server.engine.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize(("fault", "cause"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "no progress")])
def test_a_dead_or_hung_engine_fails_every_client(slow_folder, fault, cause):
    with serve(slow_folder, "--engine-timeout", "3") as server, ThreadPoolExecutor() as pool:
        options = {"model": "m", "prompt": [5], "max_tokens": 10**6, "extra_body": {"ignore_eos": True}}
        clients = [
            pool.submit(server.openai.completions.create, **options),
            pool.submit(lambda: list(server.openai.completions.create(**options, stream=True))),
        ]
        wait_for_load(server, 2)
        server.engine.send_signal(fault)
        wait_for(lambda: server.http.get("/health").status_code == 503)
        for client in clients:
            with pytest.raises(openai.APIError, match=cause):
                client.result()
        assert server.process.wait(30) == 1
        assert not server.engine.is_running()


def test_sigterm_drains(slow_folder):
    with serve(slow_folder, "--shutdown-timeout", "5") as server:
        options = {"model": "m", "prompt": [5], "stream": True, "extra_body": {"ignore_eos": True}}
        short, endless = (server.openai.completions.create(**options, max_tokens=n) for n in (300, 10**6))
        server.process.terminate()
        wait_for(lambda: server.http.get("/health").status_code == 503)
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(10) == 0
        assert "Traceback" not in server.log


SLOW_LAYERS = """
import time
from transom_kernels.cpu.backend import CpuBackend

def attend(self, q, *arguments, usual=CpuBackend.attend, **options):
    time.sleep(0.02 * len(q) * (len(q) > 20))
    return usual(self, q, *arguments, **options)

CpuBackend.attend = attend
"""


def test_a_slow_step_is_not_a_hung_one(tiny_folder, tmp_path):
    """On any machine, each layer of this one step takes 0.6 seconds, and all of them twice the timeout."""
    config = json.loads((tiny_folder("llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 8}))
    (tmp_path / "sitecustomize.py").write_text(SLOW_LAYERS)
    flags = ["--load-format", "dummy", "--engine-timeout", "2", "--max-num-batched-tokens", "512"]
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with serve(tmp_path, *flags, env=env) as server:
        assert server.http.post("/v1/completions", json={"prompt": [5] * 30, "max_tokens": 1}).status_code == 200
        assert server.metrics()["transom_prefill_seconds_sum"] > 4


def test_a_silent_stream_sends_comments_and_no_choices(narrow):
    narrow.wait_until_idle()
    with raw_request(narrow, n=2):
        wait_for_load(narrow, 2)
        with narrow.http.stream("POST", "/v1/completions", json={"prompt": "a", "stream": True}) as response:
            assert next(response.iter_lines()) == ": keep-alive"


def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(slow_folder):
    with serve(slow_folder) as server, raw_request(server, stream=True, n=64, logprobs=5):
        wait_for_load(server, 64)
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
        assert server.wait_until_idle()["transom_requests_total", "aborted"] == 1
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(10) == 0


def test_an_allowed_origin(narrow):
    origin = {"origin": "https://app.example"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}
    narrow.wait_until_idle()
    for response in (
        narrow.http.options("/v1/completions", headers=origin | asking),
        narrow.http.post("/v1/completions", json={"prompt": "a"}, headers=origin),
    ):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin["origin"])
    assert narrow.http.post("/v1/completions", headers={"origin": "https://other.example"}).status_code == 403


def test_ctrl_c_stops_at_once(slow_folder):
    with serve(slow_folder) as server, raw_request(server, stream=True):
        wait_for_load(server, 1)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(10) == 0
        assert "Traceback" not in server.log
        assert not server.engine.is_running()
