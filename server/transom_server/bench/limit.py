"""The highest concurrency that meets latency targets, and what stopped it there."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from transom_server.bench.level import Level
from transom_server.options import BenchOptions

_PRECISION = 0.05


@dataclass(frozen=True)
class Limit:
    concurrency: int
    stopped_by: str | None  # cache, compute, queue or errors; None if the search ended first
    reason: str


async def find_limit(run_level: Callable[[int], Awaitable[Level]], options: BenchOptions) -> Limit:
    """Doubles until a level misses, then bisects."""
    passing = 0
    failing = 0
    cause = None
    reason = "every level up to --max-concurrency met the targets"
    while failing - passing > max(1, passing * _PRECISION) if failing else passing < options.max_concurrency:
        clients = (passing + failing) // 2 if failing else min(max(1, 2 * passing), options.max_concurrency)
        level = await run_level(clients)
        if miss := _miss(level, options):
            cause, evidence = _cause(level, options)
            failing = clients
            reason = f"at {clients}, {miss}; {evidence}"
        else:
            passing = clients
    return Limit(passing, cause, reason)


def _miss(level: Level, options: BenchOptions) -> str | None:
    if level.failed:
        return f"{level.failed} requests failed ({', '.join(level.failures)})"
    for name, seconds, target in (
        ("time to first token", level.ttft_seconds["p99"], options.max_ttft),
        ("time between tokens", level.inter_token_seconds["p99"], options.max_itl),
    ):
        if seconds and seconds > target:
            return f"p99 {name} was {seconds:.3g} s against a target of {target:g} s"
    return None


def _cause(level: Level, options: BenchOptions) -> tuple[str, str]:
    server = level.server
    stalls = level.server.admission_stalls
    refused = bool({"HTTP 429", "HTTP 503"} & level.failures.keys())
    waited = refused or "timeout" in level.failures or (level.ttft_seconds["p99"] or 0) > options.max_ttft
    if level.failures.keys() - {"HTTP 429", "HTTP 503", "timeout"}:
        return "errors", "that is not a sign of load alone"
    if server.preemptions:
        return "cache", f"the server preempted {server.preemptions} times"
    if waited and (stalls["cache"] > stalls["slots"] if stalls else (server.peak_cache_usage or 0) > 0.9):
        return "cache", "requests waited for room in the cache"
    if waited and stalls.get("slots"):
        return "queue", "requests waited for one of the server's --max-num-seqs"
    if refused:
        return "queue", "the server's queue was full"
    if stalls:
        return "compute", "the cache and the sequence limit had room"
    slow = (level.inter_token_seconds["p99"] or 0) > options.max_itl or level.concurrency == 1
    return "compute" if slow else "queue", "this is inferred from latencies, since the server does not say why it waits"
