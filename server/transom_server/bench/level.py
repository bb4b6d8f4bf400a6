"""One level's figures. Only completed requests count towards them."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from transom_server.bench.load import Load
from transom_server.bench.watch import ServerView

Percentiles = dict[str, float | None]


@dataclass(frozen=True)
class Level:
    """The figures of one level of load."""

    concurrency: int | None
    request_rate: float | None
    seconds: float
    completed: int
    failed: int
    failures: dict[str, int]
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    ttft_seconds: Percentiles
    inter_token_seconds: Percentiles
    request_seconds: Percentiles
    server: ServerView


def summarise(load: Load, server: ServerView, concurrency: int | None, request_rate: float | None) -> Level:
    done = [sample for sample in load.samples if not sample.failure]
    failures = Counter(sample.failure for sample in load.samples if sample.failure)
    prompt_tokens = sum(s.prompt_tokens for s in done)
    output_tokens = sum(s.output_tokens for s in done)
    return Level(
        concurrency=concurrency,
        request_rate=request_rate,
        seconds=load.seconds,
        completed=len(done),
        failed=failures.total(),
        failures=dict(failures),
        prompt_tokens=prompt_tokens,
        cached_tokens=sum(sample.cached_tokens for sample in done),
        output_tokens=output_tokens,
        requests_per_second=len(done) / load.seconds,
        prompt_tokens_per_second=prompt_tokens / load.seconds,
        output_tokens_per_second=output_tokens / load.seconds,
        ttft_seconds=_percentiles(sample.arrivals[0] - sample.sent_at for sample in done),
        inter_token_seconds=_percentiles(b - a for sample in done for a, b in itertools.pairwise(sample.arrivals)),
        request_seconds=_percentiles(sample.arrivals[-1] - sample.sent_at for sample in done),
        server=server,
    )


def _percentiles(seconds: Iterable[float]) -> Percentiles:
    values = np.fromiter(seconds, float)
    ranks = {"p50": 50, "p90": 90, "p99": 99}
    if not len(values):
        return dict.fromkeys(("mean", *ranks))
    return {"mean": float(values.mean()), **{name: float(np.percentile(values, rank)) for name, rank in ranks.items()}}
