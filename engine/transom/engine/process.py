"""The engine's own process: `python -m transom.engine.process SOCKET_FD`.

It receives a checkpoint and options, and answers with an `EngineInfo` or a `StartupError`. It then receives the
tokenizer's `Spellings`, so that it never needs the model's files again. From then on it takes `Commands` and sends an
`Update` after each step, and `None` as a heartbeat for as long as it is idle or advancing.
"""

import contextlib
import gc
import logging
import os
import pickle
import queue
import socket
import sys
import threading
import time
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from transom.errors import StartupError
from transom.protocol.request import Spellings
from transom.protocol.wire import HEADER, HEARTBEAT_SECONDS, Commands, Update, frame
from transom.system.host import return_freed_memory
from transom.system.logs import join_log

if TYPE_CHECKING:
    from transom.engine.engine import Engine

logger = logging.getLogger("transom.engine.process")  # it runs as __main__

_PAGE_COUNT_SECONDS = 0.25  # counting each request's pages at every step would slow short steps


class _Link:
    """The engine's end of the socket. A thread of its own reads it, so the server never waits for a step."""

    def __init__(self, descriptor: int) -> None:
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.idle = False
        self._socket = socket.socket(fileno=descriptor)
        self._sending = threading.Lock()
        threading.Thread(target=self._receive, daemon=True).start()

    def send(self, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # the receiver ends the process
            self._socket.sendall(frame(message))

    def _receive(self) -> None:
        """Ends the process, even in the middle of a step: it must not outlive the server, however that went."""
        try:
            stream = self._socket.makefile("rb")
            while header := stream.read(HEADER.size):
                (size,) = HEADER.unpack(header)
                self.inbox.put(pickle.loads(stream.read(size)))
        except ConnectionError:
            pass
        except BaseException:
            logger.critical("The engine could not read the server's message.", exc_info=True)
            os._exit(1)
        os._exit(0)


def _beat(link: _Link, engine: "Engine") -> None:
    progress = engine.progress
    while engine.ranks_alive:
        time.sleep(HEARTBEAT_SECONDS)
        if link.idle or engine.progress != progress:
            progress = engine.progress
            link.send(None)
    logger.critical("A tensor-parallel rank died.")
    os._exit(1)  # the step loop may be waiting for it


def _obey(engine: "Engine", commands: Commands) -> int:
    """Return how many requests were added."""
    for request in commands.add:
        engine.add(request)
    for request_id in commands.cancel:
        engine.cancel(request_id)
    if commands.return_freed_memory:
        return_freed_memory()
    return len(commands.add)


def _serve(link: _Link, engine: "Engine") -> None:
    received = 0
    counted_at = 0.0
    while True:
        link.idle = not engine.busy
        while link.idle or not link.inbox.empty():
            received += _obey(engine, link.inbox.get())
            link.idle = False
        events = engine.step()
        held_pages = None
        if time.monotonic() - counted_at > _PAGE_COUNT_SECONDS:
            held_pages = engine.held_pages()
            counted_at = time.monotonic()
        link.send(
            Update(moves=engine.moves, events=events, stats=engine.stats(), received=received, held_pages=held_pages)
        )
        del events  # an idle engine keeps no reply


def main() -> None:
    link = _Link(int(sys.argv[1]))
    join_log()
    from transom.engine.engine import Engine  # slow, so the link is watched first

    checkpoint, options = link.inbox.get()
    spellings: Future[Spellings] = Future()
    try:
        engine = Engine(checkpoint, options, spellings.result)
        engine.warm_up()
    except StartupError as error:
        link.send(error)
        return
    gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
    link.send(engine.info)
    spellings.set_result(link.inbox.get())
    threading.Thread(target=_beat, args=(link, engine), daemon=True).start()
    _serve(link, engine)


if __name__ == "__main__":
    main()
