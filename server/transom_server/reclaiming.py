"""Closes claims once their memory is really free."""

import asyncio
import gc

from transom.frontend.claims import Claim
from transom.system.host import return_freed_memory
from transom_server.engine_client import EngineClient

_GATHERING_SECONDS = 0.1  # for a request's tasks to unwind, and for others to end with it


class Reclaimer:
    """A large request leaves garbage and free heap in both processes. Until that is returned, it still counts."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._ended: list[Claim] = []
        self._task: asyncio.Task[None] | None = None

    def close(self, claim: Claim) -> None:
        if not claim.is_large:
            claim.close()
            return
        self._ended.append(claim)
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._reclaim())

    async def _reclaim(self) -> None:
        while self._ended:
            await asyncio.sleep(_GATHERING_SECONDS)
            claims = self._ended
            self._ended = []
            self._engine.return_freed_memory()
            gc.collect()  # an error's traceback holds its request in a cycle
            await asyncio.to_thread(return_freed_memory)
            for claim in claims:
                claim.close()
