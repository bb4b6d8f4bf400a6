"""What a connection, a body and a request may hold, over real sockets."""

import contextlib
import json
import select
import signal
import socket
import sys
import time

import psutil
import pytest

from serving import raw_request, serve, wait_for
from transom_server.api import connection

SUPERVISOR = "transom.frontend.sandbox.supervisor"
JSON = {"content-type": "application/json"}
# llguidance compares every pattern with every other, which takes far longer than any test runs.
SLOW_SCHEMA = {"type": "object", "patternProperties": {f"^a{index}b$": {} for index in range(5000)}}
IMPATIENT = "from transom_server.api import connection as c; c.SENDING_SECONDS = 1; import transom_server.__main__"


@pytest.fixture(scope="module")
def limited(slow_folder):
    flags = ["--max-request-memory-bytes", "320MiB", "--engine-timeout", "2"]
    with serve(slow_folder, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def impatient(slow_folder):
    with serve(slow_folder, program=[sys.executable, "-c", IMPATIENT]) as server:
        yield server


@contextlib.contextmanager
def connected(server, sent=b""):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        client.sendall(sent)
        yield client


def head(length, path="/v1/completions", method="POST"):
    fields = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {length}"
    return f"{method} {path} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def status_of(client):
    return int(client.recv(4096).split()[1])


def held(server):
    return server.metrics()["transom_request_held_bytes"]


def complete(server, **fields):
    return server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2} | fields)


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /health HTTP/1.1\r\nX: " + b"a" * 70_000,
        b"GET /" + b"a" * 70_000,
        b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 200,
    ],
    ids=["a field", "a path", "many fields"],
)
def test_a_head_has_a_limit(limited, sent):
    with connected(limited, sent) as client:
        assert status_of(client) == 431


def test_a_request_that_never_ends_is_closed(impatient):
    with contextlib.ExitStack() as stack:
        halves = [b"", b"POST /v1/comp", head(100) + b"{", head(100, "/health", "GET") + b"{"]
        clients = [stack.enter_context(connected(impatient, sent)) for sent in halves]
        assert [status_of(client) for client in clients] == [408, 408, 408, 200]
        for client in clients:
            while client.recv(4096):
                pass
    wait_for(lambda: held(impatient) == 0)


def test_a_slow_body_that_keeps_coming_is_served(impatient):
    body = json.dumps({"prompt": "a", "user": "a" * 60_000}).encode()
    with connected(impatient, head(len(body))) as client:
        for start in range(0, len(body), 10_000):
            client.sendall(body[start : start + 10_000])
            time.sleep(0.25)
        assert status_of(client) == 200


def test_the_oldest_unfinished_head_gives_way(limited):
    with contextlib.ExitStack() as stack:
        first, *_ = [
            stack.enter_context(connected(limited, b"GET /")) for _ in range(connection.MAX_UNFINISHED_HEADS + 1)
        ]
        assert b"Too many requests are unfinished" in first.recv(4096)
        assert complete(limited).status_code == 200


def test_an_open_route_keeps_no_body(limited):
    with connected(limited, head(30 << 20, "/health", "GET") + bytes(8 << 20)) as client:
        assert (status_of(client), held(limited)) == (200, 0)


def test_bodies_are_counted_as_they_arrive_and_leave_room_for_small_requests(limited):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connected(limited, head(32 << 20) + bytes(30 << 20))) for _ in range(10)]
        (refused, *_), _, _ = select.select(clients, [], [], 30)
        assert status_of(refused) == 429
        assert 200 << 20 < held(limited) <= 280 << 20
        assert complete(limited, response_format={"type": "json_object"}).status_code == 200
    wait_for(lambda: held(limited) == 0)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": 128},
        {"prompt": "a" * 300_000, "echo": True, "n": 128},
        {"logprobs": 20, "n": 128, "max_tokens": 10**6, "ignore_eos": True},
    ],
    ids=["scored", "echoed", "generated"],
)
def test_a_reply_that_cannot_fit_gets_413(limited, fields):
    response = complete(limited, **fields)
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")
    wait_for(lambda: limited.wait_until_idle()["transom_request_held_bytes"] == 0)


