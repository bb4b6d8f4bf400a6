"""Runs each level of a load test."""

import itertools
import math
import random
import sys
from pathlib import Path

from tqdm import tqdm

from transom_server.bench import workloads
from transom_server.bench.level import Level, summarise
from transom_server.bench.limit import Limit, find_limit
from transom_server.bench.load import Load
from transom_server.bench.prompt_file import read_prompts
from transom_server.bench.target import Body, Target, connect
from transom_server.bench.watch import watching
from transom_server.options import BenchOptions

_DEFAULT_CONCURRENCY = (1, 4, 16)
_ARRIVAL_SECONDS = 30
_PROMPTS_PER_CLIENT = 3
_FEWEST_SESSIONS = 4


async def measure(url: str, options: BenchOptions, seed: int) -> tuple[list[Level], Limit | None]:
    """Each level's figures in the order run, and the limit if one was searched for."""
    own_prompts = read_prompts(Path(options.prompts).expanduser()) if options.prompts else []
    async with connect(url, options.extra_body or {}, options.api_key, options.timeout) as target:
        target.fields.setdefault("model", options.model or await target.first_model())
        chat = options.workload == "chat" or any("messages" in body for body in own_prompts)
        writer = await workloads.calibrate(target, chat)
        sweep = _Sweep(target=target, options=options, writer=writer, own_prompts=own_prompts, seed=seed)
        if options.find_limit:
            return sweep.levels, await find_limit(sweep.with_clients, options)
        if options.request_rate:
            for rate in options.request_rate:
                await sweep.with_arrivals(rate)
        else:
            for clients in options.concurrency or _DEFAULT_CONCURRENCY:
                await sweep.with_clients(clients)
    return sweep.levels, None


class _Sweep:
    """The levels of one run. Each draws prompts of its own."""

    def __init__(
        self, *, target: Target, options: BenchOptions, writer: workloads.Writer, own_prompts: list[Body], seed: int
    ) -> None:
        self.levels: list[Level] = []
        self._target = target
        self._options = options
        self._writer = writer
        self._own_prompts = own_prompts
        self._seed = seed

    async def with_clients(self, clients: int) -> Level:
        each = 1 if self._options.workload == "chat" else _PROMPTS_PER_CLIENT
        count = max(clients, self._session_count(each * clients))
        return await self._run(count, f"{clients} at once", clients=clients, rate=None)

    async def with_arrivals(self, rate: float) -> Level:
        count = self._session_count(math.ceil(rate * _ARRIVAL_SECONDS))
        return await self._run(count, f"{rate:g} a second", clients=None, rate=rate)

    def _session_count(self, usual: int) -> int:
        return self._options.num_prompts or max(_FEWEST_SESSIONS, usual, len(self._own_prompts))

    async def _run(self, count: int, label: str, *, clients: int | None, rate: float | None) -> Level:
        rng = random.Random(f"{self._seed} {len(self.levels)}")
        supply = workloads.sessions(self._options, self._writer, self._own_prompts, rng)
        sessions = list(itertools.islice(supply, count))
        with tqdm(total=count, desc=label, unit="", disable=None) as progress:
            async with watching(self._target) as server:
                load = Load(self._target, progress.update)
                if clients:
                    await load.with_clients(sessions, clients)
                elif rate:
                    await load.with_arrivals(sessions, rate, rng)
        details = {sample.failure: sample.detail for sample in load.samples if sample.detail}
        for cause, detail in details.items():
            print(f"  {cause}: {detail[:300]!r}", file=sys.stderr)
        level = summarise(load, server, clients, rate)
        self.levels.append(level)
        return level
