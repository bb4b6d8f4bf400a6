"""Runs sessions against a target: a fixed number at once, or as Poisson arrivals."""

import asyncio
import random
import time
from collections.abc import Callable, Iterable

from transom_server.bench.target import Body, Measurement, Target
from transom_server.bench.workloads import Session


class Load:
    """One level's samples, and how long they took."""

    def __init__(self, target: Target, on_session_end: Callable[[], object] = lambda: None) -> None:
        self.samples: list[Measurement] = []
        self.seconds = 0.0
        self._target = target
        self._on_session_end = on_session_end
        self._started = time.perf_counter()

    async def with_clients(self, sessions: Iterable[Session], clients: int) -> None:
        queue = iter(sessions)

        async def client() -> None:
            for session in queue:
                await self._run(session)

        await asyncio.gather(*(client() for _ in range(clients)))

    async def with_arrivals(self, sessions: Iterable[Session], per_second: float, rng: random.Random) -> None:
        """Arrivals keep to their schedule however slow the server is."""
        due = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            for session in sessions:
                await asyncio.sleep(due - time.perf_counter())
                group.create_task(self._run(session))
                due += rng.expovariate(per_second)

    async def _run(self, session: Session) -> None:
        await session(self._send)
        self.seconds = time.perf_counter() - self._started
        self._on_session_end()

    async def _send(self, body: Body) -> Measurement:
        self.samples.append(sample := await self._target.send(body))
        return sample
