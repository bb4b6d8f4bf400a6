"""`transom serve`: starts the engine, then HTTP, and stops them together."""

import contextlib
import errno
import gc
import logging
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

import uvloop

from transom.errors import StartupError
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom.system.host import raise_open_file_limit
from transom_server.engine_client import EngineClient
from transom_server.options import ServerOptions

if TYPE_CHECKING:
    from transom_server.tracing import Tracing

logger = logging.getLogger(__name__)

_BACKLOG = 4096


def main(model: str, options: ServerOptions, engine_options: EngineOptions) -> None:
    raise_open_file_limit()
    tracing = _open_tracing(options.otlp_traces_endpoint) if options.otlp_traces_endpoint else None
    with _bind(options.host, options.port) as listener, EngineClient(options.engine_timeout) as engine:
        checkpoint = open_checkpoint(model, engine_options)
        engine.load(checkpoint, engine_options)

        # These imports and the tokenizer take seconds, which the engine spends loading.
        from transom.frontend.prompts import PromptEncoder
        from transom.frontend.requests import RequestBuilder
        from transom_server.lifecycle import run
        from transom_server.service import Service

        encoder = PromptEncoder(checkpoint, engine_options)
        _warn_of_missing_inputs(encoder.input_kinds)
        encoder.start_workers()
        spellings = encoder.spellings() if encoder.tokenizer else None
        info = engine.wait_until_loaded()
        engine.send_spellings(spellings)
        requests = RequestBuilder(checkpoint, encoder, info)
        service = Service(
            model_name=options.served_model_name or model,
            options=options,
            engine=engine,
            info=info,
            encoder=encoder,
            requests=requests,
            tracing=tracing,
        )
        with _explained(options.host, options.port):
            listener.listen(_BACKLOG)
        gc.freeze()  # full collections then skip all that was loaded
        uvloop.run(run(service, listener, _BACKLOG))


def _open_tracing(endpoint: str) -> "Tracing":
    try:
        from transom_server.tracing import Tracing
    except ModuleNotFoundError:
        raise StartupError("--otlp-traces-endpoint needs OpenTelemetry; install Transom with its otel extra.") from None
    return Tracing(endpoint)


def _warn_of_missing_inputs(kinds: list[str]) -> None:
    if "text" not in kinds:
        logger.warning("This model has no tokenizer and no chat template: send token ids to /v1/completions")
    elif "chat" not in kinds:
        logger.warning(
            "This model has no chat template, so chats will be refused: use /v1/completions, "
            "give --chat-template FILE, or serve the model's instruction-tuned release"
        )


def _bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once. It refuses connections until ready."""
    with _explained(host, port):
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextlib.contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} is in use; stop what is using it, or choose another with --port."
            ) from None
        raise StartupError(f"Cannot listen on {host}:{port} ({error.strerror}); check --host and --port.") from None
