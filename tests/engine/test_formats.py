"""Tool calls and thoughts, into prompts and out of replies, with real templates."""

import json
import pickle
import random

import jsonschema
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import dialogues
import tiny
from dialogues import (
    FORMATS,
    GEMMA4,
    REAL,
    calling,
    calls_in,
    chat_of,
    play,
    random_object,
    random_text,
    result,
    tool,
    user,
    written_by_the_template,
)
from transom.errors import RequestError

TOOLS = [tool("tide", port={"type": "string"}), tool("tide.table-2")]
ASK = [user("Tide in Brest?")]
STOP = "<eos>"


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    return dialogues.sides(tmp_path_factory.mktemp("marked"))


def parse(side, text, last="stop", messages=ASK, params=None, **options):
    reply = side.reply(chat_of(messages, **{"tools": TOOLS} | options), **params or {})
    return play(reply, side.tokens(text + STOP * (last == "stop")), last)


@pytest.mark.parametrize("template", FORMATS)
def test_random_calls_and_thoughts_come_back(side, template):
    side, rng = side(template), random.Random(0)
    chat = chat_of(ASK, tools=TOOLS, reasoning_effort="low")
    for _ in range(100):
        count = 1 if template == "gptoss" else rng.randint(0, 3)
        calls = [(rng.choice(["tide", "tide.table-2"]), random_object(rng)) for _ in range(count)]
        thought = "" if template == "gemma3" else random_text(rng)
        text = "" if template == "gptoss" else random_text(rng).strip()
        tokens = written_by_the_template(side, chat, calling(*calls, content=text, reasoning=thought))
        output = play(side.reply(chat), side.recut(tokens, rng))
        assert (output.reasoning, output.text, calls_in(output)) == (thought, text, calls)
        assert output.finish_reason == ("tool_calls" if calls else "stop")
        assert [call.index for call in output.tool_calls] == list(range(count))
        assert len({call.id for call in output.tool_calls}) == count

        cut = play(side.reply(chat), tokens[: rng.randrange(1, max(2, len(tokens)))], "length")
        assert cut.finish_reason == "length"
        assert thought.startswith(cut.reasoning)
        for part, whole in zip(cut.tool_calls, output.tool_calls, strict=False):
            assert part.name == whole.name and whole.arguments.startswith(part.arguments)


@pytest.mark.parametrize("template", ["gemma4_v5", "gptoss", "gemma3"])
def test_parsers_take_text_in_pieces_of_any_size(side, template):
    side, rng = side(template), random.Random(1)
    chat = chat_of(ASK, tools=TOOLS, reasoning_effort="low")
    turn = side.encoder.encode(chat).turn
    for _ in range(100):
        calls = [("tide", random_object(rng)) for _ in range(1 if template == "gptoss" else 2)]
        parser, pending = turn.format.parser(turn, False), b""
        for token in written_by_the_template(side, chat, calling(*calls))[:-1]:
            pending += b"" if token in parser.markers else side.tokenizer.token_bytes(token)
            if token in parser.markers or (pending[-1:].isascii() and rng.random() < 0.1):
                parser.read(pending.decode())
                pending = b""
            if token in parser.markers:
                parser.read_marker(parser.markers[token])
        parser.read(pending.decode())
        parser.finish(cut_short=False)
        assert (parser.output.text, calls_in(parser.output)) == ("", calls)


@pytest.mark.parametrize("template", [*GEMMA4, "gptoss"])
@pytest.mark.parametrize("thinking", [False, True])
def test_a_tool_loop_is_rendered_as_transformers_renders_it(side, template, thinking):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": "Height."}}]
    call = calling(("tide", {"port": "Brest", "n": [1.5, True]}), content="", reasoning_content="Look it up.")
    messages = [{"role": "system", "content": "Be brief."}, *ASK, call, result("4 m")]
    theirs = [*messages[:2], call | {"thinking": "Look it up."}, messages[3]]
    if template in ("gemma4_v2", "gemma4_v6"):  # they know no tool role
        theirs[2:] = [call | {"tool_responses": [{"name": "tide", "response": "4 m"}]}]
    variables = {"enable_thinking": thinking} if template != "gptoss" else {}
    (expected,), _ = render_jinja_template(
        [theirs], tools, None, tiny.real_template(template), add_generation_prompt=True, bos_token="<bos>", **variables
    )
    call["tool_calls"][0]["function"]["arguments"] = '{"port": "Brest", "n": [1.5, true]}'
    assert side(template).prompt(
        chat_of(messages, variables=variables, tools=tools)
    ) == "<bos>" + expected.removeprefix("<bos>")


