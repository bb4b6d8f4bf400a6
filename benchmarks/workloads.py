"""The workloads, as streamed completions of token ids from real prose."""

import contextlib
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

from transom.frontend.prompts import PromptEncoder
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom_server.bench.load import Load
from transom_server.bench.target import Target, connect
from transom_server.bench.workloads import single

PROSE = "\n\n".join(dict.fromkeys(topics.values()))  # the Python language reference, which ships with Python
_GEMMA_SAMPLING = {"temperature": 1.0, "top_k": 64, "top_p": 0.95, "min_p": 0.0}


class Client:
    """Sends prompts to one server, and times them. Equal seeds give each server the same prompts."""

    def __init__(self, target: Target, prose_ids: list[int], seed: int) -> None:
        self.random = random.Random(seed)
        self.target = target
        self._bos, *self._prose = prose_ids

    def passage(self, length: int) -> list[int]:
        start = self.random.randrange(len(self._prose) - length)
        return self._prose[start : start + length]

    def prompt(self, length: int) -> list[int]:
        """A random token comes first, so that no two prompts share a prefix."""
        return [self._bos, self.random.randrange(1000, 30_000), *self.passage(length - 2)]

    async def timed(self, jobs: list[tuple[list[int], int]], streams: int = 1, **sampling: float) -> float:
        """Seconds to complete (prompt, reply length) jobs."""
        load = Load(self.target)
        bodies = ({"prompt": prompt, "max_tokens": tokens, **_GEMMA_SAMPLING, **sampling} for prompt, tokens in jobs)
        await load.with_clients(map(single, bodies), streams)
        served = sorted((sample.prompt_tokens, sample.output_tokens) for sample in load.samples)
        if served != sorted((len(prompt), tokens) for prompt, tokens in jobs):
            raise RuntimeError(f"the usage is not what was asked for: {[(s.failure, s.detail) for s in load.samples]}")
        return load.seconds


@contextlib.asynccontextmanager
async def connected(url: str, prose_ids: list[int]) -> AsyncIterator[Client]:
    async with connect(url, {}) as target:
        client = Client(target, prose_ids, seed=1000)
        await client.timed([(client.prompt(64), 16)])  # warm up
        yield client


def prose_tokens(model: str) -> list[int]:
    return PromptEncoder(open_checkpoint(model, EngineOptions()), EngineOptions()).required_tokenizer().encode(PROSE)[0]


async def one_stream(client: Client) -> float:
    return 600 / await client.timed([(client.prompt(100), 200) for _ in range(3)])


async def chat_mix(client: Client, requests: int = 32, streams: int = 16) -> float:
    jobs = [(client.prompt(client.random.randint(200, 900)), client.random.randint(64, 192)) for _ in range(requests)]
    return sum(tokens for _, tokens in jobs) / await client.timed(jobs, streams)


async def long_prompt(client: Client) -> float:
    return 8000 / await client.timed([(client.prompt(8000), 1)])


async def follow_up(client: Client) -> float:
    """A first exchange on a document moves the window past it; then comes a new question, timed to its first token."""
    seconds = []
    for _ in range(3):
        document = client.prompt(3000)
        await client.timed([(document + client.passage(600), 16)])
        seconds.append(await client.timed([(document + client.passage(40), 1)]))
    return len(seconds) / sum(seconds)


async def copy(client: Client) -> float:
    """A passage, then its first tokens again, which a base model takes as a cue to copy the rest. Greedy."""
    prompts = [client.prompt(250) for _ in range(3)]
    return 600 / await client.timed([(prompt + prompt[2:26], 200) for prompt in prompts], temperature=0)


@dataclass(frozen=True)
class Workload:
    """A measurement, and the unit of its figure."""

    unit: str
    run: Callable[[Client], Awaitable[float]]


WORKLOADS = {
    "one-stream": Workload("output tokens/s", one_stream),
    "chat-mix": Workload("output tokens/s", chat_mix),
    "long-prompt": Workload("prompt tokens/s", long_prompt),
    "follow-up": Workload("answers/s", follow_up),
    "copy": Workload("output tokens/s", copy),
}
