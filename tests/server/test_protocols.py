"""The three chat protocols through their official clients. A script stands in for the engine, as a Gemma 4."""

import asyncio
import json
import os
import socket
import threading
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pydantic
import pytest
import uvicorn
from openai.types.responses import Response, ResponseStreamEvent

import dialogues
from dialogues import TextSide, user
from serving import wait_for
from transom.protocol.events import Event, PromptReport
from transom.protocol.status import EngineStats
from transom_server.api.app import create_app
from transom_server.options import ServerOptions
from transom_server.service import Service

Q = '<|"|>'
ARGUMENTS = {"deep": {"html": '<a href="x">é</a>\n'}, "exact": True, "height": 4.5}
CALL = f'<|tool_call>call:tide{{deep:{{html:{Q}<a href="x">é</a>\n{Q}}},exact:true,height:4.5}}<tool_call|>'
THOUGHT = "<|channel>thought\nLook it up.\n<channel|>"
FULL = f"{THOUGHT}One moment.{CALL}<|tool_call>call:moon{{}}<tool_call|><|tool_response>"
HISTORY = f"{FULL}response:tide{{value:{Q}4 m{Q}}}<tool_response|><|tool_response>response:moon{{value:{Q}full{Q}}}"
ASK = [user("Tide in Brest?")]
SCHEMA = {"type": "object", "properties": {"height": {"type": "number"}}}
CHAT_TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("tide", "moon")]
RESPONSES_TOOLS = [{"type": "function", **tool["function"]} for tool in CHAT_TOOLS]
MESSAGES_TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("tide", "moon")]
CACHED = 7
FAILS = "<unk>"


class ScriptedEngine:
    failure, waiting, stats, process = None, 0, EngineStats(), SimpleNamespace(pid=os.getpid())
    silent_seconds = 0

    def __init__(self, side):
        self.side, self.script, self._listeners = side, FULL, {}

    @property
    def prompt(self):
        return self.side.tokenizer.decode(self.request.prompt)

    def submit(self, request, listener):
        self.request, self._listeners[request.id] = request, listener
        for count, token in enumerate(self.side.tokens(self.script)[: request.task.max_tokens], 1):
            finish = (
                "stop" if token in request.decoding.stop_ids else "length" if count == request.task.max_tokens else None
            )
            event = Event(request.id, token, None, finish, PromptReport(0, 0, CACHED, []) if count == 1 else None)
            if [token] == self.side.tokens(FAILS):
                event = Event(request.id, finish_reason="error", error="It broke.")
            asyncio.get_running_loop().call_soon(self._deliver, event)

    def cancel(self, request_id):
        self._listeners.pop(request_id, None)

    def return_freed_memory(self):
        pass

    def _deliver(self, event):
        if listener := self._listeners.get(event.request_id):
            listener(event)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    side = TextSide(dialogues.save_marked(tmp_path_factory.mktemp("marked")), "gemma4_v5")
    engine = ScriptedEngine(side)
    service = Service(
        model_name="m",
        options=ServerOptions(api_key="key"),
        engine=engine,
        info=side.info,
        encoder=side.encoder,
        requests=side.requests,
    )
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_for(lambda: server.started)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield SimpleNamespace(
            engine=engine,
            service=service,
            http=httpx.Client(base_url=url, headers={"x-api-key": "key"}),
            openai=openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0),
            anthropic=anthropic.Anthropic(base_url=url, api_key="key", max_retries=0),
        )
        server.should_exit = True
        thread.join()


@pytest.fixture
def api(running):
    running.engine.script = FULL
    return running