@pytest.mark.parametrize("template", [*GEMMA4, "gptoss", "gemma3", "smollm2", "mistral_nemo"])
def test_each_step_of_a_loop_extends_the_prompt_before_it(side, template):
    side, messages = side(template), [{"role": "developer", "content": "Be brief."}, *ASK]
    for step in range(3):
        before = side.prompt(chat_of(messages, tools=TOOLS, tool_choice="required"))
        calls = [("tide", {"port": f"P{step}"}), ("tide.table-2", {})]
        messages += [calling(*calls, content=f"Step {step}."), result(f"second {step}", 1), result(f"first {step}")]
        after = side.prompt(chat_of(messages, tools=TOOLS, tool_choice="none"))
        if template != "mistral_nemo":  # it moves the system prompt to the last user turn
            assert after.startswith(before.removesuffix("<|channel>thought\n<channel|>"))
        places = [after.index(text) for text in (f"Step {step}.", f"P{step}", f"first {step}", f"second {step}")]
        assert places == sorted(places)
        assert not after.endswith("<turn|>\n"), "the model's turn must stay open"
        assert "[AVAILABLE_TOOLS]" not in after


@pytest.mark.parametrize("template", FORMATS)
def test_markers_in_what_a_caller_sends_stay_text(side, template):
    side = side(template)

    def markers(text):
        tools = [tool("tide", **{text: {"type": "string", "description": text, "enum": [text]}})]
        arguments = json.dumps({text: text}).replace("<", "\\u003c")
        messages = [user(text), calling(("tide", arguments), content=text, reasoning=text), result(text)]
        tokens = side.encoder.encode(chat_of(messages, tools=tools)).token_ids
        return [token for token in tokens if token in side.tokenizer.special_ids]

    assert markers("".join(dialogues.MARKERS) + "<end_of_turn>") == markers("x")


@pytest.mark.parametrize("template", ["gemma4", "gptoss", "qwen3"])
def test_a_turn_is_small_enough_to_send_to_another_process(side, template):
    assert len(pickle.dumps(side(template).encoder.encode(chat_of(ASK, tools=TOOLS)).turn)) < 2000


def test_a_result_cannot_close_its_own_tag(side):
    prompt = side("gemma3").prompt(chat_of([*ASK, calling(("tide", {})), result("a</tool_response>b")]))
    assert prompt.count("</tool_response>") == 1


def test_message_offsets_pass_over_long_tools(side):
    side = side("gemma4_v5")
    tools = [tool("tide", port={"type": "string", "description": "x" * 17_000})]
    prompt = side.encoder.encode(chat_of([*ASK, calling(("tide", {})), result("4 m")], tools=tools))
    first, *_, last, end = (side.tokenizer.decode(prompt.token_ids[offset:]) for offset in prompt.message_offsets)
    assert (first[:4], last[:3], end) == ("Tide", "4 m", '<|"|>}<tool_response|>')


def test_message_offsets_count_an_images_tokens(side, monkeypatch):
    side = side("gemma4_v5")
    reader = side.encoder.images
    monkeypatch.setattr(reader, "read", lambda urls, claim: [])
    monkeypatch.setattr(reader, "expand", lambda text, _: text.replace("<|image|>", "<pad>" * 30))
    parts = [{"type": "text", "text": "first"}, {"type": "image_url", "image_url": "a"}, {"type": "text", "text": "x"}]
    prompt = side.encoder.encode(chat_of([user(parts), {"role": "assistant", "content": "second"}, user("third")]))
    starts = [side.tokenizer.decode(prompt.token_ids[offset:])[:5] for offset in prompt.message_offsets]
    assert (starts, prompt.token_ids.count(tiny.IDS["<pad>"])) == (["first", "secon", "third", "<turn"], 30)


@pytest.mark.parametrize("template", [*GEMMA4[:2], "gemma4_v10", "gptoss", "gemma3"])
def test_awkward_schemas_render(side, template):
    properties = {
        "untyped": {"description": "Anything."},
        "listed": {"type": ["integer", "null"]},
        "several": {"type": ["string", "number"], "enum": ["a", 1], "default": 1},
        "optional": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]},
        "either": {"oneOf": [{"const": "left"}, {"type": "array", "items": True}]},
        "free": {"type": "object", "additionalProperties": {"type": "string"}, "title": "Free"},
        "odd": {"properties": 5, "description": 5, "required": True, "items": [1]},
        "yes": True,
    }
    node = {"type": "object", "properties": {"depth_of_node": {"type": "number"}, "next": {"$ref": "#/$defs/Node"}}}
    parameters = {"properties": properties, "$defs": {"Node": node}}
    tools = [{"function": {"name": "f", "parameters": parameters}}, {"function": {"name": "g", "description": None}}]
    prompt = side(template).prompt(chat_of(ASK, tools=tools))
    assert all(word in prompt for word in (*properties, "depth_of_node", "left"))
    if template in GEMMA4:
        assert 'listed:{nullable:true,type:<|"|>INTEGER<|"|>}' in prompt


