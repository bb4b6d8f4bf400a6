"""Two replicas behind vllm-router, with the chart's flags."""

import contextlib
import random

import pytest
from deployment import container, free_port, held, needs, render, running

from serving import serve

pytestmark = needs("vllm-router", "helm")

CHATS, TURNS = 5, 3  # with an odd number, round robin sends each turn to the other replica


@pytest.fixture(scope="module")
def replicas(server, tiny_folder):
    with serve(tiny_folder("gemma3_text"), "--dtype", "float32", env={"OMP_NUM_THREADS": "1"}) as other:
        yield [server, other]


def router(replicas, values=None):
    """A list of addresses stands in for discovery, which needs a cluster."""
    chart, port = container(render(values), "chat-transom-router"), free_port()
    flags = [flag for flag in chart["args"] if not flag.startswith(("--service-discovery", "--host=", "--port="))]
    flags += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]
    command = [*chart["command"], *flags, "--worker-urls", *(replica.url for replica in replicas)]
    return running(command, port, chart["readinessProbe"]["httpGet"]["path"])


def converse(http, replicas, seed):
    """Return how many later turns found the turn before them cached, and how many each replica answered."""
    letters = random.Random(seed)

    def message(role):
        return {"role": role, "content": "".join(letters.choices("bcdfjklmpqsuvwxyz", k=100))}

    def answered():
        return [replica.wait_until_idle()["transom_requests_total", "length"] for replica in replicas]

    chats = [[message("user")] for _ in range(CHATS)]
    with contextlib.ExitStack() as together:  # an idle fleet would get every new chat on its first replica
        for chat in chats:
            together.enter_context(held(http, "/v1/chat/completions", model="m", messages=chat))
    before, kept = answered(), 0
    for _ in range(TURNS):
        for chat in chats:
            earlier = replicas[0].http.post("/tokenize", json={"messages": chat}).json()["count"]
            chat += [message("assistant"), message("user")]
            body = {"model": "m", "messages": chat, "max_tokens": 2, "ignore_eos": True}
            usage = http.post("/v1/chat/completions", json=body).json()["usage"]
            kept += usage["prompt_tokens_details"]["cached_tokens"] > earlier - 64
    return kept, [now - then for now, then in zip(answered(), before, strict=True)]


def test_chats_keep_their_cache(replicas):
    with router(replicas) as http:
        kept, shares = converse(http, replicas, seed=1)
    assert kept == CHATS * TURNS
    assert min(shares) >= TURNS


def test_round_robin_loses_it(replicas):
    with router(replicas, {"router.policy": "round_robin"}) as http:
        kept, _ = converse(http, replicas, seed=2)
    assert kept < CHATS * TURNS / 2


def test_the_router_changes_no_answer(replicas):
    shared = {"model": "m", "max_tokens": 8, "seed": 1, "temperature": 0.5, "top_k": 20, "return_token_ids": True}
    with router(replicas) as http:
        for route, body in (
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "the thing"}]}),
            ("/v1/completions", {"prompt": "the thing"}),
            ("/v1/completions", {"prompt": [2, 270, 271], "echo": True}),
        ):
            routed, direct = (client.post(route, json=shared | body) for client in (http, replicas[0].http))
            assert routed.status_code == 200, routed.text
            assert routed.json()["choices"] == direct.json()["choices"]
        assert http.get("/v1/models").json()["data"][0]["id"] == "m"
