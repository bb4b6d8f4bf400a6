"""Prometheus metrics. Cache figures are the allocator's own counts, times the layout's sizes."""

import copy
import functools
import platform
import time
from collections.abc import Iterator, Mapping

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Info,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from transom.frontend.claims import MemoryBudget
from transom.frontend.reply import Reply
from transom.frontend.sandbox.worker import Worker
from transom.protocol.status import EngineInfo
from transom_server.engine_client import EngineClient
from transom_server.reasons import REFUSALS
from transom_server.record import GENERATING_ROUTES
from transom_server.version import installed_version

_OUTCOMES = ("stop", "length", "aborted", "rejected", "error")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.07, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)

_TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))

_ROUTER_NAMES = [
    ("transom_requests_running", "vllm:num_requests_running"),
    ("transom_requests_waiting", "vllm:num_requests_waiting"),
    ("transom_kv_usage_ratio", "vllm:kv_cache_usage_perc"),
]
_DASHBOARD_NAMES = [
    ("transom_prompt_tokens", "vllm:prompt_tokens"),
    ("transom_generated_tokens", "vllm:generation_tokens"),
    ("transom_prompt_tokens", "vllm:prefix_cache_queries"),
    ("transom_cached_tokens", "vllm:prefix_cache_hits"),
    ("transom_preemptions", "vllm:num_preemptions"),
    ("transom_time_to_first_token_seconds", "vllm:time_to_first_token_seconds"),
    ("transom_inter_token_seconds", "vllm:inter_token_latency_seconds"),
    ("transom_queue_seconds", "vllm:request_queue_time_seconds"),
    ("transom_request_seconds", "vllm:e2e_request_latency_seconds"),
    ("transom_prefill_seconds", "vllm:request_prefill_time_seconds"),
    ("transom_decode_seconds", "vllm:request_decode_time_seconds"),
    ("transom_per_output_token_seconds", "vllm:request_time_per_output_token_seconds"),
    ("transom_prompt_length_tokens", "vllm:request_prompt_tokens"),
    ("transom_reply_length_tokens", "vllm:request_generation_tokens"),
    ("transom_longest_reply_tokens", "vllm:request_max_num_generation_tokens"),
    ("transom_finished_sequences", "vllm:request_success"),
]


class Metrics(Collector):
    """The server's registry, and its copies under vLLM's names."""

    def __init__(
        self,
        model_name: str,
        engine: EngineClient,
        info: EngineInfo,
        memory: MemoryBudget,
        workers: Mapping[str, Worker],
        vllm_names: bool,
    ) -> None:
        disable_created_metrics()
        self._model_name = model_name
        self._aliases = _ROUTER_NAMES + (_DASHBOARD_NAMES if vllm_names else [])
        self._registry = registry = CollectorRegistry()
        registry.register(_EngineCollector(engine, info))
        ProcessCollector(registry=registry)
        ProcessCollector("transom_engine", pid=lambda: engine.process.pid, registry=registry)
        for name, worker in workers.items():  # one that is not running has no id, and so no samples
            ProcessCollector(f"transom_{name}", pid=functools.partial(getattr, worker, "pid"), registry=registry)
        held = Gauge("transom_request_held_bytes", "Memory that requests hold outside the cache", registry=registry)
        held.set_function(lambda: memory.held)
        Gauge("transom_start_time_seconds", "When the server began to serve", registry=registry).set(time.time())
        build = {
            "version": installed_version(),
            "python": platform.python_version(),
            "torch": installed_version("torch"),
        }
        Info("transom_build", "The versions that are running", registry=registry).info(build)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"transom_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            buckets = _SECONDS if name.endswith("_seconds") else _TOKENS
            return Histogram(f"transom_{name}", meaning, buckets=buckets, registry=registry)

        self._requests = counter("requests", "Generation requests that have ended", "outcome")
        for outcome in _OUTCOMES:
            self._requests.labels(outcome)
        self._refusals = counter("refusals", "Requests that were turned away", "route", "reason")
        for route in GENERATING_ROUTES:  # from zero, or a rate would miss the first
            for reason in REFUSALS:
                self._refusals.labels(route, reason)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, each prompt counted once")
        self.cached_tokens = counter("cached_tokens", "Prompt tokens that were read from the cache")
        self.generated_tokens = counter("generated_tokens", "Tokens generated")
        self.first_token_seconds = histogram("time_to_first_token_seconds", "From arrival to a choice's first token")
        self.inter_token_seconds = histogram("inter_token_seconds", "Between a choice's tokens")
        self.queue_seconds = histogram("queue_seconds", "From reaching the engine to first running")
        self.request_seconds = histogram("request_seconds", "From arrival to the last token, for completed requests")
        self.prefill_seconds = histogram("prefill_seconds", "From first running to the first token")
        self.longest_reply = histogram("longest_reply_tokens", "The longest choice of each completed request")
        self._decode_seconds = histogram("decode_seconds", "From a finished sequence's first token to its last")
        self._per_token_seconds = histogram(
            "per_output_token_seconds", "A finished sequence's mean time between tokens"
        )
        self._prompt_length = histogram("prompt_length_tokens", "Of finished sequences")
        self._reply_length = histogram("reply_length_tokens", "Of finished sequences")
        self._finished = counter("finished_sequences", "Sequences that ran to their end", "finished_reason")
        for reason in ("stop", "length"):
            self._finished.labels(reason)

    def count_finished(self, reply: Reply, reason: str, decode_seconds: float) -> None:
        self._finished.labels(reason).inc()
        self._prompt_length.observe(len(reply.request.prompt))
        self._reply_length.observe(reply.generated)
        self._decode_seconds.observe(decode_seconds)
        if reply.generated > 1:
            self._per_token_seconds.observe(decode_seconds / (reply.generated - 1))

    def count_request(self, outcome: str) -> None:
        self._requests.labels(outcome).inc()

    def count_refusal(self, route: str, reason: str) -> None:
        self._refusals.labels(route, reason).inc()

    def collect(self) -> Iterator[Metric]:
        families = {family.name: family for family in self._registry.collect()}
        yield from families.values()
        for name, alias in self._aliases:
            renamed = copy.copy(families[name])
            renamed.name = alias
            renamed.samples = [
                sample._replace(
                    name=sample.name.replace(name, alias), labels={**sample.labels, "model_name": self._model_name}
                )
                for sample in renamed.samples
            ]
            yield renamed


