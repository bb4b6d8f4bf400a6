"""The line that a busy server logs every ten seconds."""

import asyncio
import logging
import time
from typing import NamedTuple

from transom_server.metrics import total_of
from transom_server.service import Service

logger = logging.getLogger(__name__)

PERIOD_SECONDS = 10.0


class _Totals(NamedTuple):
    at: float
    prompt_tokens: int
    output_tokens: float
    preemptions: int


async def log_throughput(service: Service) -> None:
    """Runs until it is cancelled."""
    engine = service.engine
    capacity = service.info.capacity
    now = _read_totals(service)
    while True:
        await asyncio.sleep(PERIOD_SECONDS)
        before = now
        now = _read_totals(service)
        prompt_tokens = now.prompt_tokens - before.prompt_tokens
        output_tokens = now.output_tokens - before.output_tokens
        if not (prompt_tokens or output_tokens or engine.stats.running or engine.waiting):
            continue
        used_pages = sum(engine.stats.used_pages.values())
        fields = {
            "prompt_tokens_per_second": round(prompt_tokens / (now.at - before.at), 1),
            "output_tokens_per_second": round(output_tokens / (now.at - before.at), 1),
            "running": engine.stats.running,
            "waiting": engine.waiting,
            "preemptions": now.preemptions - before.preemptions,
            "cache_usage": round(used_pages / capacity.pages, 4),
            "cache_used_bytes": used_pages * capacity.layout.page_bytes,
        }
        logger.info("throughput", extra={"fields": fields})


def _read_totals(service: Service) -> _Totals:
    stats = service.engine.stats
    return _Totals(
        at=time.monotonic(),
        prompt_tokens=stats.computed_prompt_tokens,
        output_tokens=total_of(service.metrics.generated_tokens),
        preemptions=stats.preemptions,
    )
