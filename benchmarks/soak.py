"""Overloads a server of its own with good, bad and abandoned requests, then checks that nothing leaked."""

import argparse
import asyncio
import io
import json
import random
import sys
import time
from collections import Counter
from typing import Any

import aiohttp
from servers import TRANSOM, Running, running
from workloads import PROSE

_CLIENTS = 24
_MEMORY_GROWTH_ALLOWED = 0.05
_BAD_BODIES = [
    b'{"prompt": [-1]}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": "a", "n": 100000}',
    b'{"prompt": ',
    b'{"prompt": ' + b"[" * 1000,
    b'{"prompt": "' + b"word " * 1_000_000 + b'"}',
]
_JSON = {"Content-Type": "application/json"}


class Soak:
    def __init__(self, server: Running, session: aiohttp.ClientSession, seed: int) -> None:
        self.server = server
        self.session = session
        self.random = random.Random(seed)
        self.statuses: Counter[int | str] = Counter()
        self.documents = [self.text(2500) for _ in range(3)]
        self.solo_answers: dict[str, str] = {}
        self.wrong_answers = 0

    def text(self, most: int) -> str:
        start = self.random.randrange(len(PROSE) - most)
        return PROSE[start : start + self.random.randint(most // 4, most)]

    def body(self, **fields: Any) -> dict[str, Any]:
        return {"max_tokens": self.random.randint(1, 48), "top_k": 64, "seed": 0} | fields

    async def post(self, path: str, body: bytes | dict[str, Any]) -> bytes | None:
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        async with self.session.post(path, data=io.BytesIO(data), headers=_JSON) as response:
            answer = await response.read()
        self.statuses[response.status] += 1
        if response.status == 429:
            await asyncio.sleep(float(response.headers["Retry-After"]))
        return answer if response.status == 200 else None

    async def known_question(self, prompt: str | None = None) -> None:
        prompt = prompt or self.random.choice(list(self.solo_answers))
        if answer := await self.post("/v1/completions", self.body(prompt=prompt, max_tokens=24)):
            text = json.loads(answer)["choices"][0]["text"]
            self.wrong_answers += self.solo_answers.setdefault(prompt, text) != text

    async def conversation(self) -> None:
        messages = []
        for _ in range(3):
            messages.append({"role": "user", "content": self.text(300)})
            if not (answer := await self.post("/v1/chat/completions", self.body(messages=messages))):
                return
            messages.append(json.loads(answer)["choices"][0]["message"])

    async def streamed_question(self) -> None:
        prompt = self.random.choice(self.documents) + self.text(100)
        extra: Any = self.random.choice(
            [{}, {"n": 3}, {"logprobs": 3}, {"stop": " the"}, {"cache_salt": self.text(40)}]
        )
        await self.post("/v1/completions", self.body(prompt=prompt, stream=True, **extra))

    async def bad_request(self) -> None:
        await self.post("/v1/completions", self.random.choice(_BAD_BODIES))

    async def hang_up(self) -> None:
        """Send a request, read none of the reply, and leave."""
        fields = {
            "prompt": self.text(1500),
            "stream": self.random.random() < 0.5,
            "max_tokens": 500,
            "ignore_eos": True,
        }
        body = json.dumps(self.body(**fields))
        _, writer = await asyncio.open_connection("127.0.0.1", int(self.server.url.rpartition(":")[2]))
        head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        await asyncio.sleep(self.random.choice([0, 0.05, 1, 5]))
        writer.close()
        self.statuses["hung up"] += 1

    async def client(self, deadline: float) -> None:
        actions = [self.known_question, self.conversation, self.streamed_question, self.bad_request, self.hang_up]
        while time.monotonic() < deadline:
            await self.random.choice(actions)()


async def soak(server: Running, seconds: float, seed: int) -> dict[str, bool]:
    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(total=300)) as session:
        run = Soak(server, session, seed)
        for document in run.documents:
            await run.known_question(document + run.text(100))
            await run.known_question(run.text(600))
        deadline = time.monotonic() + seconds
        clients = asyncio.gather(*(run.client(deadline) for _ in range(_CLIENTS)))
        memory: list[int] = []
        while not (await asyncio.wait([clients], timeout=seconds / 100))[0]:
            full = await asyncio.to_thread(server.cache_is_full)
            if memory or full:
                memory.append(server.resident_bytes() >> 20)
        clients.result()
    await asyncio.sleep(2)  # the last hang-ups reach the engine

    quarter = max(1, len(memory) // 4)
    peaks = [max(memory[start : start + quarter]) for start in range(0, len(memory), quarter)]
    totals = {name: server.metric(f"transom_{name}_total") for name in ("requests", "preemptions", "cached_tokens")}
    print(
        f"sent {run.statuses.total()}: {dict(run.statuses)}\ncounted {totals}\npeak MiB by quarter, once full: {peaks}"
    )
    return {
        "only expected statuses": set(run.statuses) <= {200, 400, 429, "hung up"},
        "answers equal their solo ones": not run.wrong_answers,
        "counters add up to the requests sent": totals["requests"] == run.statuses.total(),
        "no page is in use": not server.metric("transom_kv_used_bytes"),
        "memory is flat since the cache filled": bool(peaks) and max(peaks) <= peaks[0] * (1 + _MEMORY_GROWTH_ALLOWED),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `transom serve`.")
    parser.add_argument("--seconds", type=float, default=1200)
    parser.add_argument("--seed", type=int, default=0)
    arguments, serve_arguments = parser.parse_known_args()
    with running(
        [*TRANSOM, "--kv-cache-memory-bytes", "48MiB", "--max-num-queued-reqs", "12", *serve_arguments]
    ) as server:
        checks = asyncio.run(soak(server, arguments.seconds, arguments.seed))
    for name, passed in checks.items():
        print(f"{'ok    ' if passed else 'FAILED'} {name}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
