"""What the server's own metrics say during a level."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from transom_server.bench.target import Target

_POLL_SECONDS = 0.25
_USAGE = "vllm:kv_cache_usage_perc"  # which Transom exports too
_PREEMPTIONS = ("transom_preemptions_total", "vllm:num_preemptions_total")
_STALLS = "transom_admission_stalls_total"
_USED = "transom_kv_used_bytes"


@dataclass
class ServerView:
    """None where the server does not say."""

    peak_cache_usage: float | None = None
    peak_cache_bytes: int | None = None
    preemptions: int | None = None
    admission_stalls: dict[str, int] = field(default_factory=dict)


async def _scrape(target: Target) -> dict[str, float]:
    lines = (await target.get("/metrics") or "").splitlines()
    wanted = "\n".join(line for line in lines if line.startswith((_USAGE, *_PREEMPTIONS, _STALLS, _USED)))
    with contextlib.suppress(ValueError):
        samples = (sample for family in text_string_to_metric_families(wanted) for sample in family.samples)
        return {sample.labels.get("lacking", sample.name): sample.value for sample in samples}
    return {}


@contextlib.asynccontextmanager
async def watching(target: Target) -> AsyncIterator[ServerView]:
    """The view is filled in when the block ends."""
    view = ServerView()
    scrapes = [await _scrape(target)]

    async def poll() -> None:
        while scrapes[0]:
            await asyncio.sleep(_POLL_SECONDS)
            scrapes.append(await _scrape(target))

    polling = asyncio.create_task(poll())
    try:
        yield view
    finally:
        polling.cancel()
    first = scrapes[0]
    last = await _scrape(target)
    growth = {name: int(last[name] - first[name]) for name in first.keys() & last.keys()}
    view.peak_cache_usage = max((scrape[_USAGE] for scrape in scrapes if _USAGE in scrape), default=None)
    view.peak_cache_bytes = max((int(scrape[_USED]) for scrape in scrapes if _USED in scrape), default=None)
    view.preemptions = next((growth[name] for name in _PREEMPTIONS if name in growth), None)
    view.admission_stalls = {name: growth[name] for name in ("cache", "slots", "compute") if name in growth}
