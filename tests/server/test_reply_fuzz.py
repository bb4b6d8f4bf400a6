"""No model output makes a parser or a protocol's reply raise, and what we render is read back equal.

The examples are seeded. TRANSOM_FUZZ_SECONDS makes each test go on to further seeds for that long.
"""

import itertools
import json
from types import SimpleNamespace

import pytest

import dialogues
from dialogues import GEMMA4, calling, calls_in, chat_of, random_object, tool, user, written_by_the_template
from fuzzing import generators
from transom import SamplingParams
from transom.frontend.conversation.tools import arguments_object
from transom.frontend.output import joined
from transom.frontend.reply import Detokenizer, Reply
from transom.protocol.events import Event
from transom_server.api.chat import ChatBody, _ChatReply
from transom_server.api.messages import MessagesBody, _MessagesReply
from transom_server.api.responses import ResponsesBody, _ResponsesReply
from transom_server.record import Work

ASK = [user("Tide?")]
TOOLS = [tool("f"), tool("g")]
Q = '<|"|>'
FRAGMENTS = [
    *dialogues.AWKWARD,
    *("}}", "]", "{}", "a:", "1", "None", "1e999", "\\ud800", "<", "thought\n", "{a:" + "[" * 990, "]" * 990 + "}"),
    *("call:f", "call:g{", '{"a": ', "analysis", "final", " to=functions.f", '{"name": "f"', ', "arguments": '),
    *("<tool_call>", '<tool_call>{"name": "g", "arguments": {', '<tool_call>{"arguments": '),
]


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    return dialogues.sides(tmp_path_factory.mktemp("marked"))


def merged(runs):
    """With no two strings as neighbours."""
    groups = [list(group) for _, group in itertools.groupby(runs, type)]
    return [run for group in groups for run in (["".join(group)] if isinstance(group[0], str) else group)]


def runs_in(side, tokens, markers):
    """Each marker's id, and the text between them."""
    detokenizer = Detokenizer(side.tokenizer, skip_special=False)
    return merged([token if token in markers else detokenizer.add(token) for token in tokens])


def cut(runs, rng):
    """As some vocabulary might."""
    pieces = []
    for run in runs:
        if isinstance(run, int) or not run:
            pieces.append(run)
            continue
        places = sorted({0, len(run), *(rng.randrange(len(run)) for _ in range(rng.choice([0, 1, 3, 30])))})
        pieces += [run[start:end] for start, end in itertools.pairwise(places)]
    return pieces


def outputs(prepared, turn, pieces, last="stop", **params):
    """Of a model whose tokens are these pieces, each a marker's id or text."""
    spellings = {-1 - index: piece.encode() for index, piece in enumerate(pieces) if isinstance(piece, str)}
    tokenizer = SimpleNamespace(special_ids=(), token_bytes=spellings.__getitem__)
    reply = Reply(prepared, SamplingParams(**params), tokenizer, turn.format.parser(turn, False))
    read = []
    for index, piece in enumerate(pieces):
        token = -1 - index if isinstance(piece, str) else piece
        read.append(reply.add(Event(0, token, finish_reason=last if index == len(pieces) - 1 else None)))
        if read[-1].finish_reason:
            break
    return read


