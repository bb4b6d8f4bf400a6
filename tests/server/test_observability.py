"""What an operator is told: the log, request ids, traces and refusals."""

import json
import os
import re
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

import otlp_receiver
from serving import COMMAND, raw_request, refusal, serve, wait_for
from tiny import POISON, random_prompt
from transom_server.record import Record

KEY = "sesame"
AUTHORIZATION = f"Authorization: Bearer {KEY}\r\n"
SECRET = "confidential"
HASTY = """
from transom_server import throughput
from transom_server.api import connection
throughput.PERIOD_SECONDS = 0.2
connection.SENDING_SECONDS = 1
import transom_server.__main__
"""


@pytest.fixture(scope="module")
def receiver():
    with otlp_receiver.over_http() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def observed(slow_folder, receiver):
    flags = ["--log-format", "json", "--otlp-traces-endpoint", receiver.url, "--api-key", KEY]
    flags += ["--queue-timeout", "1", "--max-num-seqs", "2", "--kv-cache-memory-bytes", "200KiB"]
    flags += ["--spec-method", "none", "--allowed-origins", "https://app.example"]
    program = [sys.executable, "-c", HASTY]
    with serve(slow_folder, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "50"}, program=program) as server:
        server.http.headers["x-api-key"] = KEY
        yield server
        for text in (str(entries(server.log)), str(receiver.exports)):
            assert KEY not in text
            assert SECRET not in text


def entries(log):
    """Fails on any line that is not JSON."""
    return [json.loads(line) for line in log.split("\n")[:-1]]


def line_of(server, request_id):
    def lines():
        return [each for each in entries(server.log) if each.get("request_id") == request_id and "status" in each]

    (line,) = wait_for(lines)
    return line


def complete(server, headers=None, **body):
    body = {"prompt": SECRET, "max_tokens": 5, "ignore_eos": True} | body
    return server.http.post("/v1/completions", json=body, headers=headers)


def line_for(server, response):
    return line_of(server, response.headers["x-request-id"])


def refusals(server):
    return {key[1:]: value for key, value in server.metrics().items() if key[0] == "transom_refusals_total" and value}


def new_refusals(server, before):
    return {key: value - before.get(key, 0) for key, value in refusals(server).items() if value != before.get(key)}


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_line(observed, stream):
    prompt = [2, *random_prompt(99, seed=7)]
    complete(observed, prompt=prompt, cache_salt=str(stream))
    computed = observed.metrics()["transom_computed_prompt_tokens_total"]
    response = complete(
        observed, {"x-request-id": f"mine-{stream}"}, prompt=prompt, cache_salt=str(stream), stream=stream
    )
    line = line_of(observed, f"mine-{stream}")
    assert response.headers["x-request-id"] == f"mine-{stream}"
    expected = {"route": "/v1/completions", "model": "m", "status": 200, "error": None, "outcome": "length"}
    expected |= {"prompt_tokens": 100, "cached_tokens": 96, "output_tokens": 5, "preemptions": 0, "level": "info"}
    assert expected.items() <= line.items()
    before_first_token = sum(line[f"{phase}_seconds"] for phase in ("prepare", "queue", "prefill"))
    assert 0 < line["queue_seconds"] < line["ttft_seconds"] == pytest.approx(before_first_token, abs=0.001)
    assert observed.metrics()["transom_computed_prompt_tokens_total"] - computed == 4


@pytest.mark.parametrize("offered", [None, "x" * 129, "two words", "é\u2028".encode()])
def test_an_id_is_made_unless_a_usable_one_is_given(observed, offered):
    response = observed.http.get("/version", headers={"x-request-id": offered} if offered else {})
    assert re.fullmatch("[0-9a-f]{32}", line_for(observed, response)["request_id"])


