"""Runs HTTP until a signal comes or the engine fails, then ends every request with an answer."""

import asyncio
import contextlib
import functools
import logging
import signal
import socket
import time
from collections.abc import Iterator

import uvicorn

from transom_server.api.app import create_app
from transom_server.api.connection import LimitedConnection
from transom_server.engine_client import EngineDownError
from transom_server.reasons import SHUTTING_DOWN
from transom_server.service import Service
from transom_server.throughput import log_throughput

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 2  # after the engine fails: time for clients and probes to see the errors


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are handled in `run`."""
        yield


async def run(service: Service, listener: socket.socket, backlog: int) -> None:
    engine = service.engine
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    app = create_app(service)
    server = _Server(
        uvicorn.Config(
            app,
            http=functools.partial(LimitedConnection, service.journal),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            backlog=backlog,
            timeout_keep_alive=75,
        )
    )

    def drain() -> None:
        if not service.draining:
            logger.info("Draining: running requests have %d seconds to finish", service.options.shutdown_timeout)
            service.draining = True
            stop_when_idle(time.monotonic() + service.options.shutdown_timeout)

    def stop_when_idle(deadline: float) -> None:
        if server.server_state.tasks and time.monotonic() < deadline:
            loop.call_later(0.05, stop_when_idle, deadline)
        else:
            stop.set()

    loop.add_signal_handler(signal.SIGINT, stop.set)
    loop.add_signal_handler(signal.SIGTERM, drain)
    receiving = await engine.connect()
    receiving.add_done_callback(lambda _: stop.set())
    serving = asyncio.create_task(server.serve([listener]))
    reporting = asyncio.create_task(log_throughput(service))
    host, port = listener.getsockname()[:2]
    logger.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)

    await stop.wait()
    reporting.cancel()
    failure = engine.failure
    engine.fail(SHUTTING_DOWN)
    await asyncio.sleep(_LAST_WORDS_SECONDS if failure else 0.1)
    for connection in list(server.server_state.connections):  # clients that are not reading, or still sending
        connection.transport.abort()
    server.should_exit = True
    await serving
    if service.tracing:
        service.tracing.close()
    if failure:
        raise EngineDownError(failure)
    if receiving.done():
        receiving.result()