def events(api, path, **body):
    lines = api.http.post(path, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def chat(api, stream, messages=ASK, **options):
    options = {"model": "m", "messages": messages, "tools": CHAT_TOOLS, **options}
    if not stream:
        return api.openai.chat.completions.create(**options)
    with api.openai.chat.completions.stream(**options, stream_options={"include_usage": True}) as streamed:
        return streamed.until_done().current_completion_snapshot


def respond(api, stream, items=ASK, **options):
    options = {"model": "m", "input": items, "tools": RESPONSES_TOOLS, **options}
    if not stream:
        return api.openai.responses.create(**options)
    with api.openai.responses.stream(**options) as streamed:
        return list(streamed)[-1].response


def message(api, stream, messages=ASK, **options):
    options = {"model": "m", "messages": messages, "tools": MESSAGES_TOOLS, "max_tokens": 500, **options}
    if not stream:
        return api.anthropic.messages.create(**options)
    with api.anthropic.messages.stream(**options) as streamed:
        return streamed.get_final_message()


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_chat(api, stream, name):
    answer = chat(api, stream, reasoning_effort="low")
    reply = answer.choices[0].message
    assert (getattr(reply, name), reply.content) == ("Look it up.", "One moment.")
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in reply.tool_calls]
    assert (calls, answer.choices[0].finish_reason) == ([("tide", ARGUMENTS), ("moon", {})], "tool_calls")
    assert answer.usage.completion_tokens_details.reasoning_tokens == len(api.engine.side.tokens(THOUGHT))
    assert "<|think|>" in api.engine.prompt

    given = {key: value for key, value in reply.to_dict().items() if key == name or "reasoning" not in key}
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(reply.tool_calls, ("4 m", "full"), strict=True)
    ]
    api.engine.script = "So.\n<channel|>It is 4 m.<turn|>"
    reply = chat(api, stream, [*ASK, given, *reversed(results)], reasoning_effort="low").choices[0].message
    assert HISTORY in api.engine.prompt
    assert (reply.reasoning, reply.content, reply.tool_calls) == ("So.", "It is 4 m.", None)


def test_a_thought_can_be_left_out(api):
    answer = chat(api, False, extra_body={"include_reasoning": False})
    assert "reasoning" not in answer.choices[0].message.to_dict()
    assert answer.usage.completion_tokens_details.reasoning_tokens > 0


def test_every_piece_of_a_streamed_call_has_its_index(api):
    deltas = [chunk["choices"][0]["delta"] for chunk in events(api, "/v1/chat/completions", messages=ASK)]
    pieces = [piece for delta in deltas for piece in delta.get("tool_calls", [])]
    assert len(pieces) > 20
    assert [piece["index"] for piece in pieces if "id" in piece] == [0, 1]
    whole = chat(api, False).choices[0].message.tool_calls[0].function.arguments
    assert "".join(piece["function"]["arguments"] for piece in pieces if piece["index"] == 0) == whole


@both_ways
def test_responses(api, stream):
    answer = respond(api, stream, reasoning={"effort": "low"}, instructions="Be brief.")
    thought, _, *calls = answer.output
    assert (answer.status, thought.content[0].text, answer.output_text) == ("completed", "Look it up.", "One moment.")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("tide", ARGUMENTS), ("moon", {})]
    assert answer.usage.input_tokens_details.cached_tokens == CACHED
    assert answer.usage.output_tokens_details.reasoning_tokens == len(api.engine.side.tokens(THOUGHT))
    assert "<|think|>\nBe brief." in api.engine.prompt
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, ("4 m", [{"type": "input_text", "text": "full"}]), strict=True)
    ]
    respond(api, stream, [*ASK, *answer.output, *results])
    assert HISTORY in api.engine.prompt