def test_probes_have_ids_and_stay_out_of_the_log(observed):
    paths = ("/health", "/metrics", "/", "/dashboard/main.js", "/dashboard/requests")
    ids = [observed.http.get(path).raise_for_status().headers["x-request-id"] for path in paths]
    asking = {"origin": "https://app.example", "access-control-request-method": "POST"}
    assert line_for(observed, observed.http.options("/v1/completions", headers=asking))["status"] == 200
    assert not [each for each in ids if each in observed.log]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "route", "reason"),
    [
        ("/v1/completions", {}, {"x-api-key": SECRET}, 401, None, "invalid_api_key"),
        ("/v1/messages", {}, {"origin": f"https://{SECRET}.example"}, 403, None, "origin_not_allowed"),
        ("/v1/completions", {"prompt": "a", "model": SECRET}, {}, 404, None, "model_not_found"),
        ("/v1/completions", {"prompt": [2] * 9000}, {}, 400, None, "context_length_exceeded"),
        ("/v1/chat/completions", {"messages": SECRET}, {}, 400, None, "invalid_request"),
        ("/tokenize", [SECRET], {}, 400, None, "invalid_request"),
        (f"/{SECRET}%0Aforged?{SECRET}", {}, {}, 404, "other", "not_found"),
        (f"/v1/models/{SECRET}", {}, {}, 405, "/v1/models/{name}", "method_not_allowed"),
    ],
)
def test_refusals_are_logged_and_counted(observed, path, body, headers, status, route, reason):
    before = refusals(observed)
    line = line_for(observed, observed.http.post(path, json=body, headers=headers))
    assert (line["route"], line["status"], line["error"], line["level"]) == (route or path, status, reason, "warning")
    assert new_refusals(observed, before) == {(reason, route or path): 1}


