"""What is sent. A workload is an endless supply of sessions, and a session sends its requests one after another."""

import functools
import random
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from transom.errors import TransomError
from transom_server.bench.target import Body, Measurement, Target
from transom_server.options import BenchOptions

Send: TypeAlias = Callable[[Body], Awaitable[Measurement]]
Session: TypeAlias = Callable[[Send], Awaitable[object]]

_QUESTION_TOKENS = 40
_WORDS = """
    the of and to in is that it was for on are as with they at be this from have or by one had not but what all were
    when we there can an your which their said if do will each about how up out them then she many some so these would
    other into has more her two like him see time could no make than first been its who now people my made over did
    down only way find use may water long little very after words called just where most know get through back much
    before go good new write our used me man too any day same right look think also around another came come work three
"""


@dataclass(frozen=True)
class Writer:
    """Writes prompts of about a given number of tokens: common words, or token ids for a server with no tokenizer."""

    words_per_token: float | None

    def write(self, rng: random.Random, tokens: int) -> Any:
        if self.words_per_token is None:
            return rng.choices(range(10, 250), k=tokens)
        return "".join(
            f" {word}" for word in rng.choices(_WORDS.split(), k=max(1, round(tokens * self.words_per_token)))
        )


async def calibrate(target: Target, chat: bool) -> Writer:
    """Learn the server's tokens per word from its own usage. This also warms it up."""
    rng = random.Random(0)
    samples = []
    for words in (4, 24):
        text = Writer(1).write(rng, words)
        body = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        samples.append(await target.send(body | {"max_tokens": 1}))
    failed = next((sample for sample in samples if sample.failure), None)
    if failed is None:
        return Writer(20 / max(1, samples[1].prompt_tokens - samples[0].prompt_tokens))
    if not chat and not (await target.send({"prompt": Writer(None).write(rng, 4), "max_tokens": 1})).failure:
        return Writer(None)
    raise TransomError(f"A trial request to {target.url} failed ({failed.failure}): {failed.detail[:300]!r}")


def single(body: Body) -> Session:
    return lambda send: send(body)


def sessions(options: BenchOptions, writer: Writer, own_prompts: list[Body], rng: random.Random) -> Iterator[Session]:
    """Give each level its own `rng`, and no two levels share a prefix."""
    reply = {"max_tokens": options.output_len}
    if own_prompts:
        while True:  # a new tag for each pass, so that only prefixes shared within the file are hits
            tag = f"[{rng.getrandbits(32):08x}] "
            for body in own_prompts:
                length = {} if "max_completion_tokens" in body else reply
                yield single(length | _tagged(body, tag))
    document = writer.write(rng, options.input_len)
    while True:
        if options.workload == "chat":
            yield functools.partial(_chat, [writer.write(rng, options.input_len) for _ in range(options.turns)], reply)
        elif options.workload == "document":
            yield single(reply | {"prompt": document + writer.write(rng, _QUESTION_TOKENS)})
        else:
            yield single(reply | {"prompt": writer.write(rng, options.input_len)})


def _tagged(body: Body, tag: str) -> Body:
    if "prompt" in body:
        return body | {"prompt": tag + body["prompt"]}
    first, *rest = body["messages"]
    content = first["content"]
    tagged = tag + content if isinstance(content, str) else [{"type": "text", "text": tag}, *content]
    return body | {"messages": [first | {"content": tagged}, *rest]}


async def _chat(turns: list[str], fields: Body, send: Send) -> None:
    messages: list[Body] = []
    for turn in turns:
        messages = [*messages, {"role": "user", "content": turn}]
        sample = await send(fields | {"messages": messages})
        if sample.failure:
            return
        messages = [*messages, {"role": "assistant", "content": sample.text}]