def test_events_fit_the_clients_own_types(api):
    tools = [*RESPONSES_TOOLS[:1], {"type": "custom", "name": "moon"}]
    streamed = events(api, "/v1/responses", input="Tide?", tools=tools)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(streamed)
    assert [event["sequence_number"] for event in streamed] == list(range(len(streamed)))
    done = [event["item"] for event in streamed if event["type"] == "response.output_item.done"]
    assert done == streamed[-1]["response"]["output"]
    for item, text in zip(done, ["Look it up.", "One moment.", done[2]["arguments"], "{}"], strict=True):
        assert "".join(event.get("delta", "") for event in streamed if event.get("item_id") == item["id"]) == text
    Response.model_validate(api.http.post("/v1/responses", json={"input": "Tide?"}).json())

    streamed = events(api, "/v1/messages", messages=ASK)
    assert len(pydantic.TypeAdapter(list[anthropic.types.RawMessageStreamEvent]).validate_python(streamed)) > 20
    anthropic.types.Message.model_validate(api.http.post("/v1/messages", json={"messages": ASK}).json())


@both_ways
def test_messages(api, stream):
    options = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "system": "Be brief."}
    answer = message(api, stream, **options)
    thought, text, *calls = answer.content
    assert (thought.thinking, text.text, answer.stop_reason) == ("Look it up.", "One moment.", "tool_use")
    assert thought.signature
    assert [(call.name, call.input) for call in calls] == [("tide", ARGUMENTS), ("moon", {})]
    assert "<|think|>\nBe brief." in api.engine.prompt
    counted = api.anthropic.messages.count_tokens(model="m", messages=ASK, tools=MESSAGES_TOOLS, **options)
    assert counted.input_tokens == len(api.engine.request.prompt) == answer.usage.input_tokens + CACHED
    assert answer.usage.cache_read_input_tokens == CACHED
    assert answer.usage.output_tokens == len(api.engine.side.tokens(FULL))
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, ("4 m", [{"type": "text", "text": "full"}]), strict=True)
    ]
    message(api, stream, [*ASK, {"role": "assistant", "content": answer.content}, user(results)])
    assert api.engine.prompt.endswith(f"{HISTORY}<tool_response|>")


@both_ways
def test_a_call_that_is_cut_off_says_so(api, stream):
    api.engine.script = CALL
    choice = chat(api, stream, max_tokens=25).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    answer = respond(api, stream, max_output_tokens=25)
    assert (answer.status, answer.output[0].status) == ("incomplete", "incomplete")
    assert answer.incomplete_details.reason == "max_output_tokens"
    answer = message(api, stream, max_tokens=25)
    assert (answer.stop_reason, answer.content[0].input) == ("max_tokens", {})


@both_ways
def test_messages_stop_sequences_prefill_and_broken_input(api, stream):
    api.engine.script = "one, two, three<turn|>"
    answer = message(api, stream, [*ASK, {"role": "assistant", "content": "Count:"}], stop_sequences=["o, t"])
    assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == ("one, tw", "stop_sequence", "o, t")
    assert api.engine.prompt.endswith("<|turn>model\nCount:")
    api.engine.script = "<|tool_call>call:tide{a:[1}<tool_call|><|tool_response>"
    assert message(api, stream).content[0].input == {"INVALID_JSON": '{"a":[1}'}


def test_what_claude_code_sends(api):
    def send(stamp, *later):
        billing = f"x-anthropic-billing-header: cc_version=2.1.150; cc_entrypoint=cli; cch={stamp};"
        cached = {"cache_control": {"type": "ephemeral"}}
        body = {
            "model": "m",
            "max_tokens": 32_000,
            "system": [{"type": "text", "text": billing}, {"type": "text", "text": "You write code."} | cached],
            "messages": [user([{"type": "text", "text": "Tide?"} | cached]), *later],
            "tools": [MESSAGES_TOOLS[0] | cached, {"type": "web_search_20250305", "name": "web_search"}],
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "u"},
        }
        answer = api.http.post("/v1/messages?beta=true", json=body, headers={"anthropic-beta": "claude-code-20250219"})
        return answer.json()["content"], api.engine.prompt

    content, first = send("1fdf3")
    assert "billing" not in first and "web_search" not in first and "You write code." in first
    failed = {"type": "tool_result", "tool_use_id": content[2]["id"], "content": "No port.", "is_error": True}
    later = [
        {"role": "assistant", "content": content[:3]},
        user([failed]),
        {"role": "system", "content": "Plan first."},
    ]
    _, second = send("6d579", *later)
    assert second.startswith(first)
    assert second.index("Error:\nNo port.") < second.index("Plan first.")