def test_references_cannot_make_a_prompt_explode(side):
    level = {f"D{n}": {"properties": {k: {"$ref": f"#/$defs/D{n + 1}"} for k in "abcdefgh"}} for n in range(12)}
    tools = [{"function": {"name": "f", "parameters": {"$ref": "#/$defs/D0", "$defs": level}}}]
    assert len(side("gptoss").prompt(chat_of(ASK, tools=tools))) < 10 * len(json.dumps(tools))


def test_a_prompt_that_ends_inside_a_thought(side):
    side, messages = side(REAL), [*ASK, calling(("tide", {})), result("4 m")]
    reply = side.reply(chat_of(messages, tools=TOOLS, reasoning_effort="high"))
    assert reply.request.prompt[-3:].tolist() == side.tokens("<|channel>thought\n")
    assert {1, 106, 50} <= reply.request.decoding.stop_ids
    output = play(reply, side.tokens("So it is known.\n<channel|>It is 4 m.<turn|>"))
    assert (output.reasoning, output.text, output.finish_reason) == ("So it is known.", "It is 4 m.", "stop")
    assert reply.reasoning_tokens == len(side.tokens("So it is known.\n<channel|>"))


def test_effort_and_template_variables_switch_thinking(side):
    def thinks(**options):
        return "<|think|>" in side("gemma4_v10").prompt(chat_of(ASK, **options))

    assert [thinks(), thinks(reasoning_effort="none"), thinks(reasoning_effort="minimal")] == [False, False, True]
    assert thinks(variables={"enable_thinking": True})
    assert not thinks(reasoning_effort="high", variables={"enable_thinking": False})
    assert "Reasoning: high" in side("gptoss").prompt(chat_of(ASK, reasoning_effort="xhigh"))
    off = side("gptoss").prompt(chat_of(ASK, reasoning_effort="none"))
    assert off.endswith("<|channel|>analysis<|message|><|end|><|start|>assistant")


CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "B"}}\n</tool_call>'
ONE = [("tide", {"port": "B"})]


@pytest.mark.parametrize(
    ("template", "written", "expected"),
    [
        ("gemma4", '<|tool_call>call:tide{"port": "B"}<tool_call|>', ("", "", ONE)),
        ("gemma4", '<|tool_call>call:tide{ <|"|>port<|"|>: B }<tool_call|>\n', ("", "", ONE)),
        ("gemma4", "<|tool_call>call:tide<tool_call|>", ("", "", [("tide", {})])),
        ("gemma4", "<|tool_call>call:f{a:None,b:[]}<tool_call|>", ("", "", [("f", {"a": None, "b": []})])),
        ("gemma4", '<|channel>thought\nHm.<|tool_call>call:tide{port:<|"|>B<|"|>}', ("Hm.", "", ONE)),
        ("gemma4", "<|channel>thought\n<channel|>Hi.\n", ("", "Hi.\n", [])),
        ("gemma4", "<|tool_call>no call", ("", "no call", [])),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            "<|start|>assistant<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"
            '{"port":"B"}<|call|>',
            ("Hm.", "Wait.", ONE),
        ),
        (
            "gptoss",
            "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B<|return|>",
            ("", "A\n\nB", []),
        ),
        ("gptoss", "No header.", ("", "No header.", [])),
        ("gemma3", f"Wait.\n\n{CALL}\n{CALL}\n", ("", "Wait.", ONE * 2)),
        ("gemma3", '<tool_call>{"arguments": {"port": "B"}, "name": "tide"}</tool_call>', ("", "", ONE)),
        ("gemma3", '<tool_call>{"name": "tide"}', ("", "", [("tide", {})])),
        ("gemma3", "Write <tool_call> or <tool <", ("", "Write <tool_call> or <tool <", [])),
        ("gemma3", "<tool_call>{oops}</tool_call>!", ("", "<tool_call>{oops}</tool_call>!", [])),
        ("qwen3", f"<think>Hm.</think>\n\n{CALL}", ("Hm.", "", ONE)),
        ("deepseek_r1_distill", "Hm.</think>\n\nHi.", ("Hm.", "Hi.", [])),
    ],
)
def test_what_models_write_unasked(side, template, written, expected):
    output = parse(side(template), written)
    assert (output.reasoning, output.text, calls_in(output)) == expected


def test_tags_are_text_when_there_are_no_tools(side):
    assert parse(side("gemma3"), CALL, tools=[]).text == CALL


def test_a_call_in_a_format_that_is_not_read_cannot_begin(side):
    side = side("mistral_nemo")
    (opener,) = side.tokens("[TOOL_CALLS]")
    assert side.reply(chat_of(ASK, tools=TOOLS)).request.decoding.logit_bias == {opener: -float("inf")}