def total_of(counter: Counter) -> float:
    return sum(sample.value for family in counter.collect() for sample in family.samples)


class _EngineCollector(Collector):
    """Reads the engine's latest report at each scrape."""

    def __init__(self, engine: EngineClient, info: EngineInfo) -> None:
        self._engine = engine
        self._info = info

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        layout = self._info.capacity.layout
        pages = self._info.capacity.pages
        tokens = [stats.used_pages.get(place.kind, 0) * place.page_tokens for place in layout.layers]
        nbytes = [count * place.token_bytes for count, place in zip(tokens, layout.layers, strict=True)]
        for name, meaning, values in (
            ("bytes", "Bytes of the layer in pages that running sequences hold", nbytes),
            ("tokens", "Token slots of the layer in those pages", tokens),
            ("window_tokens", "The layer's window; 0 for a global layer", [place.window for place in layout.layers]),
        ):
            family = GaugeMetricFamily(f"transom_kv_layer_{name}", meaning, labels=("layer", "kind"))
            for index, (place, value) in enumerate(zip(layout.layers, values, strict=True)):
                family.add_metric((str(index), place.kind), value)
            yield family

        used = sum(stats.used_pages.values())
        page = layout.page_bytes
        for name, meaning, amount in (
            ("kv_capacity_bytes", "The whole cache", pages * page),
            ("kv_used_bytes", "Pages that running sequences hold", used * page),
            ("kv_cached_bytes", "Pages that can be reused or evicted", stats.cached_pages * page),
            ("kv_free_bytes", "Pages that hold nothing", (pages - used - stats.cached_pages) * page),
            ("kv_padding_bytes", "The part of used pages that belongs to no layer", used * page - sum(nbytes)),
            (
                "kv_uniform_bytes",
                "What running sequences would hold were every layer global",
                stats.running_tokens * layout.uniform_token_bytes,
            ),
            ("kv_usage_ratio", "Used bytes over capacity", used / pages),
            ("model_weight_bytes", "The weights in memory", self._info.weight_bytes),
            ("device_memory_bytes", "GPU memory reserved; 0 on a CPU", stats.device_bytes),
            ("engine_silent_seconds", "Since the engine last showed progress", self._engine.silent_seconds),
            ("requests_running", "Sequences that are running", stats.running),
            ("requests_waiting", "Sequences that are queued or preempted", self._engine.waiting),
        ):
            yield GaugeMetricFamily(f"transom_{name}", meaning, amount)
        yield CounterMetricFamily(
            "transom_computed_prompt_tokens", "Prompt tokens, as steps compute them", stats.computed_prompt_tokens
        )
        yield CounterMetricFamily("transom_preemptions", "Times that a sequence gave up its pages", stats.preemptions)
        yield CounterMetricFamily("transom_draft_tokens", "Draft tokens checked", stats.drafted)
        yield CounterMetricFamily("transom_accepted_draft_tokens", "Draft tokens that were right", stats.accepted)
        stalls = CounterMetricFamily(
            "transom_admission_stalls", "Steps that left a request waiting", labels=["lacking"]
        )
        for lacking in ("cache", "slots", "compute"):
            stalls.add_metric([lacking], stats.stalls.get(lacking, 0))
        yield stalls
