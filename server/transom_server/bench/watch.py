"""What the server's own metrics say during a level."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from transom_server.bench.target import Target

_POLL_SECONDS = 0.25
_USAGE = "vllm:kv_cache_usage_perc"  # which Transom exports too
_PREEMPTIONS = ("transom_preemptions_total", "vllm:num_preemptions_total")
_STALLS = "transom_admission_stalls_total"
_USED = "transom_kv_used_bytes"
_LAYERS = "transom_kv_layer_bytes"
_DEVICE = "transom_device_memory_bytes"
_RESIDENT = {
    "process_resident_memory_bytes": "http",
    **{
        f"transom_{process}_process_resident_memory_bytes": process
        for process in ("engine", "worker", "large_grammar_worker", "image_worker")
    },
}
_BY_PROCESS = "resident by process"
_ALL_RESIDENT = "resident"
_WANTED = (_USAGE, *_PREEMPTIONS, _STALLS, _USED, _LAYERS, _DEVICE, *_RESIDENT)

_Key = tuple[str, str]  # a metric's name, and the value of the one label that matters, if any
_Scrape = dict[_Key, float]


@dataclass
class ServerView:
    """None where the server does not say."""

    peak_cache_usage: float | None = None
    peak_cache_bytes: int | None = None
    peak_cache_bytes_by_kind: dict[str, int] = field(default_factory=dict)
    peak_resident_bytes: int | None = None  # of all its processes at one moment
    peak_resident_bytes_by_process: dict[str, int] = field(default_factory=dict)
    peak_device_bytes: int | None = None
    preemptions: int | None = None
    admission_stalls: dict[str, int] = field(default_factory=dict)


async def _scrape(target: Target) -> _Scrape:
    lines = (await target.get("/metrics") or "").splitlines()
    wanted = "\n".join(line for line in lines if line.startswith(_WANTED))
    try:
        samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    except ValueError:
        return {}
    scrape: _Scrape = defaultdict(float)
    for sample in samples:
        if sample.name == _LAYERS:
            scrape[_LAYERS, sample.labels.get("kind", "")] += sample.value
        elif sample.name in _RESIDENT:
            scrape[_BY_PROCESS, _RESIDENT[sample.name]] += sample.value
            scrape[_ALL_RESIDENT, ""] += sample.value
        else:
            scrape[sample.name, sample.labels.get("lacking", "")] = sample.value
    return dict(scrape)


@contextlib.asynccontextmanager
async def watching(target: Target) -> AsyncIterator[ServerView]:
    """The view is filled in when the block ends."""
    view = ServerView()
    first = await _scrape(target)
    peaks = dict(first)

    async def sample() -> _Scrape:
        scrape = await _scrape(target)
        for key, value in scrape.items():
            peaks[key] = max(value, peaks.get(key, value))
        return scrape

    async def poll() -> None:
        while first:
            await asyncio.sleep(_POLL_SECONDS)
            await sample()

    polling = asyncio.create_task(poll())
    try:
        yield view
    finally:
        polling.cancel()
    last = await sample()
    growth = {key: last[key] - first[key] for key in first.keys() & last.keys()}
    view.peak_cache_usage = peaks.get((_USAGE, ""))
    view.peak_cache_bytes = _whole(peaks, _USED)
    view.peak_cache_bytes_by_kind = _by_label(peaks, _LAYERS)
    view.peak_resident_bytes = _whole(peaks, _ALL_RESIDENT)
    view.peak_resident_bytes_by_process = _by_label(peaks, _BY_PROCESS)
    view.peak_device_bytes = _whole(peaks, _DEVICE)
    view.preemptions = next((_whole(growth, name) for name in _PREEMPTIONS if (name, "") in growth), None)
    view.admission_stalls = _by_label(growth, _STALLS)


def _whole(figures: _Scrape, name: str) -> int | None:
    return _by_label(figures, name).get("")


def _by_label(figures: _Scrape, name: str) -> dict[str, int]:
    return {label: int(value) for (metric, label), value in figures.items() if metric == name}
