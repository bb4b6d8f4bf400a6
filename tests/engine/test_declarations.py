"""What the model is shown of a tool's schema, and what a grammar makes of its references and keys."""

import json
import random

import pytest

import dialogues
from dialogues import GEMMA4, REAL, allowed, calling, calls_in, chat_of, play, tool, user, written_by_the_template
from transom.frontend.conversation.declarations import UNPLAIN_KEYWORDS

ASK = [user("Tide?")]
NATIVE = [*GEMMA4, "gptoss"]
TARGET = {"type": "object", "properties": {"harbour": {"enum": ["Brest"]}}, "required": ["harbour"]}
# A reference, and the keywords of a schema that hold its target.
REFERENCES = [
    ("#/$defs/a~1b~0c~01", {"$defs": {"a/b~c~1": TARGET}}),
    ("#/$defs/a%20b%25", {"$defs": {"a b%": TARGET}}),
    ("#/$defs/", {"$defs": {"": TARGET}}),
    ("#/$defs/A/properties/b/items", {"$defs": {"A": {"properties": {"b": {"items": TARGET}}}}}),
    ("#/definitions/A/anyOf/1", {"definitions": {"A": {"anyOf": [{"type": "null"}, TARGET]}}}),
    ("#/components/schemas/A", {"components": {"schemas": {"A": TARGET}}}),
    ("#here", {"$defs": {"default": TARGET | {"$anchor": "here"}}}),
    ("#old", {"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {"A": TARGET | {"$id": "#old"}}}),
    ("https://a.example/s#/$defs/A", {"$id": "https://a.example/s", "$defs": {"A": TARGET}}),
    ("inner", {"$defs": {"A": {"$id": "inner", "$ref": "#/$defs/B", "$defs": {"B": TARGET}}, "B": {}}}),
    ("#/$defs/0", {"$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(60)} | {"60": TARGET}}),
]


@pytest.fixture(scope="module")
def side(tmp_path_factory):
    return dialogues.sides(tmp_path_factory.mktemp("marked"))


def function(properties, **keywords):
    return [{"function": {"name": "f", "parameters": {"properties": properties, **keywords}}}]


def shown(side, properties, **keywords):
    return side.prompt(chat_of(ASK, tools=function(properties, **keywords)))


def allows(side, tools, arguments, tool_choice="required"):
    chat = chat_of(ASK, tools=tools, tool_choice=tool_choice, reasoning_effort="low")
    tokens = written_by_the_template(side, chat, calling(("f", arguments)))
    return dialogues.follow(side.constraint(side.reply(chat)), tokens) == len(tokens)


@pytest.mark.parametrize("template", ["gemma4_v2", "gemma4_v10", "gptoss"])
def test_a_reference_is_shown_as_its_target_would_be(side, template):
    side = side(template)
    expected = shown(side, {"b": TARGET})
    assert "harbour" in expected
    for reference, keywords in REFERENCES:
        assert shown(side, {"b": {"$ref": reference}}, **keywords) == expected, reference
    assert shown(side, {"a": TARGET, "b": {"$ref": "#/properties/a"}}) == shown(side, {"a": TARGET, "b": TARGET})
    assert shown(side, {"a": TARGET, "b": {"$ref": "#"}}).count("Brest") == 2


def test_a_tangle_of_references_hides_no_other_parameter(side):
    tangle = {name: {"properties": {other: {"$ref": f"#/$defs/{other}"} for other in "uvwxyz"}} for name in "uvwxyz"}
    properties = {"a": {"$ref": "#/$defs/u"}, "b": {"$ref": "#/$defs/B"}}
    assert "Brest" in shown(side("gemma4"), properties, **{"$defs": tangle | {"B": TARGET}})


@pytest.mark.parametrize("reference", ["#/nowhere", "#/required/0", "#/required/9", "#no", "http://[", "", 5, []])
def test_a_reference_to_nothing_is_shown_as_an_object(side, reference):
    assert 'OBJECT<|"|>}},required' in shown(side("gemma4"), {"b": {"$ref": reference}}, required=["b"])


@pytest.mark.parametrize(("reference", "keywords"), [*REFERENCES, ("#/properties/a", {})], ids=lambda v: str(v)[:20])
def test_a_grammar_follows_a_reference_in_gemmas_notation(side, reference, keywords):
    tools = function({"a": TARGET, "b": {"$ref": reference}}, **keywords)
    assert allows(side("gemma4"), tools, {"b": {"harbour": "Brest"}})
    assert not allows(side("gemma4"), tools, {"b": {"harbour": "Cork"}})


def test_a_grammar_follows_a_reference_to_the_root(side):
    tools = function({"name": {"type": "string"}, "next": {"$ref": "#"}})
    assert allows(side("gemma4"), tools, {"next": {"next": {"name": "a"}}})
    assert not allows(side("gemma4"), tools, {"next": {"next": {"name": 1}}})


@pytest.mark.parametrize("template", ["gemma4", REAL])
def test_a_grammar_allows_any_key_as_the_template_writes_it(side, template):
    keys = ["og:title", "/users/{id}", "tags[]", "is ok", "a:1,b", "}", " a", '"', ""]
    strings = function({key: {"type": "string"} for key in keys}, required=keys)
    assert allows(side(template), strings, dict.fromkeys(keys, "v"))
    only_f = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tool("f")]}}
    for value in ("v", 1, True, {"a:b": [2.5]}):
        assert allows(side(template), [tool("f"), tool("g")], dict.fromkeys(keys, value), tool_choice=only_f)


@pytest.mark.parametrize("template", ["gemma4", "gptoss"])
@pytest.mark.parametrize("keyword", ["anyOf", "oneOf", "prefixItems"])
def test_nested_notes_do_not_multiply_a_prompt(side, template, keyword):
    schema = {"enum": ['"']}
    for _ in range(14):
        schema = {keyword: [schema, {"properties": {"b": {"$ref": "#"}}}]}
    assert len(shown(side(template), {"a": schema})) < 30 * len(json.dumps(schema))


@pytest.mark.parametrize("template", NATIVE)
@pytest.mark.parametrize("name", ["description", "type", "properties", "required", "nullable", "items", "enum"])
def test_a_parameter_may_have_the_name_of_a_keyword(side, template, name):
    def prompt(name):
        inner = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
        return shown(side(template), {name: inner, "zy": {"type": "array", "items": inner}}, required=[name])

    assert prompt(name) == prompt(f"{name}_plain").replace("_plain", "")


@pytest.mark.parametrize("template", NATIVE)
@pytest.mark.parametrize(
    ("leaf", "words"),
    [
        ({"type": "integer", "enum": [731, 842]}, ["731", "842"]),
        ({"type": "number", "enum": [7.25], "default": 7.25, "description": "Height."}, ["7.25", "Height."]),
        ({"type": "boolean", "const": False}, ["false"]),
        ({"type": "string", "enum": ["ebb"]}, ["ebb"]),
        ({"enum": [731, "ebb", None, {"flood": [842]}]}, ["731", "ebb", "flood", "842"]),
        ({"type": ["integer", "null"], "enum": [731, None]}, ["731"]),
        ({"oneOf": [{"const": 731}, {"const": 842}], "default": 731}, ["731", "842"]),
        ({"$ref": "#/$defs/Level"}, ["731"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_enum_is_shown_whatever_its_type_and_place(side, template, leaf, words):
    record = {"type": "object", "properties": {"a_name_that_makes_the_type_of_this_object_long": leaf}}
    places = [
        leaf,
        record,
        {"type": "array", "items": leaf},
        {"type": "array", "items": record},
        {"type": "array", "items": {"type": "array", "items": record}},
        {"type": "array", "prefixItems": [leaf]},
        {"type": "object", "additionalProperties": leaf},
        {"type": ["object", "string"], "properties": {"b": record}},
        {"anyOf": [leaf, {"type": "null"}]},
        {"allOf": [record, {"properties": {"b": {}}}]},
    ]
    definitions = {"$defs": {"Level": {"type": "integer", "enum": [731]}}}
    prompts = [shown(side(template), {"a": place}, **definitions) for place in places]
    prompts.append(shown(side(template), {}, anyOf=[record, TARGET], **definitions))
    for prompt in prompts:
        assert all(word in prompt for word in words), prompt


def test_any_walk_through_an_object_with_free_keys_is_json(side):
    side = side("gemma4")
    rng = random.Random(0)
    tools = function({"a": {"type": "object", "additionalProperties": {"type": "integer"}}}, required=["a"])
    chat = chat_of(ASK, tools=tools, tool_choice="required", parallel_tool_calls=False)
    awkward = side.tokens('{ [ 1 \x1c ] " , } ::: <|"|>')
    maps = []
    for _ in range(100):
        reply = side.reply(chat)
        constraint = side.constraint(reply)
        tokens = []
        while not constraint.finished:
            bits = allowed(constraint)
            tokens.append(int(rng.choice([token for token in awkward if bits[token]] or bits.nonzero()[0])))
            constraint.accept(tokens[-1])
        ((_, arguments),) = calls_in(play(reply, tokens))
        maps.append(arguments["a"])
    assert all(isinstance(value, int) for each in maps for value in each.values())
    assert any(":" in key and "{" in key for each in maps for key in each)


def malformed_schema(rng, depth=0):
    if depth > 3 or rng.random() < 0.3:
        return rng.choice(
            [None, True, 5, "object", "array", "null", "#", "#/properties/a", "#a", [], ["string", 5], {}]
        )
    if rng.random() < 0.2:
        return [malformed_schema(rng, depth + 1) for _ in range(2)]
    keywords = [*UNPLAIN_KEYWORDS, "allOf", "$ref", "$id", "$anchor", "type", "enum", "const", "default", "a"]
    keywords += ["properties", "items", "required", "description", "nullable"]
    return {keyword: malformed_schema(rng, depth + 1) for keyword in rng.sample(keywords, 4)}


@pytest.mark.parametrize("template", ["gemma4_v2", "gemma4_v10", "gptoss"])
def test_no_schema_is_too_malformed_to_show(side, template):
    rng = random.Random(0)
    for _ in range(500):
        schema = malformed_schema(rng)
        assert "harbour" in shown(side(template), {"a": schema, "b": TARGET}), schema