def test_many_prompts_share_one_large_schema(limited):
    schema = {"json": {"const": 1, "description": "a" * 1_000_000}}
    response = complete(limited, prompt=[[5]] * 4096, structured_outputs=schema)
    assert [choice["text"] for choice in response.json()["choices"]] == ["1"] * 4096


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", json.dumps({"prompt": 'a"'}).encode("utf-16"), "UTF-8"),
        ("/v1/completions", json.dumps({"prompt": 'a"'}).encode("utf-16-le"), "UTF-8"),
        ("/v1/completions", json.dumps({"prompt": "a", "logit_bias": dict.fromkeys(range(5000), 1)}), "4096 tokens"),
        ("/v1/completions", json.dumps({"prompt": "a", "logit_bias": dict.fromkeys(range(10**6), 1)}), "500,000 keys"),
        ("/v1/completions", json.dumps(dict.fromkeys(range(300), 1)), "256 fields"),
        ("/v1/responses", '{"input": "a", "tools": [{"type": "other", "x": NaN}]}', "tools holds a number"),
        ("/v1/responses", '{"input": "a", "text": {"x": 1e999}}', "text holds a number"),
        ("/tokenize", json.dumps({"messages": [{"role": "user", "content": "<eos>" * 100_001}]}), "special tokens"),
    ],
    ids=["UTF-16", "UTF-16 with no mark", "bias", "keys", "fields", "NaN", "infinity", "markers"],
)
def test_bodies_that_are_refused_by_name(limited, path, body, cause):
    response = limited.http.post(path, content=body, headers=JSON)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_pipelined_requests_are_answered_in_order(limited):
    bodies = [json.dumps({"prompt": [5] * length, "max_tokens": 1}).encode() for length in (3, 4)]
    with connected(limited, b"".join(head(len(body)) + body for body in bodies)) as client:
        answers = b""
        while answers.count(b'"choices"') < 2:
            answers += client.recv(4096)
    assert answers.index(b'"prompt_tokens":3') < answers.index(b'"prompt_tokens":4')


@pytest.mark.parametrize("behind", [1, 3000])
def test_a_hang_up_is_seen_past_pipelined_requests(limited, behind):
    with raw_request(limited) as client:
        wait_for(lambda: limited.metrics()["transom_requests_running"] == 1)
        client.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n" * behind)
        time.sleep(0.1)
        assert limited.metrics()["transom_requests_running"] == 1
    limited.wait_until_idle()


def test_time_spent_stopped_is_not_a_hang(limited):
    for stopped in ([limited.process], [limited.process, limited.engine]):
        for process in stopped:
            process.send_signal(signal.SIGSTOP)
        time.sleep(3)
        for process in stopped:
            process.send_signal(signal.SIGCONT)
        assert complete(limited).status_code == 200


def test_a_slow_grammar_holds_up_no_other_and_ends_with_its_client(limited):
    def jobs():
        return [job for worker in limited.children(SUPERVISOR)[1:] for job in worker.children()]

    aborted = limited.wait_until_idle()["transom_requests_total", "aborted"]
    with raw_request(limited, structured_outputs={"json": SLOW_SCHEMA}):
        (job,) = wait_for(jobs)
        assert complete(limited, structured_outputs={"choice": ["a", "b"]}).status_code == 200
        assert job.is_running()
    wait_for(lambda: not job.is_running(), seconds=5)
    metrics = limited.metrics()
    assert metrics["transom_requests_total", "aborted"] == aborted + 1
    assert not psutil.LINUX or metrics["transom_worker_process_resident_memory_bytes"] > 0


def test_no_worker_outlives_the_server(limited):
    """This one goes last."""
    with raw_request(limited, structured_outputs={"json": SLOW_SCHEMA}):
        wait_for(lambda: limited.children(SUPERVISOR)[-1].children() and len(limited.children(SUPERVISOR)) == 2)
        descendants = psutil.Process(limited.process.pid).children(recursive=True)
        limited.process.send_signal(signal.SIGINT)
        assert limited.process.wait(5) == 0
    wait_for(lambda: all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in descendants), 5)
    assert "Traceback" not in limited.log
