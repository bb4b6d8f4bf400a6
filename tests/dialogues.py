"""Tiny checkpoints for each format of tool calls, and generators of values, schemas and tokens."""

import dataclasses
import functools
import itertools
import json
import math
import os
import string
from pathlib import Path

import numpy as np
import pytest
from tokenizers import AddedToken

import tiny
from transom import SamplingParams
from transom.description.devices import CPU
from transom.engine.constraints.constraints import Constraints
from transom.frontend.chat import Chat, checked_effort
from transom.frontend.claims import Claim
from transom.frontend.conversation.chat_completions import read_messages, read_toolbox
from transom.frontend.output import joined
from transom.frontend.prompts import PromptEncoder
from transom.frontend.requests import RequestBuilder
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom.protocol.events import Event
from transom.protocol.status import EngineInfo
from transom.sizing.capacity import empty_capacity, filled_capacity

GEMMA4 = ["gemma4", *(f"gemma4_v{revision}" for revision in range(2, 11))]
REAL = "gemma4_v10, real tokenizer"
FORMATS = ["gemma4_v5", REAL, "gptoss", "gemma3"]
MARKERS = [
    *("<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    *("<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>", "<|return|>", "[TOOL_CALLS]"),
]
AWKWARD = [
    *MARKERS[7:10],
    *("<|end|>", "<|message|>", "</tool_call>", "<b>a &amp; b</b>", "é", "日本", "🙂", "\n", "\t", " ", "\x01"),
    *('"', "\\", "\\n", "{", "}", "[", ",", ":", "'", "true", "the", "ing", "call:"),
]


def chat_of(messages, *, tools=(), tool_choice="auto", parallel_tool_calls=True, reasoning_effort=None, **fields):
    """From the shapes of chat completions."""
    return Chat(
        messages=read_messages(messages),
        toolbox=read_toolbox(tools, tool_choice, parallel=parallel_tool_calls),
        reasoning_effort=checked_effort(reasoning_effort, "reasoning_effort"),
        **fields,
    )


def tool(name, strict=False, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def user(content):
    return {"role": "user", "content": content}


def calling(*calls, **fields):
    """An assistant's message. Each call is a name and its arguments, and its id is its position."""
    entries = [
        {"id": str(index), "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": entries, **fields}


def result(content, index=0):
    return {"role": "tool", "tool_call_id": str(index), "content": content}


def save_marked(folder):
    """A tiny Llama whose tokenizer has every format's markers."""
    tokenizer = tiny.tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    tiny.tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class TextSide:
    """All that comes before and after the engine, for one template."""

    def __init__(self, folder, template, vocabulary_path=None):
        """`template` is a real one's name, or Jinja."""
        path = folder / "template.jinja"
        path.write_text(template if "{" in template else tiny.real_template(template))
        options = EngineOptions(chat_template=path, kv_cache_memory_bytes="8MiB")
        checkpoint = open_checkpoint(str(folder), options)
        self.checkpoint = dataclasses.replace(checkpoint, path=vocabulary_path or checkpoint.path)
        self.encoder = PromptEncoder(self.checkpoint, options)
        self.tokenizer = self.encoder.tokenizer
        capacity = filled_capacity(empty_capacity(checkpoint.spec, options, CPU), options.kv_cache_memory_bytes)
        self.info = EngineInfo(capacity, self.tokenizer.size, 0)
        self.requests = RequestBuilder(self.checkpoint, self.encoder, self.info)
        self._constraints = Constraints(self.encoder.spellings, self.tokenizer.size)

    def prompt(self, chat):
        return self.tokenizer.decode(self.encoder.encode(chat).token_ids)

    def reply(self, chat, **params):
        params, claim = SamplingParams(**params), Claim()
        prompt = self.requests.checked(self.encoder.encode(chat), params, claim)
        return self.requests.replies([prompt], params, claim)[0]

    def tokens(self, text):
        return self.tokenizer.encode(text, add_bos=False)[0]

    def constraint(self, reply):
        """On its own, outside any step, so it never runs out of budget."""
        self._constraints.add(reply.request)
        try:
            while not list(self._constraints.begin_step(idle=True)):
                pass
            self._constraints.start(reply.request)
            constraint = self._constraints.of(reply.request)
        finally:
            self._constraints.remove(reply.request.id)
        constraint._budget._left = math.inf
        return constraint

    def recut(self, tokens, rng):
        """The same text, with some tokens spelled out in bytes."""
        return [
            piece
            for token in tokens
            for piece in (
                [token]
                if token in self.tokenizer.marker_ids or rng.random() < 0.7
                else [self.tokenizer.token_id(f"<0x{byte:02X}>") for byte in self.tokenizer.token_bytes(token)]
            )
        ]

    def wander(self, reply, rng, limit=400):
        """Tokens drawn from what the grammar allows, leaning to those that close something."""
        constraint, tokens = self.constraint(reply), []
        closers = [*self.tokenizer.marker_ids, *self.tokens('"]},')]
        while not constraint.finished and len(tokens) < limit:
            bits = allowed(constraint)
            closing = [token for token in closers if bits[token]]
            tokens.append(int(rng.choice(closing if closing and rng.random() < 0.4 else np.flatnonzero(bits))))
            constraint.accept(tokens[-1])
        return play(reply, tokens, "stop" if constraint.finished else "length")


def sides(folder):
    """A function from a template, or `REAL`, to its `TextSide`."""
    save_marked(folder)

    @functools.cache
    def make(template):
        if template != REAL:
            return TextSide(folder, template)
        if not (path := os.environ.get("TRANSOM_TEST_GEMMA4_VOCAB")):
            pytest.skip("set TRANSOM_TEST_GEMMA4_VOCAB to a GGUF file with Gemma 4's tokenizer")
        return TextSide(folder, "gemma4_v10", Path(path))

    return make


def written_by_the_template(side, chat, message):
    """The tokens with which a model would answer `chat` with `message`."""
    prompt = side.encoder.encode(chat).token_ids
    messages = chat.messages + read_messages([message])
    whole = side.encoder.encode(dataclasses.replace(chat, messages=messages, add_generation_prompt=False)).token_ids
    assert whole[: len(prompt)] == prompt
    rest = whole[len(prompt) :]
    end = next(index for index, token in enumerate(rest) if token in side.encoder.stop_ids)
    return [*rest[:end], tiny.IDS["<eos>"]]


def allowed(constraint):
    """A flag for each token that may come next."""
    if not constraint.masks:
        constraint.compute_mask()
    return np.unpackbits(constraint.masks[0].view(np.uint8), bitorder="little")


def follow(constraint, tokens):
    """Give it tokens for as long as it allows them, and return how many it took."""
    for count, token in enumerate(tokens):
        if constraint.finished:
            return count + (token == tiny.IDS["<eos>"])
        if not allowed(constraint)[token]:
            return count
        constraint.accept(token)
    return len(tokens)


def play(reply, tokens, last="stop"):
    pieces = []
    for index, token in enumerate(tokens):
        pieces.append(reply.add(Event(0, token, finish_reason=last if index == len(tokens) - 1 else None)))
        if pieces[-1].finish_reason:
            break
    return joined(pieces)


def calls_in(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


def random_text(rng, but=()):
    return "".join(rng.choices([piece for piece in AWKWARD if piece not in but], k=rng.randint(0, 6)))


def random_key(rng):
    if rng.random() < 0.3:
        return "".join(rng.choices(string.ascii_letters + "_- é", k=4))
    return "".join(rng.choices([*AWKWARD, *":{}]", "og", "/users/", "{id}", "1", "None"], k=rng.randint(0, 4)))


def random_object(rng, depth=0):
    return {random_key(rng): _random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))}


def _random_value(rng, depth):
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind < 2:
        return random_text(rng)
    if kind < 4:
        return rng.choice([True, False, None, 0, -17, 10**20, 2.5, -0.125, 1e-7, 1e300])
    return random_object(rng, depth) if kind == 4 else [_random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]


def random_schema(rng, size=3):
    """Of an object. Every part is bounded or can end at once, so that replies are short."""
    definitions, numbers = {}, itertools.count()

    def leaf():
        low = rng.randint(-20, 20)
        return rng.choice(
            [
                {"type": "string", "maxLength": rng.randint(0, 12)},
                {"type": "string", "minLength": 2, "maxLength": 5, "description": "A word."},
                {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{1,3}$"},
                {"type": "string", "format": "ipv4"},
                {"enum": ["red", "green", 'é "🙂"', "日本\n"]},
                {"enum": ["a", 1, None, ""]},
                {"const": "𝔘"},
                {"type": "integer", "minimum": low, "maximum": low + rng.randint(0, 300)},
                {"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0, "maximum": 90},
                {"type": "number", "enum": [0.5, -2.25, 1]},
                {"type": ["boolean", "null"]},
            ]
        )

    def record(depth):
        names = rng.sample(
            ["name", "name_2", "Age", "is ok", "a:b", "ключ", "type", "/{id}", "a:1,b"], rng.randint(1, size)
        )
        required = [name for name in names if rng.random() < 0.7]
        properties = {name: value(depth + 1) for name in names}
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    def value(depth):
        kind = rng.randrange(8) if depth < 3 else None
        if kind == 0:
            return record(depth)
        if kind == 1:
            return {"type": "array", "items": value(depth + 1), "minItems": rng.randint(0, 1), "maxItems": 2}
        if kind == 2:
            return {"anyOf": [value(depth + 1), value(depth + 1)]}
        if kind == 3:
            name = f"D{next(numbers)}"
            definitions[name] = value(depth + 1)
            return {"$ref": f"#/$defs/{name}"}
        return leaf()

    return record(0) | {"$defs": definitions}
