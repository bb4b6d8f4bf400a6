"""Each command's flags, beside those that `serve` shares with the library."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from transom.options import Options, json_object, option, positive, size, switch, words

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def _port(text: str) -> int:
    if str(text).startswith("tcp://"):
        raise ValueError("Kubernetes set TRANSOM_PORT for a Service; set enableServiceLinks to false, or give --port")
    if not str(text).isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a port number")
    return int(text)


def _secret(text: str) -> str:
    if not text.strip():
        raise ValueError("the key is empty; give one, or leave the option out")
    return text.strip()


def _origins(text: str) -> tuple[str, ...]:
    origins = tuple(origin.rstrip("/") for origin in words(text))
    if wrong := [origin for origin in origins if origin != "*" and "://" not in origin]:
        raise ValueError(f"{wrong[0]!r} is not an origin, such as https://example.com:8443")
    return origins


def _amount(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text!r} is not a positive number")
    return float(text)


def _log_level(text: str) -> str:
    if text.lower() not in _LOG_LEVELS:
        raise ValueError(f"{text!r} is not one of {', '.join(_LOG_LEVELS)}")
    return text.lower()


def _collector_url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https", "grpc") or not parts.hostname or parts.port == 0:
        raise ValueError("give a URL such as http://localhost:4318 or grpc://localhost:4317")
    return text


@dataclass
class ServerOptions(Options):
    """What `serve` takes beside the engine's own options."""

    host: str = option("127.0.0.1", "address to listen on")
    port: int = option(8000, "port to listen on; 0 takes any free one", _port)
    api_key: str | None = option(None, "require this bearer token", _secret)
    served_model_name: str | None = option(None, "the model's name in the API (default: MODEL)")
    max_num_queued_reqs: int = option(4096, "waiting sequences beyond which new requests get 429", positive)
    queue_timeout: float | None = option(None, "seconds in the queue after which a request gets 429", _amount)
    max_request_memory_bytes: int = option(768 << 20, "memory that all requests may hold outside the cache", size)
    engine_timeout: int = option(60, "seconds without progress after which the engine counts as hung", positive)
    shutdown_timeout: int = option(25, "seconds that running requests get to finish after SIGTERM", positive)
    allowed_origins: tuple[str, ...] = option((), "web origins whose pages may call the server, or *", _origins)
    vllm_metrics: bool = option(False, "also export metrics under vLLM's names", switch)
    log_level: str = option("info", f"the least that is logged: {', '.join(_LOG_LEVELS)}", _log_level)
    log_format: str = option("text", "with json, every line of the log is one object", choices=("text", "json"))
    otlp_traces_endpoint: str | None = option(None, "send a trace of each request to this OTLP URL", _collector_url)


def _counts(text: str) -> tuple[int, ...]:
    return tuple(map(positive, text.split(","))) if isinstance(text, str) else tuple(text)


def _amounts(text: str) -> tuple[float, ...]:
    return tuple(map(_amount, text.split(","))) if isinstance(text, str) else tuple(text)


def _plot_file(text: str) -> str:
    """Checked now, not after a long run."""
    path = Path(text).expanduser()
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"{text!r} is not a .png, .svg or .pdf file in a folder that exists")
    return str(path)


@dataclass
class ReportOptions(Options):
    json: bool = option(False, "print JSON in place of the table", switch)
    plot: str | None = option(None, "also draw a plot, as PNG, SVG or PDF", _plot_file)


@dataclass
class PlanOptions(ReportOptions):
    """What `plan` takes beside the engine's own options."""

    memory: int | None = option(None, "each GPU's whole memory, or with --device cpu the machine's free memory", size)
    context: tuple[int, ...] = option((), "a context length; may be repeated", _counts)
    weight_format: str | None = option(None, "plan for a 4-bit release of the model", choices=("w4a16", "q4_k_m"))


@dataclass
class BenchOptions(ReportOptions):
    """What `bench` sends, and what it holds the answers to."""

    concurrency: tuple[int, ...] = option((), "clients at each level, with commas between (default: 1,4,16)", _counts)
    request_rate: tuple[float, ...] = option(
        (), "Poisson arrivals per second at each level, in place of that", _amounts
    )
    find_limit: bool = option(False, "search for the highest concurrency that meets the targets", switch)
    max_ttft: float = option(5.0, "target for p99 seconds to the first token", _amount)
    max_itl: float = option(0.5, "target for p99 seconds between tokens", _amount)
    max_concurrency: int = option(1024, "where the search ends", positive)
    workload: str = option("random", "what is sent", choices=("random", "chat", "document"))
    prompts: str | None = option(None, "a text file with a prompt on each line, or a .jsonl file, to send instead")
    input_len: int = option(256, "about how many tokens in a prompt, a chat turn or the document", positive)
    output_len: int = option(64, "tokens in each reply", positive)
    turns: int = option(4, "in each chat", positive)
    num_prompts: int | None = option(None, "prompts or chats at each level (default: by its load)", positive)
    seed: int | None = option(None, "repeats a run's prompts and arrivals (default: a new one, which is reported)", int)
    model: str | None = option(None, "the name to send (default: the first that the server lists)")
    # Not TRANSOM_API_KEY: that is a server's own secret, and the URL under test may be anyone's.
    api_key: str | None = option(None, "sent as a bearer token", _secret, variable="TRANSOM_BENCH_API_KEY")
    extra_body: dict[str, Any] | None = option(None, "JSON to add to each request; null removes a field", json_object)
    timeout: float = option(600.0, "seconds after which a request fails", _amount)
