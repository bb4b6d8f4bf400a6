"""The flags of `transom serve` that the library does not have."""

import json
from dataclasses import dataclass

from transom.options import Options, option, positive, switch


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
    """A JSON list, as vLLM takes it, or names with commas between."""
    listed = (json.loads(text) if text.startswith("[") else text.split(",")) if isinstance(text, str) else text
    origins = tuple(str(origin).strip().rstrip("/") for origin in listed)
    if wrong := [origin for origin in origins if origin != "*" and "://" not in origin]:
        raise ValueError(f"{wrong[0]!r} is not an origin, such as https://example.com:8443")
    return origins


@dataclass
class ServerOptions(Options):
    host: str = option("127.0.0.1", "address to listen on")
    port: int = option(8000, "port to listen on; 0 takes any free one", _port)
    api_key: str | None = option(None, "require this bearer token", _secret)
    served_model_name: str | None = option(None, "the model's name in the API (default: MODEL)")
    max_num_queued_reqs: int = option(4096, "waiting sequences beyond which new requests get 429", positive)
    engine_timeout: int = option(60, "seconds without progress after which the engine counts as hung", positive)
    shutdown_timeout: int = option(25, "seconds that running requests get to finish after SIGTERM", positive)
    allowed_origins: tuple[str, ...] = option((), "web origins whose pages may call the server, or *", _origins)
    vllm_metrics: bool = option(False, "also export metrics under vLLM's names", switch)