def sent(reply_class, body, pieces):
    """The unstreamed body, and the events of the stream."""
    service = SimpleNamespace(model_name="m", off_loop=None, encoder=SimpleNamespace(tokenizer=None))
    generation = SimpleNamespace(work=Work(prompt_tokens=1, sequences=1, generated_tokens=1), reasoning_tokens=1)
    unstreamed = reply_class(service, body, generation)
    for piece in pieces:
        unstreamed.collect(0, piece)
    whole = json.loads(unstreamed.whole())
    reply = reply_class(service, body.model_copy(update={"stream": True}), generation)
    stream = reply.first_events() + b"".join(reply.events(0, piece) for piece in pieces) + reply.last_events(None)
    return whole, [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: {")]


def check_protocols(pieces):
    """Each gives the text and the calls that the pieces add up to."""
    output = joined(pieces)
    calls = [(call.name, call.arguments) for call in output.tool_calls]

    whole, _ = sent(_ChatReply, ChatBody(), pieces)
    functions = [call["function"] for call in whole["choices"][0]["message"].get("tool_calls", [])]
    assert [(function["name"], function["arguments"]) for function in functions] == calls

    whole, events = sent(_ResponsesReply, ResponsesBody(input="a"), pieces)
    for items in (whole["output"], events[-1]["response"]["output"]):
        assert [(item["name"], item["arguments"]) for item in items if item["type"] == "function_call"] == calls
        assert "".join(item["content"][0]["text"] for item in items if item["type"] == "message") == output.text
    sent(_ResponsesReply, ResponsesBody(input="a", tools=[{"type": "custom", "name": "f"}]), pieces)

    whole, events = sent(_MessagesReply, MessagesBody(messages=[]), pieces)
    inputs = [block["input"] for block in whole["content"] if block["type"] == "tool_use"]
    deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
    assert [json.loads(delta["partial_json"]) for delta in deltas if "partial_json" in delta] == inputs
    assert "".join(block.get("text", "") for block in whole["content"]) == output.text
    if output.finish_reason != "length":
        assert inputs == [arguments_object(arguments) for _, arguments in calls]


@pytest.mark.parametrize("template", [*GEMMA4[:2], "gemma4_v10", "gptoss", "gemma3"])
def test_any_object_that_is_rendered_is_read_back_at_every_split(side, template):
    side = side(template)
    chat = chat_of(ASK, tools=TOOLS, reasoning_effort="low")
    turn = side.encoder.encode(chat).turn
    request = side.reply(chat).request
    for rng in generators(60):
        calls = [("f", random_object(rng))]
        runs = runs_in(side, written_by_the_template(side, chat, calling(*calls))[:-1], turn.format.markers)
        splits = [
            [*runs[:index], run[:place], run[place:], *runs[index + 1 :]]
            for index, run in enumerate(runs)
            if isinstance(run, str)
            for place in range(len(run))
        ]
        for pieces in splits:
            output = joined(outputs(request, turn, pieces))
            assert (output.text, calls_in(output)) == ("", calls), pieces
        check_protocols(outputs(request, turn, cut(runs, rng)))


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (f"{{og:title:{Q}a{Q},og:n:1,x:y:[],x:z:{{}}}}", {"og:title": "a", "og:n": 1, "x:y": [], "x:z": {}}),
        ("{/users/{id}:{get:true},/a/{b}/{c}:null}", {"/users/{id}": {"get": True}, "/a/{b}/{c}": None}),
        ('{ a:b : "c" , {d}: 1 }', {"a:b": "c", "{d}": 1}),
        ("{url:https://a.example/b,n:1}", {"url": "https://a.example/b", "n": 1}),
        ("{a:1}}", {"a": 1}),
        ("{a:{b:1}}} }", {"a": {"b": 1}}),
    ],
)
def test_bare_keys_and_surplus_braces_as_gemma_writes_them(side, written, arguments):
    side = side("gemma4")
    chat = chat_of(ASK, tools=TOOLS)
    turn = side.encoder.encode(chat).turn
    request = side.reply(chat).request
    runs = runs_in(side, side.tokens(f"<|tool_call>call:f{written}<tool_call|>"), turn.format.markers)
    for rng in generators(30):
        pieces = outputs(request, turn, cut(runs, rng))
        assert (joined(pieces).text, calls_in(joined(pieces))) == ("", [("f", arguments)])
        check_protocols(pieces)


@pytest.mark.parametrize("template", ["gemma4_v5", "gptoss", "gemma3", "qwen3"])
def test_no_output_makes_a_reply_raise(side, template):
    writer = side("gemma3" if template == "qwen3" else template)  # the same calls, and an end that is one token
    side = side(template)
    chats = [chat_of(ASK, tools=TOOLS, parallel_tool_calls=each, reasoning_effort="low") for each in (True, False)]
    turns = [side.encoder.encode(chat).turn for chat in chats]
    request = side.reply(chats[0]).request
    markers = turns[0].format.markers
    sound = written_by_the_template(writer, chats[0], calling(("f", {"a": "b", "c": [1]}), ("g", {})))[:-1]
    replies_with_calls = 0
    for rng in generators(400):
        runs = cut(runs_in(side, sound, markers), rng) * rng.randint(1, 2)
        for _ in range(rng.randint(1, 12)):
            place = rng.randint(0, len(runs))
            runs[place : place + rng.randint(0, 1)] = [rng.choice([*FRAGMENTS, *list(markers) * 3])]
        last = rng.choice(["stop", "length"])
        pieces = outputs(
            request, rng.choice(turns), cut(merged(runs), rng), last, stop=rng.choice([[], ["é}", "the "]])
        )
        check_protocols(pieces)
        if joined(pieces).tool_calls:
            replies_with_calls += 1
    assert replies_with_calls > 100


def test_arguments_of_any_depth_are_sent(side):
    side = side("gemma3")
    chat = chat_of(ASK, tools=TOOLS)
    turn = side.encoder.encode(chat).turn
    request = side.reply(chat).request
    for depth in range(900, 1000):
        arguments = '{"a": ' + "[" * depth + "]" * depth + "}"
        for call in (f'{{"name": "f", "arguments": {arguments}}}', f'{{"arguments": {arguments}, "name": "f"}}'):
            check_protocols(outputs(request, turn, [f"<tool_call>{call}</tool_call>"]))