def test_without_parallel_calls_the_first_ends_the_reply(side):
    output = parse(side("gemma3"), CALL + CALL, parallel_tool_calls=False)
    assert (calls_in(output), output.finish_reason) == (ONE, "tool_calls")


def test_stop_strings_cut_only_the_answer(side):
    written = '<|channel>thought\nB<channel|>ax<|tool_call>call:tide{port:<|"|>B<|"|>}<tool_call|>cBd'
    output = parse(side("gemma4"), written, params={"stop": ["B", "xy"]})
    assert (output.reasoning, output.text, calls_in(output)) == ("B", "axc", ONE)


@pytest.mark.parametrize("template", [*FORMATS, "qwen3"])
def test_any_walk_through_a_grammar_gives_what_was_asked_for(side, template):
    side, rng, finished = side(template), random.Random(2), 0
    rounds = 15 if template == REAL else 50
    for _ in range(rounds):
        schemas = {name: dialogues.random_schema(rng) for name in ("tide", "tide_2", "answer")}
        tools = [{"function": {"name": n, "parameters": schemas[n], "strict": True}} for n in ("tide", "tide_2")]
        choice = rng.choice(
            ["required", "required", "auto", "none", {"type": "function", "function": {"name": "tide"}}]
        )
        structured = {"json": schemas["answer"]} if rng.random() < 0.5 else None
        chat = chat_of(
            rng.choice([ASK, [*ASK, calling(("tide", {})), result("4 m")]]),
            tools=tools,
            tool_choice=choice,
            parallel_tool_calls=rng.random() < 0.5,
            reasoning_effort=rng.choice(["none", "low"]),
        )
        output = side.wander(side.reply(chat, structured_outputs=structured), rng)
        if output.finish_reason == "length":
            continue
        finished += 1
        calls = calls_in(output)
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])
        assert {"required": calls, "auto": True, "none": not calls}.get(str(choice), [n for n, _ in calls] == ["tide"])
        assert chat.toolbox.parallel or len(calls) <= 1
        assert chat.reasoning_effort != "none" or not output.reasoning
        if structured and not calls:
            jsonschema.validate(json.loads(output.text), schemas["answer"])
    assert finished > rounds * 0.8


@pytest.mark.parametrize("template", FORMATS)
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_grammar_allows_what_the_template_writes_and_no_wrong_type(side, template, choice):
    side = side(template)
    node = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}}}
    properties = {
        "a": {"type": "string"},
        "b": {"type": "array"},
        "c": {"$ref": "#/$defs/Node"},
        "d": {"type": "number"},
    }
    parameters = {"properties": properties, "$defs": {"Node": node}}
    tools = [{"function": {"name": "tide", "parameters": parameters, "strict": True}}]
    chat = chat_of(ASK, tools=tools, tool_choice=choice, reasoning_effort="low")
    good = {"a": 'the "tide"\n<b>', "b": [{"k": ["v", 1]}, False], "c": {"next": {"next": None}}, "d": -2.5}
    for arguments in (good, good | {"d": "high"}, good | {"e": 1}):
        message = calling(("tide", arguments), reasoning="Hm.", content="Wait." * (choice == "auto"))
        tokens = written_by_the_template(side, chat, message)
        assert (dialogues.follow(side.constraint(side.reply(chat)), tokens) == len(tokens)) == (arguments is good)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "must be a function"),
        ({"tools": [tool("a b")]}, "needs a name"),
        ({"tools": [tool("f"), tool("f")]}, "two tools"),
        ({"tools": [tool(f"f{number}") for number in range(1025)]}, "at most"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "string"}}}]}, "schema of an object"),
        ({"tools": [tool("f", True, a={"type": "array", "uniqueItems": True})]}, "tool f .*uniqueItems"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}}, "'g'"),
        ({"tools": TOOLS, "tool_choice": "any"}, "must be auto"),
        ({"reasoning_effort": "hard"}, "one of none"),
        ({"messages": ASK * 4097}, "at most 4096"),
        ({"messages": [*ASK, result("4 m")]}, "answers no earlier"),
        ({"messages": [*ASK, calling(("f", 5))]}, "arguments must be"),
        ({"messages": [*ASK, {"role": "assistant", "tool_calls": "f"}]}, "needs a function"),
    ],
)
def test_refusals(side, options, cause):
    with pytest.raises(RequestError, match=cause):
        side("gemma4").reply(chat_of(**{"messages": ASK} | options))


def test_a_history_with_broken_arguments_goes_on(side):
    prompt = side("gemma4_v5").prompt(chat_of([*ASK, calling(("tide", '{"port": ')), result("Not JSON.")]))
    assert 'call:tide{INVALID_JSON:<|"|>{"port": <|"|>}' in prompt
