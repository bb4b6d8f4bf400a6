"""`transom bench`."""

import asyncio
import dataclasses
import itertools
import json
import math
import random
import secrets
import sys
from pathlib import Path

from tqdm import tqdm

from transom.errors import TransomError
from transom.host import raise_open_file_limit
from transom_server.bench import workloads
from transom_server.bench.level import Level, summarise
from transom_server.bench.limit import Limit, find_limit
from transom_server.bench.load import Load
from transom_server.bench.prompt_file import read_prompts
from transom_server.bench.target import connect
from transom_server.bench.watch import watching
from transom_server.cli.output import Panel, plot, table
from transom_server.options import BenchOptions

_ARRIVAL_SECONDS = 30


def main(url: str, options: BenchOptions) -> None:
    if bool(options.concurrency) + bool(options.request_rate) + options.find_limit > 1:
        raise TransomError("Give only one of --concurrency, --request-rate and --find-limit.")
    if options.prompts and options.workload != "random":
        raise TransomError("Give --prompts or --workload, not both.")
    raise_open_file_limit()
    seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    levels, limit = asyncio.run(_measure(url, options, seed))
    levels.sort(key=_load_of)
    if options.json:
        report = {"seed": seed, "levels": list(map(dataclasses.asdict, levels))}
        print(json.dumps(report | ({"limit": dataclasses.asdict(limit)} if limit else {}), indent=2))
    else:
        print(f"{table(list(map(_row, levels)))}\nSeed {seed}.")
        if limit:
            stopped = f", stopped by {limit.stopped_by}" if limit.stopped_by else " or more"
            print(f"The limit is {limit.concurrency} at once{stopped}: {limit.reason}.")
    if options.plot:
        _plot(options.plot, url, levels)
    if not any(level.completed for level in levels):
        raise TransomError("Every request failed.")


async def _measure(url: str, options: BenchOptions, seed: int) -> tuple[list[Level], Limit | None]:
    own_prompts = read_prompts(Path(options.prompts).expanduser()) if options.prompts else []
    levels: list[Level] = []
    async with connect(url, options.extra_body or {}, options.api_key, options.timeout) as target:
        target.fields.setdefault("model", options.model or await target.first_model())
        chat = options.workload == "chat" or any("messages" in body for body in own_prompts)
        writer = await workloads.calibrate(target, chat)

        async def run_level(clients: int | None, rate: float | None = None) -> Level:
            usual = (
                math.ceil(rate * _ARRIVAL_SECONDS)
                if rate
                else (1 if options.workload == "chat" else 3) * (clients or 1)
            )
            count = max(options.num_prompts or max(4, usual, len(own_prompts)), clients or 1)
            rng = random.Random(f"{seed} {len(levels)}")
            sessions = list(itertools.islice(workloads.sessions(options, writer, own_prompts, rng), count))
            with tqdm(total=count, desc=f"{rate:g} a second" if rate else f"{clients} at once", unit="") as progress:
                async with watching(target) as server:
                    load = Load(target, progress.update)
                    await (
                        load.with_arrivals(sessions, rate, rng) if rate else load.with_clients(sessions, clients or 1)
                    )
            for cause, detail in {sample.failure: sample.detail for sample in load.samples if sample.detail}.items():
                print(f"  {cause}: {detail[:300]!r}", file=sys.stderr)
            levels.append(summarise(load, server, clients, rate))
            return levels[-1]

        if options.find_limit:
            return levels, await find_limit(run_level, options)
        for rate in options.request_rate:
            await run_level(None, rate)
        for clients in () if options.request_rate else options.concurrency or (1, 4, 16):
            await run_level(clients)
    return levels, None


def _load_of(level: Level) -> float:
    return level.request_rate or level.concurrency or 0


def _row(level: Level) -> dict[str, str]:
    def show(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    return {
        "arrivals\na second" if level.request_rate else "\nclients": f"{_load_of(level):g}",
        "\ndone": str(level.completed),
        "output\ntokens/s": f"{level.output_tokens_per_second:.1f}",
        "prompt\ntokens/s": f"{level.prompt_tokens_per_second:.0f}",
        "first token, s\np50 / p99": " / ".join(show(level.ttft_seconds[p], ".2f") for p in ("p50", "p99")),
        "between tokens, s\np50 / p99": " / ".join(show(level.inter_token_seconds[p], ".3f") for p in ("p50", "p99")),
        "prompt\ncached": f"{level.cached_tokens / max(1, level.prompt_tokens):.0%}",
        "peak\ncache": show(level.server.peak_cache_usage, ".1%"),
        "\npreempted": show(level.server.preemptions, "d"),
        "\nfailed": ", ".join(f"{count} {cause}" for cause, count in level.failures.items()) or "0",
    }


def _plot(path: str, url: str, levels: list[Level]) -> None:
    panels = [
        Panel("output tokens a second", {"output": [level.output_tokens_per_second for level in levels]}),
        Panel("seconds to first token", {p: [level.ttft_seconds[p] for level in levels] for p in ("p50", "p99")}),
        Panel(
            "seconds between tokens", {p: [level.inter_token_seconds[p] for level in levels] for p in ("p50", "p99")}
        ),
    ]
    plot(path, url, "arrivals a second" if levels[0].request_rate else "clients", list(map(_load_of, levels)), panels)