@pytest.mark.parametrize(
    ("rest", "status", "route", "reason"),
    [
        (f"Long: {'a' * 80_000}", 431, "other", "head_too_large"),
        ("Not a header\r\n\r\n", 400, "other", "invalid_request"),
        (f"{AUTHORIZATION}Content-Length: 9\r\n\r\n{{", 408, "/v1/completions", "request_timeout"),
    ],
    ids=["long head", "malformed", "stalled body"],
)
def test_refusals_by_the_connection(observed, rest, status, route, reason):
    before = refusals(observed)
    address = ("127.0.0.1", observed.port)
    with socket.create_connection(address), socket.create_connection(address) as connection:  # the silent one is none
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Request-Id: raw-{status}\r\nAccept: */*\r\n"
        connection.sendall((head + rest).encode())
        assert f"x-request-id: raw-{status}".encode() in connection.recv(4096)
    assert new_refusals(observed, before) == {(reason, route): 1}
    assert line_of(observed, f"raw-{status}")["status"] == status


def test_every_route_has_a_name(observed):
    paths = observed.http.get("/openapi.json").json()["paths"]
    assert [path for path in paths if Record.arriving({"path": path}).route != path] == []


@pytest.mark.parametrize(("stream", "status"), [(False, 500), (True, 200)])
def test_a_failure_is_no_refusal(observed, stream, status):
    before = refusals(observed)
    line = line_for(observed, complete(observed, prompt=[2, POISON], stream=stream))
    assert (line["status"], line["outcome"], line["error"]) == (status, "error", "generation_failed")
    assert not new_refusals(observed, before)


def test_preemptions_are_told_by_request(observed):
    before = observed.wait_until_idle()["transom_preemptions_total"]
    line = line_for(observed, complete(observed, prompt=[[2] + [5] * 200, [2] + [6] * 200], max_tokens=200))
    assert line["preemptions"] == observed.metrics()["transom_preemptions_total"] - before > 0


def test_the_queue_timeout_refuses_only_requests_that_have_not_begun(observed):
    before = refusals(observed)
    with raw_request(observed, [2, 5], f"{AUTHORIZATION}X-Request-Id: ahead\r\n", n=128):
        wait_for(lambda: observed.metrics()["transom_requests_waiting"])
        response = complete(observed, stream=True)
        assert (response.status_code, response.json()["error"]["code"]) == (429, "queue_timeout")
        assert response.headers["retry-after"]
        line = line_for(observed, response)
        assert line["queue_seconds"] >= 0.99
        assert (line["outcome"], line["ttft_seconds"]) == ("rejected", None)
        (ahead,) = observed.http.get("/dashboard/requests").json()["active"]
        assert (ahead["request_id"], ahead["state"]) == ("ahead", "decode")
    line = line_of(observed, "ahead")
    assert (line["status"], line["outcome"], line["error"]) == (499, "aborted", "client_disconnected")
    assert new_refusals(observed, before) == {("queue_timeout", "/v1/completions"): 1}
    observed.wait_until_idle()


def test_throughput_is_logged_while_busy_only(observed):
    def lines():
        return [each for each in entries(observed.log) if each["message"] == "throughput"]

    with raw_request(observed, [2, 5], AUTHORIZATION, n=128):
        wait_for(lambda: any(each["waiting"] and each["output_tokens_per_second"] for each in lines()))
    signs_of_work = ("running", "waiting", "prompt_tokens_per_second", "output_tokens_per_second")
    assert all(any(each[sign] for sign in signs_of_work) for each in lines())
    assert 0 < max(each["cache_usage"] for each in lines()) <= 1
    observed.wait_until_idle()


def test_a_trace_under_the_callers(observed, receiver):
    trace_id = "ab" * 16
    headers = {"traceparent": f"00-{trace_id}-{'cd' * 8}-01", "tracestate": f"!{SECRET}"}
    line = line_for(observed, complete(observed, headers))
    spans = wait_for(lambda: len(receiver.spans(trace_id)) == 4 and receiver.spans(trace_id))
    request = spans["POST /v1/completions"]
    assert line["trace_id"] == trace_id
    assert request.parent_span_id.hex() == "cd" * 8
    expected = {"transom.request_id": line["request_id"], "gen_ai.usage.output_tokens": 5}
    assert expected.items() <= otlp_receiver.attributes(request).items()
    phases = [spans[name] for name in ("queue", "prefill", "decode")]
    assert all(span.parent_span_id == request.span_id for span in phases)
    moments = [moment for span in phases for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    assert request.start_time_unix_nano < moments[0] <= moments[-1] < request.end_time_unix_nano
    assert moments == sorted(moments)


def test_the_caller_decides_on_sampling_and_a_bad_parent_starts_a_trace(observed, receiver):
    complete(observed, {"traceparent": f"00-{'ef' * 16}-{'cd' * 8}-00"})
    line = line_for(observed, complete(observed, {"traceparent": SECRET}, prompt=[2, POISON]))
    request = wait_for(lambda: receiver.spans(line["trace_id"]).get("POST /v1/completions"))
    assert not request.parent_span_id
    assert request.status.code == request.status.STATUS_CODE_ERROR
    assert not receiver.spans("ef" * 16)


def test_versions(observed):
    assert observed.http.get("/version").json() == {"version": version("transom")}
    assert (
        f'version="{version("transom")}"' in re.search("transom_build_info{.*", observed.http.get("/metrics").text)[0]
    )
    assert subprocess.check_output([*COMMAND, "--version"], text=True) == f"transom {version('transom')}\n"


def test_a_text_line_cannot_be_forged(server):
    complete(server, {"x-request-id": 'a"status=500'})
    line = wait_for(lambda: re.search(r'.* INFO request request_id="a\\"status=500" .*\n', server.log))[0]
    assert " route=/v1/completions status=200 " in line


NOISY = """
import logging, os, subprocess, sys, warnings
from transom.system.logs import about_request, start_logging
start_logging("warning", "json")
logging.getLogger("transom").info("unwanted")
with about_request("r1"):
    logging.getLogger("transom").error("two\\nlines")
logging.getLogger("some.library").warning("library")
warnings.warn("warned")
os.write(2, b'native \\xff\\r{"time": cut\\n')
print("printed")
subprocess.run([sys.executable, "-c", "raise KeyError('plain child')"])
joining = "from transom.system.logs import join_log; join_log()"
subprocess.run([sys.executable, "-c", f"{joining}; raise KeyError('own child')"])
raise KeyError("crash")
"""


def test_whatever_any_process_prints_is_json():
    done = subprocess.run([sys.executable, "-c", NOISY], capture_output=True, text=True)
    lines = entries(done.stderr)
    messages = "\n".join(line["message"] for line in lines)
    assert (done.stdout, lines[0]["request_id"]) == ("", "r1")
    for words in ("two\nlines", "library", "warned", "native", "cut", "printed", "plain child"):
        assert words in messages
    assert "unwanted" not in messages
    assert {line["traceback"].splitlines()[-1] for line in lines if line["level"] == "critical"} == {
        "KeyError: 'own child'",
        "KeyError: 'crash'",
    }


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--no-such-flag"], "unknown arguments"),
        (["--log-level", "loud"], "--log-level"),
        (["--queue-timeout", "0"], "--queue-timeout"),
        (["--otlp-traces-endpoint", "localhost"], "give a URL"),
        (["--port", "0"], "config.json"),
    ],
)
def test_a_failed_start_is_json(tmp_path, flags, words):
    command = [*COMMAND, "serve", tmp_path, *flags]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRANSOM_LOG_FORMAT": "json"})
    assert done.returncode
    assert words in entries(done.stderr)[-1]["message"]


def test_traces_without_the_extra(tmp_path, receiver):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['opentelemetry.sdk'] = None")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert "otel extra" in refusal("serve", tmp_path, "--otlp-traces-endpoint", receiver.url, env={"PYTHONPATH": path})
