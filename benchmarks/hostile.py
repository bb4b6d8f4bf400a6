"""Pushes every limit of a server of its own at once, beside a healthy stream. It reports memory and the longest gap.

The model has Gemma 3 270M's shape and tokenizer, random weights, and a thin tower that takes images at the real size.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import multiprocessing
import random
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
from attacks import Attack, attacks
from servers import TRANSOM, Running, running

from transom.frontend.tokenizer.loading import load_vocabulary
from transom.loading.checkpoint import built_in_shapes
from transom.system.host import raise_open_file_limit

_TOWER = {
    "image_size": 896,
    "patch_size": 14,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "vision_use_head": False,
}
_TEMPLATE = """{% for message in messages %}<start_of_turn>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{{- part.text or '<start_of_image>' }}{% endfor %}{% endif %}<end_of_turn>
{% endfor %}<start_of_turn>model
"""
_PAUSE_SECONDS = 1  # between a client's tries, as `Retry-After` asks
_SENT_AT_ONCE = 1 << 18


def write_model(gguf: Path, folder: Path) -> None:
    vocabulary = load_vocabulary(gguf)
    assert vocabulary
    vocabulary.tokenizer.add_special_tokens(["<start_of_image>", "<image_soft_token>", "<end_of_image>"])
    vocabulary.tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "gemma3",
        "text_config": built_in_shapes()["gemma-3-270m"] | {"vocab_size": 262_208},
        "vision_config": _TOWER,
        "image_token_index": vocabulary.tokenizer.token_to_id("<image_soft_token>"),
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(vocabulary.named_tokens | {"chat_template": _TEMPLATE}))


async def _try_once(port: int, attack: Attack) -> str:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def send() -> None:
        with contextlib.suppress(OSError):
            for start in range(0, len(attack.sent), _SENT_AT_ONCE):
                writer.write(attack.sent[start : start + _SENT_AT_ONCE])
                await writer.drain()

    sending = asyncio.create_task(send())
    try:
        async with asyncio.timeout(attack.patience):
            status = (await reader.readline())[9:12].decode()
            with contextlib.suppress(OSError):
                while await reader.read(_SENT_AT_ONCE):
                    pass
        return status or "closed"
    except TimeoutError:
        return "gave up"
    except OSError:
        return "closed"
    finally:
        sending.cancel()
        writer.transport.abort()


def attack_for(port: int, seconds: float, pattern: str) -> dict[str, Counter[str]]:
    """Return each attack's answers. It runs in a process of its own, so that it never delays the stream's reader."""
    raise_open_file_limit()
    chosen = [attack for attack in attacks() if re.search(pattern, attack.name)]
    answers: dict[str, Counter[str]] = {attack.name: Counter() for attack in chosen}

    async def client(attack: Attack) -> None:
        while True:
            await asyncio.sleep(random.uniform(0, 2 * _PAUSE_SECONDS))
            answers[attack.name][await _try_once(port, attack)] += 1

    async def everyone() -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.gather(*(client(attack) for attack in chosen for _ in range(attack.clients)))

    asyncio.run(everyone())
    return answers


def memory_bytes(server: Running) -> int:
    """A job's fork shares most of its pages with its worker, so only its own count."""
    lasting = [server.process, *server.process.children()]
    total = 0
    for process in [server.process, *server.process.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss if process in lasting else process.memory_full_info().uss
    return total


class Stream(threading.Thread):
    """Reads one endless reply, and notes when each token comes."""

    def __init__(self, url: str) -> None:
        super().__init__(daemon=True)
        self.arrivals: list[float] = []
        self._url = url

    def run(self) -> None:
        body = {"prompt": "Once", "stream": True, "ignore_eos": True, "max_tokens": 32_000, "top_k": 64}
        with (
            contextlib.suppress(httpx.HTTPError),
            httpx.stream("POST", f"{self._url}/v1/completions", json=body, timeout=60, trust_env=False) as response,
        ):
            for line in response.iter_lines():
                if '"choices"' in line:
                    self.arrivals.append(time.monotonic())


def warm(server: Running) -> None:
    """Fill the cache, and index the vocabulary for grammars."""
    with httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client:
        client.post("/v1/completions", json={"prompt": "a", "structured_outputs": {"choice": ["a"]}})
        while not server.cache_is_full():
            client.post("/v1/completions", json={"prompt": random.choices(range(999), k=2000), "max_tokens": 1})


def measure(server: Running, stream: Stream, at_rest: int, seconds: float, pattern: str) -> None:
    peak = at_rest
    stream.arrivals = [time.monotonic()]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        attacking = pool.submit(attack_for, urlsplit(server.url).port or 0, seconds, pattern)
        while not attacking.done():
            peak = max(peak, memory_bytes(server))
            time.sleep(0.05)
    gap = max(later - earlier for earlier, later in itertools.pairwise([*stream.arrivals, time.monotonic()]))
    for name, answers in attacking.result().items():
        print(f"{name:<34}{', '.join(f'{count} x {answer}' for answer, count in answers.most_common())}")
    time.sleep(2)
    print(f"Memory: {at_rest >> 20:,} MiB at rest with a full cache, and {(peak - at_rest) >> 20:,} MiB more at most.")
    print(f"The stream: {len(stream.arrivals):,} tokens, longest gap {gap:.2f} s, still running: {stream.is_alive()}.")
    print(f"Requests hold {server.metric('transom_request_held_bytes') / 2**20:.1f} MiB afterwards.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="a Gemma 3 file, for its tokenizer")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--only", nargs="+", default=[""], help="for each pattern in turn, the attacks that it names")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(arguments.gguf, Path(folder))
        with running([*TRANSOM, folder, "--load-format", "dummy", "--kv-cache-memory-bytes", "256MiB"]) as server:
            warm(server)
            at_rest = memory_bytes(server)
            stream = Stream(server.url)
            stream.start()
            for pattern in arguments.only:
                measure(server, stream, at_rest, arguments.seconds, pattern)


if __name__ == "__main__":
    main()
