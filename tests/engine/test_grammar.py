"""Structured output: masks, refusals, and whole replies."""

import json
import random
import re
import threading

import jsonschema
import numpy as np
import pytest

import dialogues
from dialogues import TextSide, allowed, calls_in, chat_of, follow, tool, user
from tiny import IDS
from transom import LLM, SamplingParams
from transom.engine.constraints.constraints import Constraints
from transom.errors import GenerationError, RequestError

EOS = IDS["<eos>"]


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    return TextSide(dialogues.save_marked(tmp_path_factory.mktemp("marked")), "gemma3")


def constraint(side, params=None, **structured):
    return side.constraint(side.reply("a", structured_outputs=structured, **params or {}))


def test_masks_after_drafts_are_the_masks_that_would_follow(side):
    tokens = side.tokens('{"the": ["日本", -1.5e3]}')
    ahead, stepwise = constraint(side, json_object=True), constraint(side, json_object=True)
    for index, token in enumerate(tokens):
        right = tokens[index:-1][:3]  # a draft of the last token would have no row after it
        assert ahead.look_ahead([*tokens[index : index + 3], IDS["<bos>"], token]) == right
        masks = list(ahead.masks)
        assert [len(mask) for mask in masks] == [-(-side.tokenizer.size // 32)] * (len(right) + 1)
        assert np.array_equal(allowed(ahead), allowed(stepwise)) and allowed(ahead)[token]
        for each in (ahead, stepwise):
            each.accept(token)
            assert each.finished == (index == len(tokens) - 1)
        if right:
            allowed(stepwise)
            assert np.array_equal(masks[1], stepwise.masks[0])


def test_a_wrong_draft_leaves_no_mask_behind(side):
    """Both branches reach the same depth inside the same terminal, which is all that llguidance's cache looks at."""
    branching = constraint(side, grammar='start: "a" WORD "1" | "b" WORD "2"\nWORD: /[x-z]+/')
    assert branching.look_ahead(side.tokens("ax")) == side.tokens("ax")
    for token in side.tokens("bx"):
        branching.accept(token)
    assert allowed(branching)[side.tokens("12")].tolist() == [0, 1]


def test_stop_tokens_are_allowed_only_where_the_text_may_end(side):
    one = side.tokens("1")[0]
    digits = constraint(side, {"stop_token_ids": [IDS["<pad>"]]}, regex=r"\d+")
    assert np.flatnonzero(allowed(digits)).tolist() == side.tokens("0123456789")
    assert [digits.look_ahead(drafts) for drafts in ([EOS], [one, EOS, one])] == [[], [one]]
    digits.accept(one)
    assert allowed(digits)[[IDS["<pad>"], EOS, IDS["<bos>"]]].tolist() == [1, 1, 0]
    digits.accept(EOS)
    assert digits.finished
    endless = constraint(side, {"ignore_eos": True}, regex=r"\d+")
    endless.accept(one)
    assert not (endless.finished or allowed(endless)[EOS])
    with pytest.raises(GenerationError, match="grammar"):
        endless.accept(IDS["a"])


def test_space_in_json_is_bounded(side):
    for gap, fits in ((" ", True), ("\n    ", True), ("\n\n", False), (" " * 40, False), ("\n" + " " * 40, False)):
        tokens = side.tokens(f'{{{gap}"a":{gap}1}}')
        schema = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
        assert (follow(constraint(side, json=schema), tokens) == len(tokens)) == fits


def test_a_grammar_that_cannot_be_undone_takes_no_drafts(side):
    limited = constraint(side, grammar='start: word "."\nword[max_tokens=3]: /[a-z]+/')
    limited.accept(IDS["a"])
    assert limited.look_ahead([IDS["a"]]) == []
    assert follow(limited, [IDS["a"]] * 5) == 2


CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(20_000)} | {"20000": {"type": "null"}}


@pytest.mark.parametrize(
    ("structured", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"properties": {"a": {"not": {"type": "null"}}}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json": {"type": "string", "format": "colour"}}, "format"),
        ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "#/$defs/lost"}}, "lost"),
        ({"json": {"$ref": "#/$defs/0", "$defs": CHAIN}}, "nested too deeply"),
        ({"json": {"const": "a" * (1 << 20)}}, "longer than the limit"),
        ({"json": {"const": -(2**63)}}, "const cannot be enforced"),
        ({"json": {"enum": [[2**53 + 1]]}}, "enum cannot be enforced"),
        ({"grammar": 'start: %json {"const": -9223372036854775808}'}, "crashes its parser"),
        ({"json": "[]"}, "JSON object"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"choice": [""]}, "no text"),
        ({"choice": []}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: <|no_such_token|>"}, "no_such_token"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_by_name(side, structured, cause):
    with pytest.raises(RequestError, match=cause):
        side.reply("a", structured_outputs=structured)


def test_a_grammar_applies_after_the_thought(side):
    gemma = TextSide(side.checkpoint.path, "gemma4_v10")
    reply = gemma.reply(chat_of([user("a")], reasoning_effort="low"), structured_outputs={"choice": ["yes", "no"]})
    tokens = gemma.tokens("<|channel>thought\nMaybe {.\n<channel|>yes")
    assert follow(gemma.constraint(reply), tokens) == len(tokens)
    assert follow(gemma.constraint(reply), tokens[:-3] + gemma.tokens("maybe")) == len(tokens) - 3
    output = dialogues.play(reply, tokens)
    assert (output.reasoning, output.text) == ("Maybe {.", "yes")


def test_each_kind_of_grammar_holds_against_sampling_settings(tiny_folder, load):
    llm = load(tiny_folder("gemma3_text"))
    against = {"n": 3, "seed": 0, "min_tokens": 30, "logit_bias": {EOS: 100, IDS["a"]: 100}, "top_k": 2}
    for structured, pattern in [
        ({"regex": r"\d{2}/[é日]{1,3}"}, r"[0-9]{2}/[é日]{1,3}"),
        ({"choice": ["the end", 'the "🙂"']}, 'the (end|"🙂")'),
        ({"grammar": 'root ::= "(" [x-z] ")"'}, r"\([x-z]\)"),
        ({"grammar": 'start: N "+" N\nN: /[1-3]/'}, r"[1-3]\+[1-3]"),
    ]:
        for ignore_eos in (False, True):
            params = SamplingParams(structured_outputs=structured, ignore_eos=ignore_eos, **against)
            for output in llm.generate("a", params)[0].outputs:
                assert re.fullmatch(pattern, output.text) and output.finish_reason == "stop"


def test_masks_hold_under_preemption(tiny_folder, load):
    rng = random.Random(0)
    records = [dialogues.random_schema(rng) for _ in range(4)]
    schemas = [{"$defs": r["$defs"], "type": "array", "items": r, "minItems": 4, "maxItems": 4} for r in records]
    params = [SamplingParams(structured_outputs={"json": schema}, n=3, seed=1, max_tokens=600) for schema in schemas]
    prompts = [f"prompt {index}" for index in range(4)]
    tight = load(tiny_folder("gemma3_text"), kv_cache_memory_bytes="512KiB")
    results = tight.generate(prompts, params)
    assert tight.engine.stats().preemptions > 0
    assert results == load(tiny_folder("gemma3_text")).generate(prompts, params)
    finished = [(s, o) for s, r in zip(schemas, results, strict=True) for o in r.outputs if o.finish_reason == "stop"]
    assert len({output.text for _, output in finished}) >= 6
    for schema, output in finished:
        jsonschema.validate(json.loads(output.text), schema)


def test_a_stream_runs_on_while_a_grammar_compiles(tiny_folder, load, monkeypatch):
    llm, other_is_done = load(tiny_folder("gemma3_text")), threading.Event()

    def compile_late(*arguments, original=Constraints._compile):
        assert other_is_done.wait(60)
        return original(*arguments)

    def step(original=llm.engine.step):
        events = original()
        if any(event.finish_reason for event in events):
            other_is_done.set()
        return events

    monkeypatch.setattr(Constraints, "_compile", compile_late)
    monkeypatch.setattr(llm.engine, "step", step)
    params = [SamplingParams(structured_outputs={"choice": ["yes"]}), SamplingParams(max_tokens=20, ignore_eos=True)]
    held, free = (result.outputs[0] for result in llm.generate(["a", "b"], params))
    assert (held.text, len(free.token_ids)) == ("yes", 20)


def test_tokens_that_follow_a_stop_string_in_one_step_are_dropped(tiny_folder, load, monkeypatch):
    llm = load(tiny_folder("gemma3_text"))
    monkeypatch.setattr(llm.engine, "step", lambda step=llm.engine.step: [e for _ in range(5) for e in step()])
    (output,) = llm.generate("b", SamplingParams(stop="aa", logit_bias={IDS["a"]: 100}))[0].outputs
    assert (output.text, len(output.token_ids), output.finish_reason) == ("", 2, "stop")


def test_forced_calls_through_the_library(tiny_folder, load):
    tools = [tool("tide", port={"enum": ["Brest", "Cork"]})]
    llm, options = load(tiny_folder("gemma3_text")), {"tool_choice": "required", "parallel_tool_calls": False}
    (output,) = llm.chat([user("a")], SamplingParams(), tools=tools, **options)[0].outputs
    assert calls_in(output) in ([("tide", {"port": "Brest"})], [("tide", {"port": "Cork"})])
    assert (output.text, output.finish_reason) == ("", "tool_calls")


def test_generated_schemas_on_the_real_gemma(real_gemma):
    rng = random.Random(0)
    schemas = [dialogues.random_schema(rng) for _ in range(100)]
    params = [
        SamplingParams(structured_outputs={"json": schema}, temperature=1, seed=seed, max_tokens=60)
        for seed, schema in enumerate(schemas)
    ]
    outputs = [result.outputs[0] for result in LLM(real_gemma).generate(["A record, as JSON:\n"] * 100, params)]
    finished = [pair for pair in zip(schemas, outputs, strict=True) if pair[1].finish_reason == "stop"]
    print(f"{len(finished)} finished")
    assert len(finished) >= 80
    for schema, output in finished:
        jsonschema.validate(
            json.loads(output.text), schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
        )


def fits(side, schema, text):
    held, tokens = constraint(side, json=schema), side.tokens(text)
    return follow(held, tokens) == len(tokens) and (held.finished or allowed(held)[EOS])


def test_a_date_is_one_that_the_calendar_has(side):
    nested = {"$ref": "#/components/format", "components": {"format": {"type": "string", "format": "date"}}}
    for year in (0, 1, 4, 100, 400, 1900, 2000, 2024, 2025):
        for day in ("02-28", "02-29", "02-30", "04-30", "04-31", "12-31", "13-01"):
            date = f"{year:04}-{day}"
            assert fits(side, nested, f'"{date}"') == jsonschema.Draft202012Validator.FORMAT_CHECKER.conforms(
                date, "date"
            ), date
    moment = {"type": "string", "format": "date-time", "pattern": "^20"}
    moments = ["2024-02-29T23:59:59.5Z", "2025-02-29T10:00:00Z", "2024-02-29T10:00:60Z", "1924-02-29T10:00:00Z"]
    assert [fits(side, moment, f'"{each}"') for each in moments] == [True, False, False, False]


def test_a_property_may_be_named_like_a_keyword(side):
    schema = {"properties": {"format": {"const": {"format": "date"}}, "const": {"type": "string", "format": "date"}}}
    assert fits(side, schema, '{"format":{"format":"date"},"const":"2024-02-29"}')
    assert not fits(side, schema, '{"const":"2025-02-29"}')


def test_the_ends_of_a_64_bit_integer_serve_as_bounds(side):
    assert fits(side, {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-12")


def test_a_long_chain_of_gbnf_rules(side):
    rules = [f'r{index} ::= "a" r{index + 1}' for index in range(1000)]
    chain = constraint(side, grammar="\n".join(["root ::= r0", *rules, 'r1000 ::= "b"']))
    assert follow(chain, side.tokens("a" * 1000 + "b")) == 1001 and chain.finished


def test_a_draft_that_llguidance_cannot_check_changes_nothing(tiny_folder, load):
    grammar = 'start: "a"+ j\nj: %json {}\n%ignore " "'
    prompt = [IDS.get(letter, IDS["<0x31>"]) for letter in "bcdefghijklmnopqa▁1abcdefghijklmnopq"]
    params = SamplingParams(structured_outputs={"grammar": grammar}, logit_bias={IDS["a"]: 9}, seed=0, max_tokens=20)
    with_drafts, without = (load(tiny_folder("gemma3_text"), spec_method=method) for method in ("ngram", "none"))
    assert with_drafts.generate(prompt, params) == without.generate(prompt, params)
