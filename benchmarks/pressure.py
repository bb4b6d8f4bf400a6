"""Measures Transom alone where it is pressed: a full cache, a very long prompt, a huge body, and overload."""

import argparse
import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable

import httpx
from servers import TRANSOM, Running, running
from workloads import Client, chat_mix, connected, follow_up, prose_tokens

from transom_server.bench.target import Measurement


async def full_cache(server: Running, client: Client) -> str:
    while not server.cache_is_full():
        await client.timed([(client.prompt(500), 1)])
    once = int(server.metric("transom_prompt_tokens_total"))
    await client.timed([(client.prompt(500), 1) for _ in range(once // 500 + 1)])
    return f"follow-up after the cache filled twice: {await follow_up(client):.1f} answers/s"


async def beside_a_stream(client: Client, disturbance: Awaitable[None]) -> float:
    """The stream's longest gap."""
    sample = Measurement(time.perf_counter())
    stream = asyncio.create_task(client.target.send({"prompt": client.prompt(100), "max_tokens": 30_000}, sample))
    await asyncio.sleep(1)
    await disturbance
    await asyncio.sleep(0.5)
    stream.cancel()
    return max(later - earlier for earlier, later in itertools.pairwise(sample.arrivals))


async def long_prefill(_server: Running, client: Client) -> str:
    seconds = []

    async def disturb() -> None:
        long = asyncio.create_task(client.timed([(client.prompt(32_000), 1)]))
        await asyncio.sleep(10)
        seconds.extend([await client.timed([(client.prompt(100), 1)]), await long])

    gap = await beside_a_stream(client, disturb())
    return (
        f"during a 32,000-token prefill of {seconds[1]:.0f} s: a stream's longest gap {gap:.2f} s, "
        f"a 100-token request's first token {seconds[0]:.2f} s"
    )


async def huge_bodies(server: Running, client: Client) -> str:
    bodies = [b'{"prompt": "%s"}' % (b"some words " * n) for n in (100_000, 800_000)]
    bodies.append(b'{"prompt": [%s1]}' % (b"12345," * 1_400_000))

    async def disturb() -> None:
        for body in bodies:
            headers = {"Content-Type": "application/json"}
            answer = await asyncio.to_thread(
                httpx.post, f"{server.url}/v1/completions", content=body, headers=headers, timeout=60
            )
            assert answer.status_code == 400

    started = time.perf_counter()
    gap = await beside_a_stream(client, disturb())
    seconds = time.perf_counter() - started - 1.5
    return f"three over-long bodies of 1 to 9 MB, refused in {seconds:.1f} s: a stream's longest gap {gap:.2f} s"


async def overload(server: Running, client: Client) -> str:
    rates = {}
    for streams in (4, 40):
        client.random.seed(0)
        rates[streams] = round(await chat_mix(client, 40, streams), 1)
    return (
        f"chat mix in a cache for 4, by streams: {rates}, {server.metric('transom_preemptions_total'):.0f} preemptions"
    )


async def nothing_to_reuse(_server: Running, client: Client) -> str:
    return f"chat mix: {await chat_mix(client):.1f} output tokens/s"


SCENARIOS: dict[str, tuple[Callable[[Running, Client], Awaitable[str]], list[str]]] = {
    "full-cache": (full_cache, ["--kv-cache-memory-bytes", "256MiB"]),
    "long-prefill": (long_prefill, []),
    "huge-bodies": (huge_bodies, []),
    "overload": (overload, ["--kv-cache-memory-bytes", "40MiB"]),
    "reuse-on": (nothing_to_reuse, []),
    "reuse-off": (nothing_to_reuse, ["--no-enable-prefix-caching"]),
}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="Gemma 3 270M; the cache sizes suit it")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    arguments = parser.parse_args()
    prose_ids = prose_tokens(arguments.model)
    for name in arguments.scenarios:
        scenario, flags = SCENARIOS[name]
        with running([*TRANSOM, arguments.model, *flags]) as server:
            async with connected(server.url, prose_ids) as client:
                print(f"{name}: {await scenario(server, client)}", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
