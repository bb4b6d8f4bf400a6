"""HAProxy with the chart's configuration: before two real replicas, and before stand-ins that show what it sends."""

import concurrent.futures
import contextlib
import json
import random
import re
import signal
import socket
import time
from collections import Counter

import httpx
import pytest
from cluster import DRAWS, POD_PORT, StandIn, answering, fleet, in_thread, pod_address, router
from deployment import held, needs

from serving import serve, wait_for

pytestmark = needs("haproxy", "helm")

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
ROUTES = [CHAT, RESPONSES, MESSAGES]
KEY = {"authorization": "Bearer secret"}
MIB = 2**20
SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
CHATS = 21  # with an odd number, round robin sends each turn to the other replica
TURNS = 2


def said(role, content):
    return {"role": role, "content": content}


def request(route, messages, system="Be brief.", schema=None):
    """With a schema, it has a tool."""
    if route == CHAT:
        body = {"messages": [said("system", system), *messages], "max_tokens": 2}
        tool = {"type": "function", "function": {"name": "look", "parameters": schema, "strict": True}}
    elif route == RESPONSES:
        body = {"instructions": system, "input": messages, "max_output_tokens": 2}
        tool = {"type": "function", "name": "look", "parameters": schema, "strict": True}
    else:
        body = {"system": system, "messages": messages, "max_tokens": 2}
        tool = {"name": "look", "input_schema": schema}
    return ({"tools": [tool]} if schema else {}) | {"model": "m"} | body


def exchange(route, text, call_id=None):
    """A reply and what follows it. With an id, they are a call and its result."""
    if call_id is None:
        return [said("assistant", "Yes."), said("user", text)]
    if route == CHAT:
        call = {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
        return [said("assistant", None) | {"tool_calls": [call]}, said("tool", text) | {"tool_call_id": call_id}]
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": call_id, "name": "look", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": call_id, "output": text}]
    call = {"type": "tool_use", "id": call_id, "name": "look", "input": {}}
    return [said("assistant", [call]), said("user", [{"type": "tool_result", "tool_use_id": call_id, "content": text}])]


@pytest.fixture(scope="module")
def replicas(tiny_folder):
    def start(address):
        flags = ["--host", address, "--port", str(POD_PORT), "--api-key", "secret", "--dtype", "float32"]
        flags += ["--kv-cache-memory-bytes", "256MiB"]
        return serve(tiny_folder("gemma3_text"), *flags, env={"OMP_NUM_THREADS": "1"})

    with contextlib.ExitStack() as stack:
        yield {address: stack.enter_context(start(address)) for address in (pod_address(), pod_address())}


@contextlib.contextmanager
def before_replicas(replicas, values=None):
    def both_answer():
        pages = [http.get("/metrics").text for _ in range(4)]
        return len({re.search(r"^process_start_time_seconds .*", page, re.M).group() for page in pages}) == 2

    with router(replicas, values) as http:
        http.headers.update(KEY)
        wait_for(both_answer)
        yield http


@pytest.fixture(scope="module")
def real(replicas):
    with before_replicas(replicas) as http:
        yield http


def converse(http, replicas, route, tools):
    """Return how many later turns found the turn before them cached, and how many each replica answered."""
    letters = random.Random(f"{http.base_url} {route} {tools}")

    def text():
        return "".join(letters.choices("bcdfjklmpqsuvwxyz", k=150))

    def answered():
        outcomes = [replica.wait_until_idle() for replica in replicas.values()]
        return [each["transom_requests_total", "length"] + each["transom_requests_total", "stop"] for each in outcomes]

    def tokens(chat):
        """Those of the prompt, and those of them that were cached."""
        response = http.post(route, json=request(route, chat, system, SCHEMA if tools else None))
        assert response.status_code == 200, response.text
        usage = response.json()["usage"]
        if route == MESSAGES:
            return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
        name = "prompt_tokens" if route == CHAT else "input_tokens"
        return usage[name], usage[f"{name}_details"]["cached_tokens"]

    system = text() * 3
    chats = [[said("user", text())] for _ in range(CHATS)]
    lengths = [tokens(chat)[0] for chat in chats]
    before = answered()
    kept = 0
    for turn in range(TURNS):
        for index, chat in enumerate(chats):
            chat += exchange(route, text(), f"call{turn}" if tools else None)
            length, cached = tokens(chat)
            kept += cached > lengths[index] - 64
            lengths[index] = length
    return kept, [now - then for now, then in zip(answered(), before, strict=True)]


