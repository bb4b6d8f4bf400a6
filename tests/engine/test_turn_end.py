"""A reply stops where the chat template ends a turn, whatever the family's own stop tokens."""

import pytest
from tokenizers import AddedToken

import tiny
from dialogues import TextSide, calls_in, chat_of, play, tool, user

ASK = [user("Tide?")]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}END\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ADDED = ["<|im_start|>", "<|im_end|>", "<|end|>", "<|user|>", "<|eot_id|>", "§over§"]


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A Gemma fine-tune that still has `<eos>` for its end."""
    folder = tmp_path_factory.mktemp("tuned")
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ADDED})
    tokenizer.add_tokens([AddedToken("<done>", normalized=False)])
    tiny.tiny_model("gemma3_text", vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def answer(side, written, chat=None, **params):
    """Of a model that would write all this, under an engine that stops only at stop ids."""
    reply = side.reply(chat or chat_of(ASK), **params)
    tokens = side.tokens(written)
    for index, token in enumerate(tokens):
        if token in reply.request.decoding.stop_ids:
            return play(reply, tokens[: index + 1], "stop")
    return play(reply, tokens, "length")


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        *((CHATML.replace("END", end), end) for end in ("<|im_end|>", "<done>", "§over§", "<|not_a_token|>", " [END]")),
        ("smollm2", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("phi3", "<|end|>"),
        ("llama3", "<|eot_id|>"),
        ("mistral_nemo", "<eos>"),
        ("{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}", "<|user|>"),
        ("{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}", "\n\n### user:"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_reply_stops_at_the_templates_end_of_turn(gemma, template, ending):
    output = answer(TextSide(gemma, template), f"High <b> user: now.{ending}\nAnd more.")
    assert (output.text.rstrip(" "), output.finish_reason, output.stop_string) == ("High <b> user: now.", "stop", None)


def test_punctuation_ends_no_turn(gemma):
    side = TextSide(gemma, "{% for m in messages %}({{ m.content }}){% endfor %}")
    assert answer(side, "f(a)(b) is").text == "f(a)(b) is"


@pytest.mark.parametrize("end", ["<|im_end|>", "<|not_a_token|>"])
def test_the_end_of_a_turn_is_as_any_stop_token(gemma, end):
    side = TextSide(gemma, CHATML.replace("END", end))
    assert answer(side, f"a{end}b", ignore_eos=True).finish_reason == "length"
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    output = answer(side, f"{call}{end}b", chat_of(ASK, tools=[tool("f")]))
    assert (output.text, calls_in(output), output.finish_reason) == ("", [("f", {})], "tool_calls")


def test_text_that_ends_a_turn_does_not_cut_a_structured_answer(gemma):
    side = TextSide(gemma, CHATML.replace("END", "[END]"))
    assert answer(side, '"[END]"<eos>', structured_outputs={"json": {"type": "string"}}).text == '"[END]"'