def test_what_codex_sends(api):
    patch = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}
    body = {
        "instructions": "You write code.",
        "input": [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
            for role, text in (("developer", "Ask first."), ("user", "The folder is /src."), ("user", "Mend it."))
        ],
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edits files.", "format": patch},
            {"type": "namespace", "name": "mcp__sea", "description": "The sea.", "tools": RESPONSES_TOOLS},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
        "prompt_cache_key": "k",
        "client_metadata": {"x-codex-installation-id": "i"},
    }
    calls = (
        f'<|tool_call>call:apply_patch{{input:{Q}*** A\n+"b"{Q}}}<tool_call|>{CALL.replace(":t", ":mcp__sea__t", 1)}'
    )
    api.engine.script = f"{THOUGHT}{calls}<|tool_response>"
    thought, custom, function = events(api, "/v1/responses", **body)[-1]["response"]["output"]
    first = api.engine.prompt
    assert "start: /.+/s" in first and "web_search" not in first
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "apply_patch", '*** A\n+"b"')
    assert (function["type"], function["namespace"], function["name"]) == ("function_call", "mcp__sea", "tide")
    body["input"] += [
        thought | {"content": None},
        {"type": "web_search_call", "status": "completed"},
        custom,
        function,
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done."},
        {"type": "function_call_output", "call_id": function["call_id"], "output": "4 m"},
    ]
    events(api, "/v1/responses", **body)
    assert api.engine.prompt.startswith(f"{first}{api.engine.script}response:apply_patch{{value:{Q}Done.")


def test_each_protocol_has_its_own_errors(api):
    with pytest.raises(anthropic.AuthenticationError) as error:
        api.anthropic.with_options(api_key="wrong").messages.count_tokens(model="m", messages=ASK)
    assert (error.value.body["type"], error.value.body["error"]["type"]) == ("error", "authentication_error")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        message(api, False, model="other")
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 5\d+ tokens > 4095 maximum"):
        message(api, True, [user("x" * 5000)])
    with pytest.raises(openai.BadRequestError) as error:
        respond(api, True, "x" * 5000)
    assert error.value.code == "context_length_exceeded"

    api.engine.script = f"Hello{FAILS}"
    with pytest.raises(anthropic.APIStatusError, match=r"It broke.*api_error"):
        message(api, True)
    with pytest.raises(anthropic.InternalServerError, match="api_error"):
        message(api, False)
    last = events(api, "/v1/responses", input="Hi")[-1]
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "It broke.")