@pytest.mark.parametrize("tools", [False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_chats_keep_their_cache(real, replicas, route, tools):
    kept, shares = converse(real, replicas, route, tools)
    assert kept == CHATS * TURNS
    assert min(shares) >= TURNS


def test_round_robin_loses_it(replicas):
    with before_replicas(replicas, {"router.policy": "round_robin"}) as http:
        kept, _ = converse(http, replicas, CHAT, tools=False)
    assert kept < CHATS * TURNS / 2


def test_the_router_changes_no_answer(real, replicas):
    shared = {"model": "m", "max_tokens": 8, "seed": 1, "temperature": 0.5, "top_k": 20, "return_token_ids": True}
    replica = next(iter(replicas.values()))
    for route, body in (
        (CHAT, {"messages": [said("user", "the thing")]}),
        ("/v1/completions", {"prompt": "the thing"}),
        ("/v1/completions", {"prompt": [2, 270, 271], "echo": True}),
    ):
        routed = real.post(route, json=shared | body)
        direct = replica.http.post(route, json=shared | body, headers=KEY)
        assert routed.status_code == 200, routed.text
        assert routed.json()["choices"] == direct.json()["choices"]


@pytest.mark.parametrize("route", [*ROUTES, "/tokenize"])
def test_the_replicas_judge_the_key(real, route):
    hello = [said("user", "hello")]
    body = {"messages": hello} if route == "/tokenize" else request(route, hello)
    for headers, status in ((KEY, 200), ({"x-api-key": "secret"}, 200), ({"x-api-key": "wrong"}, 401), ({}, 401)):
        assert httpx.post(real.base_url.join(route), json=body, headers=headers).status_code == status


def test_the_limit_on_a_body_is_the_servers(real):
    body = json.dumps(request(CHAT, [said("user", "hello")])).encode()
    for size, status in ((32 * MIB, 200), (32 * MIB + 1, 413)):
        response = real.post(CHAT, content=body.ljust(size), headers={"content-type": "application/json"})
        assert response.status_code == status


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_reaches_the_replica(real, replicas, stream):
    def total(name):
        return sum(replica.metrics()[name] for replica in replicas.values())

    aborted = total(("transom_requests_total", "aborted"))
    body = json.dumps({"prompt": "the", "max_tokens": 10**6, "ignore_eos": True, "stream": stream})
    head = "POST /v1/completions HTTP/1.1\r\nHost: a\r\nx-api-key: secret\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", real.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: total("transom_requests_running"))
    wait_for(lambda: not total("transom_requests_running"))
    assert total(("transom_requests_total", "aborted")) == aborted + 1


def test_a_replica_that_is_told_to_stop_costs_no_request(real, replicas):
    """The last test of the real replicas, since it leaves only one."""
    leaving, _ = replicas.values()
    bodies = [request(CHAT, [said("user", f"chat {index}")]) for index in range(4)]

    def statuses():
        return {real.post(CHAT, json=body).status_code for body in bodies}

    assert statuses() == {200}
    leaving.http.headers.update(KEY)
    with held(leaving.http, "/v1/completions", prompt="the"):
        leaving.process.send_signal(signal.SIGTERM)
        wait_for(lambda: leaving.http.get("/health").status_code == 503)
        assert statuses() == {200}
    leaving.process.wait()
    assert statuses() == {200}


@pytest.fixture(scope="module")
def three():
    with fleet(3) as started:
        yield started


def replica_of(http, route, body, headers=None, **style):
    response = http.post(route, content=json.dumps(body, **style), headers=headers)
    assert response.status_code == 200
    return response.headers["x-replica"]


def assert_spread_and_kept(send):
    """`send(chat, turn)` gives the replica. Three replicas that took turns would move each of the chats."""
    homes = [send(chat, 0) for chat in range(DRAWS)]
    assert len(set(homes)) == 3
    for turn in (1, 2):
        assert [send(chat, turn) for chat in range(DRAWS)] == homes


def reordered(value, order):
    if isinstance(value, dict):
        return {key: reordered(value[key], order) for key in order(list(value))}
    return [reordered(item, order) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"separators": (",", ":"), "ensure_ascii": False}], ids=str)
