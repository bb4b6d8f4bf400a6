"""`transom serve`: starts the engine, then HTTP, and stops them together."""

import asyncio
import contextlib
import errno
import logging
import resource
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop

from transom.admission import Admission
from transom.errors import StartupError
from transom.loading.checkpoint import open_checkpoint
from transom.options import EngineOptions
from transom.wire import start_logging
from transom_server.engine_client import EngineClient, EngineDownError
from transom_server.options import ServerOptions

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # after the engine fails: time for clients and probes to see the errors


def serve(model: str, options: ServerOptions, engine_options: EngineOptions) -> None:
    start_logging()
    with contextlib.suppress(ValueError, OSError):  # each stream is a file descriptor, and 1,024 is a common default
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with _bind(options.host, options.port) as listener, EngineClient(options.engine_timeout) as engine:
        checkpoint = open_checkpoint(model, engine_options.revision)
        engine.load(checkpoint, engine_options)

        # These imports and the tokenizer take seconds, which the engine spends loading.
        from transom.prompts import PromptEncoder
        from transom_server.api.app import create_app
        from transom_server.service import Service

        encoder = PromptEncoder(checkpoint, engine_options)
        info = engine.wait_until_loaded()
        service = Service(
            options.served_model_name or model, options, engine, info, encoder, Admission(checkpoint, encoder, info)
        )
        config = uvicorn.Config(
            create_app(service), log_config=None, access_log=False, lifespan="off", timeout_keep_alive=75
        )
        with _explained(options.host, options.port):
            listener.listen(config.backlog)
        uvloop.run(_run(_Server(config), listener, engine))


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are ours to handle."""
        yield


async def _run(server: _Server, listener: socket.socket, engine: EngineClient) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    receiving = await engine.connect()
    receiving.add_done_callback(lambda _: stop.set())
    serving = asyncio.create_task(server.serve([listener]))
    host, port = listener.getsockname()[:2]
    logger.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    await stop.wait()
    failure = engine.failure
    engine.fail("The server is shutting down.")
    await asyncio.sleep(_LAST_WORDS_SECONDS if failure else 0.1)
    server.should_exit = server.force_exit = True
    await serving
    if failure:
        raise EngineDownError(failure)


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
