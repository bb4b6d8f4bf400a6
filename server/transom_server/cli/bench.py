"""`transom bench`."""

import asyncio
import dataclasses
import json
import secrets

from transom.description.cache_layout import SHARED
from transom.errors import TransomError
from transom.system.host import raise_open_file_limit
from transom.system.units import format_size
from transom_server.bench.level import Level
from transom_server.bench.measure import measure
from transom_server.bench.watch import ServerView
from transom_server.cli.output import Panel, plot, table
from transom_server.options import BenchOptions


def main(url: str, options: BenchOptions) -> None:
    loads = [load for load in (options.concurrency, options.request_rate, options.find_limit) if load]
    if len(loads) > 1:
        raise TransomError("Give only one of --concurrency, --request-rate and --find-limit.")
    if options.prompts and options.workload != "random":
        raise TransomError("Give --prompts or --workload, not both.")
    raise_open_file_limit()
    seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    levels, limit = asyncio.run(measure(url, options, seed))
    levels.sort(key=_load_of)
    if options.json:
        report = {"seed": seed, "levels": list(map(dataclasses.asdict, levels))}
        print(json.dumps(report | ({"limit": dataclasses.asdict(limit)} if limit else {}), indent=2))
    else:
        print(table(list(map(_row, levels))))
        if memory := _memory_rows(levels):
            print(f"\nPeak memory\n{table(memory)}")
        print(f"Seed {seed}.")
        if limit:
            stopped = f", stopped by {limit.stopped_by}" if limit.stopped_by else " or more"
            print(f"The limit is {limit.concurrency} at once{stopped}: {limit.reason}.")
    if options.plot:
        _plot(options.plot, url, levels)
    if not any(level.completed for level in levels):
        raise TransomError("Every request failed.")


def _load_of(level: Level) -> float:
    return level.request_rate or level.concurrency or 0


def _load_cell(level: Level) -> dict[str, str]:
    return {"arrivals\na second" if level.request_rate else "\nclients": f"{_load_of(level):g}"}


def _memory_rows(levels: list[Level]) -> list[dict[str, str]]:
    """Empty if the server tells nothing of its memory. A worker may be running at some levels only."""
    peaks = [_peaks(level.server) for level in levels]
    headings = dict.fromkeys(heading for each in peaks for heading, nbytes in each.items() if nbytes is not None)
    if not headings:
        return []
    return [
        _load_cell(level) | {heading: format_size(each.get(heading) or 0) for heading in headings}
        for level, each in zip(levels, peaks, strict=True)
    ]


def _peaks(server: ServerView) -> dict[str, int | None]:
    kinds = server.peak_cache_bytes_by_kind
    processes = server.peak_resident_bytes_by_process
    return {
        **{f"{kind}\ncache": nbytes for kind, nbytes in kinds.items() if kind != SHARED},
        "all\ncache": server.peak_cache_bytes,
        **{f"{name.replace('_', ' ')}\nprocess": nbytes for name, nbytes in processes.items()},
        "all\nprocesses": server.peak_resident_bytes,
        "\nGPU": server.peak_device_bytes or None,
    }


def _row(level: Level) -> dict[str, str]:
    def show(value: float | None, form: str) -> str:
        return "-" if value is None else format(value, form)

    return {
        **_load_cell(level),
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