def test_any_order_of_keys_behind_a_long_shared_prompt(three, route, style):
    http, _ = three
    shuffler = random.Random(0)
    # Text and examples that look like what the router seeks, in a deep and wide schema.
    system = 'Say {"role": "user", "messages": [ or \\" 日本\n' * 3000
    schema = SCHEMA
    for _ in range(25):
        schema = {"type": "object", "properties": {"messages": schema}}
    schema["examples"] = [{"input": "a", "messages": [said("user", "b")]}] * 1000

    def send(chat, turn):
        messages = [said("user", f'你好 "}}]\\ {route} {style} {chat}\\')]
        for earlier in range(turn):
            messages += exchange(route, "Go on.", None if chat % 2 else f"call{earlier}")
        body = reordered(request(route, messages, system, schema), lambda keys: shuffler.sample(keys, len(keys)))
        assert MIB / 8 < len(json.dumps(body, **style)) < MIB
        return replica_of(http, route, body, **style)

    assert_spread_and_kept(send)


def with_a_moving_cache_mark(text, turn):
    blocks = [{"type": "text", "text": "<system-reminder>Shared.</system-reminder>"}, {"type": "text", "text": text}]
    if not turn:
        blocks[-1]["cache_control"] = {"type": "ephemeral"}
    messages = [said("user", blocks), *exchange(MESSAGES, "Done.", "call") * turn]
    return MESSAGES, request(MESSAGES, messages, f"x-anthropic-billing-header: cch={text}{turn}")


def with_shared_messages_first(text, turn):
    texts = [("developer", "Rules."), ("user", "AGENTS.md"), ("user", "<environment_context>"), ("user", text)]
    items = [{"type": "message"} | said(role, [{"type": "input_text", "text": each}]) for role, each in texts]
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
    return RESPONSES, request(RESPONSES, items + [thought, *exchange(RESPONSES, "Done.", "call")] * turn)


def with_input_first_as_a_string(text, turn):
    items = [said("user", [{"type": "input_text", "text": text}]), *exchange(RESPONSES, "More.") * turn]
    return RESPONSES, request(RESPONSES, items if turn else text)


def with_a_greeting(text, turn):
    return CHAT, request(CHAT, [said("assistant", "Hello!"), said("user", text), *exchange(CHAT, "More.") * turn])


def with_only_a_large_image_of_its_own(text, turn):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + text + "A" * 2 * MIB}}
    opening = {"content": [image, {"type": "text", "text": "What is it?"}], "role": "user"}
    return CHAT, {"seed": 10**turn} | request(CHAT, [opening, *exchange(CHAT, "More.") * turn])