IMAGE = "data:image/png;base64,AAAA"


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "stores nothing"),
        ("responses", {"input": [{"type": "item_reference", "id": "a"}]}, "stores nothing"),
        ("responses", {"input": [{"type": "novel"}]}, "novel"),
        ("responses", {"input": [user([{"type": "input_file", "file_id": "f"}])]}, "input_file"),
        ("responses", {"input": [user([{"type": "input_image", "image_url": IMAGE}])]}, "only text"),
        ("responses", {"input": []}, "empty"),
        ("responses", {"top_logprobs": 2}, "top_logprobs"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, '"not"'),
        ("messages", {"messages": [{"role": "tool", "content": "a"}]}, "role"),
        ("messages", {"messages": [user([{"type": "document", "source": {"type": "base64"}}])]}, "document"),
        ("messages", {"messages": [user([{"type": "tool_result", "tool_use_id": "a"}])]}, "no earlier tool call"),
        ("messages", {"tool_choice": {"type": "tool", "name": "web_search"}}, "web_search"),
        ("messages", {"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, '"not"'),
        ("messages", {"max_tokens": "many"}, "max_tokens"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(api, path, body, cause):
    response = api.http.post(f"/v1/{path}", json={"input": "Hi", "messages": ASK} | body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]


INSTRUCTED = {"instructions": "Be brief.", "system": "Be brief."}
HOSTED = {"type": "web_search"}
INPUT_IMAGE = {"type": "input_image", "image_url": IMAGE}


@pytest.mark.parametrize(
    ("path", "body", "place"),
    [
        ("responses", {"input": [*ASK, {"type": "reasoning"}, *ASK, {"role": "king"}]}, "input[3].role"),
        ("responses", {"input": [*ASK, {"type": "function_call_output", "output": ""}]}, "input[1]"),
        ("responses", {"input": [*ASK, {"type": "function_call", "name": "f", "arguments": 5}]}, "input[1]"),
        ("responses", {"input": [*ASK, {"role": "assistant", "content": [INPUT_IMAGE]}]}, "input[1]"),
        ("responses", {"input": [user([{"type": "input_text", "text": ""}, 5])]}, "input[0].content[1]"),
        ("responses", {"input": [{"type": "additional_tools", "tools": [{"type": "custom"}]}]}, "input[0].tools[0]"),
        ("responses", {"input": ASK * 4097}, "input"),
        ("responses", {"tools": [HOSTED, {"type": "namespace", "tools": [{"type": "custom"}]}]}, "tools[1].tools[0]"),
        ("responses", {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": 5}}, "tool_choice.tools"),
        ("responses", {"reasoning": {"effort": "hard"}}, "reasoning.effort"),
        ("responses", {"max_output_tokens": -1}, "max_output_tokens"),
        ("messages", {"messages": [*ASK, *ASK, user([{"type": "tool_result"}])]}, "messages[2].content[0]"),
        (
            "messages",
            {"messages": [*ASK, {"role": "assistant", "content": [{"type": "tool_use"}]}]},
            "messages[1].content[0]",
        ),
        (
            "messages",
            {"messages": [user([{"type": "tool_result", "content": [5]}])]},
            "messages[0].content[0].content[0]",
        ),
        ("messages", {"system": [{"type": "text"}]}, "system[0]"),
        ("messages", {"tools": [HOSTED, {"name": "a b"}]}, "tools[1]"),
        ("messages", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "hard"}}, "output_config.effort"),
        ("messages", {"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ("messages", {"output_format": {"type": "novel"}}, "output_format"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_what_the_client_sent(api, path, body, place):
    error = api.http.post(f"/v1/{path}", json={"input": "Hi", "messages": ASK} | INSTRUCTED | body).json()["error"]
    assert error["message"].startswith(f"{place} ")
    if path == "responses":  # Anthropic's errors have no param
        assert [error["param"]] == list(body)


def test_a_refused_image_is_blamed_on_the_input(api):
    error = api.http.post("/v1/responses", json={"input": [user([INPUT_IMAGE])]}).json()["error"]
    assert error["param"] == "input"


def mutations(value):
    """Copies of a JSON value, each with one part replaced by something of another type."""
    yield from (other for other in (None, 5, "s", [], [5], {}, {"a": []}) if type(other) is not type(value))
    if isinstance(value, dict):
        yield from (value | {key: changed} for key in value for changed in mutations(value[key]))
    elif isinstance(value, list):
        yield from (
            [*value[:i], changed, *value[i + 1 :]] for i in range(len(value)) for changed in mutations(value[i])
        )


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "chat/completions",
            {
                "messages": [user("a"), dialogues.calling(("f", "{}"), reasoning="r"), dialogues.result("b")],
                "tools": [dialogues.tool("f", True, a={"type": "array", "items": {"enum": ["x"]}, "maxItems": 2})],
                "tool_choice": {"type": "function", "function": {"name": "f"}},
            },
        ),
        (
            "responses",
            {
                "input": [
                    user([{"type": "input_text", "text": "a"}]),
                    {"type": "reasoning", "summary": [{"text": "r"}]},
                    {"type": "custom_tool_call", "name": "f", "namespace": "n", "call_id": "1", "input": "i"},
                    {"type": "function_call_output", "call_id": "1", "output": "b"},
                ],
                "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}],
                "reasoning": {"effort": "low"},
            },
        ),
        (
            "messages",
            {
                "messages": [
                    user([{"type": "text", "text": "a"}]),
                    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
                    user([{"type": "tool_result", "tool_use_id": "1", "content": "b"}]),
                ],
                "tools": MESSAGES_TOOLS[:1],
                "thinking": {"type": "adaptive"},
                "output_config": {"effort": "low"},
            },
        ),
    ],
    ids=["chat", "responses", "messages"],
)
def test_no_misplaced_value_is_a_server_error(api, path, body):
    api.engine.script = "<turn|>"
    assert api.http.post(f"/v1/{path}", json=body).status_code == 200
    for changed in mutations(body):
        assert api.http.post(f"/v1/{path}", json=changed).status_code in (200, 400), changed


def test_images_reach_the_reader_in_order(api, monkeypatch):
    read, urls = [], [IMAGE, "https://images.example/b.png"]
    monkeypatch.setattr(api.service.encoder.images, "read", lambda urls, claim: read.append(urls) or [])
    first, second = ({"type": "input_image", "image_url": url} for url in urls)
    call = {"type": "function_call", "call_id": "1", "name": "tide", "arguments": "{}"}
    respond(api, False, [user([first]), call, {"type": "function_call_output", "call_id": "1", "output": [second]}])
    prompt = api.engine.prompt

    first = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    second = {"type": "image", "source": {"type": "url", "url": urls[1]}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "tide", "input": {}}]}
    message(api, False, [user([first]), call, user([{"type": "tool_result", "tool_use_id": "1", "content": [second]}])])
    assert read == [urls, urls]
    assert api.engine.prompt == prompt and prompt.count("<|turn>user\n<|image|><turn|>") == 2


def test_slow_images_hold_up_no_text(api, monkeypatch):
    reader, release, waiting = api.service.encoder.images, threading.Event(), []
    read = reader.read
    monkeypatch.setattr(reader, "read", lambda urls, _: urls and (waiting.append(1), release.wait(), read(urls)))
    body = {"messages": [user([{"type": "image_url", "image_url": {"url": IMAGE}}])]}
    threads = [threading.Thread(target=api.http.post, args=("/tokenize",), kwargs={"json": body}) for _ in range(4)]
    try:
        for thread in threads:
            thread.start()
        wait_for(lambda: len(waiting) == 4)
        assert chat(api, False, timeout=20).choices[0].finish_reason == "tool_calls"
    finally:
        release.set()
        for thread in threads:
            thread.join()


BAD_SCHEMA = {"type": "json_schema", "schema": {"not": {}}}
TOO_LONG = [user("a" * 5000)]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/chat/completions", {"messages": ASK, "response_format": BAD_SCHEMA}, "response_format"),
        ("/v1/chat/completions", {"messages": ASK, "max_completion_tokens": -1}, "max_completion_tokens"),
        ("/v1/chat/completions", {"messages": TOO_LONG}, "messages"),
        ("/v1/responses", {"input": ASK, "text": {"format": BAD_SCHEMA}}, "text"),
        ("/v1/responses", {"input": TOO_LONG}, "input"),
    ],
)
def test_shared_checks_name_the_field_that_was_sent(api, path, body, param):
    assert api.http.post(path, json=body).json()["error"]["param"] == param


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["transom.frontend.reply.Reply.add", "transom_server.api.chat._ChatReply.choice"])
def test_a_bug_while_replying_fails_one_request(api, monkeypatch, stage, stream):
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="Internal error"):
        patch.setattr(stage, lambda *_: 1 / 0)
        chat(api, stream)
    assert chat(api, stream).choices[0].finish_reason == "tool_calls"
    wait_for(lambda: api.service.memory.held == 0)