def with_a_history_that_outgrows_the_buffer(text, turn):
    return CHAT, request(CHAT, [said("user", text), *exchange(CHAT, "a\n" * (MIB // 4), "call") * turn])


def with_a_prompt_that_grows(text, turn):
    return "/v1/completions", {"seed": turn, "prompt": text + " and so on" * 200 * (turn + 1)}


@pytest.mark.parametrize(
    "shape",
    [
        with_a_moving_cache_mark,
        with_shared_messages_first,
        with_input_first_as_a_string,
        with_a_greeting,
        with_only_a_large_image_of_its_own,
        with_a_history_that_outgrows_the_buffer,
        with_a_prompt_that_grows,
    ],
)
def test_conversations(three, shape):
    http, _ = three
    assert_spread_and_kept(lambda chat, turn: replica_of(http, *shape(f"{shape.__name__} {chat}", turn)))


def test_a_header_names_conversations_that_open_alike(three):
    http, _ = three
    body = request(CHAT, [said("user", "Hi")])
    assert_spread_and_kept(lambda chat, _: replica_of(http, CHAT, body, {"x-session-id": f"session {chat}"}))


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", f"{MESSAGES}?beta=true", b' {"messages" :[{"role":"user","content":"\\u00e9"}], "unknown": 1.0}\n'),
        ("POST", CHAT, b"\xff\0 not JSON"),
        ("POST", CHAT, b'{"messages":[' + b"{" * MIB),
        ("POST", CHAT, b'{"messages":[{"role":"user","a":[' + b'"",' * MIB),
        ("POST", RESPONSES, b""),
        # Where routers and HAProxy itself keep their controls.
        ("POST", "/add_worker?url=http://127.0.0.1:1", b""),
        ("POST", "/workers", b"{}"),
        ("GET", "/haproxy?stats", b""),
    ],
    ids=lambda value: str(value[:20]),
)
def test_every_request_reaches_a_replica_as_it_was_sent(three, method, path, body):
    http, stand_ins = three
    response = http.request(method, path, content=body, headers=KEY | {"x-api-key": "a, b", "anthropic-beta": "c"})
    *line, headers, content = stand_ins[response.headers["x-replica"]].last
    sent = dict(response.request.headers)
    del sent["connection"]  # it concerns one hop
    assert line == [method, path]
    assert {name.lower(): value for name, value in headers.items()} == sent
    assert content == body


@contextlib.contextmanager
def holding(http, body, **headers):
    """Yield the replica of a stream whose first event has come, though its end has not been sent."""
    with http.stream("POST", CHAT, json=body, headers=headers | {"x-hold": "end"}) as response:
        lines = response.iter_lines()
        assert next(lines) == "data: first"
        yield response.headers["x-replica"]


def test_a_conversation_moves_only_past_the_imbalance():
    body = request(CHAT, [said("user", "Hi")])
    with fleet(3, values={"router.imbalance": 3}) as (http, _), contextlib.ExitStack() as streams:
        homes = [streams.enter_context(holding(http, body)) for _ in range(4)]
        assert len(set(homes)) == 1
        with holding(http, body, **{"x-api-key": "wrong"}) as other:
            assert other != homes[0]
        homes += [streams.enter_context(holding(http, body)) for _ in range(20)]
    loads = Counter(homes).values()
    assert len(loads) == 3
    assert max(loads) <= 24 / 3 + 3


def test_a_refused_request_pins_nothing(three):
    http, _ = three
    body = request(CHAT, [said("user", "Refused")])
    responses = [http.post(CHAT, json=body, headers={"x-api-key": "wrong"}) for _ in range(DRAWS)]
    assert len({response.headers["x-replica"] for response in responses}) == 3


def test_silence_outlasts_every_timeout():
    def hasten(config):
        """Seconds and minutes, but not days, become one second."""
        config, count = re.subn(r"(timeout \S+) \d+[sm]$", r"\1 1s", config, flags=re.M)
        assert count >= 4
        return config

    with fleet(1, edit=hasten) as (http, stand_ins), concurrent.futures.ThreadPoolExecutor() as pool:
        (replica,) = stand_ins.values()
        answer = pool.submit(http.post, CHAT, json={}, headers={"x-hold": "all"})
        time.sleep(2.5)
        replica.release.set()
        assert answer.result().status_code == 200


def test_replicas_come_and_go():
    def homes():
        return [replica_of(http, CHAT, request(CHAT, [said("user", str(chat))])) for chat in range(5)]

    with fleet(2) as (http, listed), in_thread(StandIn()) as new:
        unhealthy, unlisted = listed.values()
        first = homes()
        listed[new.address] = new
        wait_for(lambda: new.address in answering(http))
        assert homes() == first

        unhealthy.health = 503
        wait_for(lambda: unhealthy.address not in answering(http))
        second = homes()
        assert unhealthy.address not in second
        assert all(now == then for now, then in zip(second, first, strict=True) if then == unlisted.address)
        unhealthy.health = 200
        wait_for(lambda: unhealthy.address in answering(http))
        assert homes() == second

        del listed[unlisted.address]
        wait_for(lambda: answering(http) == set(listed))
        assert set(homes()) <= set(listed)


def test_a_request_that_a_replica_cannot_take_goes_to_another():
    body = request(CHAT, [said("user", "Hi")])
    with fleet(2) as (http, stand_ins):
        home = replica_of(http, CHAT, body)
        stand_ins[home].status = 503  # while its health check still passes
        assert replica_of(http, CHAT, body) != home


@pytest.mark.parametrize("policy", ["random", "power_of_two"])
def test_other_policies_spread_one_conversation(policy):
    body = request(CHAT, [said("user", "Hi")])
    with fleet(2, values={"router.policy": policy}) as (http, stand_ins):
        assert {replica_of(http, CHAT, body) for _ in range(DRAWS)} == set(stand_ins)


def test_replicas_that_are_still_loading_cost_no_request():
    with fleet(1) as (http, listed), in_thread(StandIn()) as loaded:
        listed |= {pod_address(): None for _ in range(30)}  # nothing listens there
        listed[loaded.address] = loaded
        wait_for(lambda: replica_of(http, CHAT, {}) == loaded.address)
        assert None not in answering(http)
