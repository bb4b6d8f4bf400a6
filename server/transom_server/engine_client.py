"""The server's end of the engine process."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from typing import Self

from transom.errors import StartupError, TransomError
from transom.loading.checkpoint import Checkpoint
from transom.options import EngineOptions
from transom.protocol.events import Event, Move
from transom.protocol.request import Request, Spellings
from transom.protocol.status import EngineInfo, EngineStats
from transom.protocol.wire import HEADER, HEARTBEAT_SECONDS, Commands, Update, frame
from transom.system.children import start_child, stop_child

Listener = Callable[[Move | Event | None], None]  # None says that the engine is gone


class EngineDownError(TransomError):
    pass


class EngineClient:
    """Starts the engine process, sends it requests, and hands each event to its request's listener."""

    def __init__(self, timeout: float) -> None:
        self.stats = EngineStats()
        self.held_pages: dict[int, int] = {}  # by request, a moment ago
        self.failure: str | None = None
        self._timeout = timeout
        self._listeners: dict[int, Listener] = {}
        self._commands: Commands | None = None
        self._submitted = 0
        self._received = 0
        self._silent_ticks = 0
        self._stepped = asyncio.Event()
        self.process, self._socket = start_child("transom.engine.process")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        stop_child(self.process)
        self._socket.close()

    @property
    def waiting(self) -> int:
        """Those in the engine's queue, and those still on their way to it."""
        return self.stats.waiting + self._submitted - self._received

    @property
    def silent_seconds(self) -> float:
        """How long it has neither advanced nor said that it is idle."""
        return self._silent_ticks * HEARTBEAT_SECONDS

    def load(self, checkpoint: Checkpoint, options: EngineOptions) -> None:
        self._socket.sendall(frame((checkpoint, options)))

    def wait_until_loaded(self) -> EngineInfo:
        header = self._socket.recv(HEADER.size, socket.MSG_WAITALL)
        if not header:
            code = self.process.wait()
            cause = (
                "was killed while loading, probably for lack of memory" if code == -9 else f"exited with code {code}"
            )
            raise StartupError(f"The engine process {cause}.")
        answer: EngineInfo | StartupError = pickle.loads(
            self._socket.recv(HEADER.unpack(header)[0], socket.MSG_WAITALL)
        )
        if isinstance(answer, StartupError):
            raise answer
        return answer

    def send_spellings(self, spellings: Spellings | None) -> None:
        """Once it has loaded."""
        self._socket.sendall(frame(spellings))

    async def connect(self) -> asyncio.Task[None]:
        """Return a task that ends when the engine fails."""
        reader, self._writer = await asyncio.open_connection(sock=self._socket.dup())
        return asyncio.create_task(self._receive(reader))

    def submit(self, request: Request, listener: Listener) -> None:
        if self.failure:
            raise EngineDownError(self.failure)
        self._listeners[request.id] = listener
        self._submitted += 1
        self._next_commands().add.append(request)

    def cancel(self, request_id: int) -> None:
        """Does nothing for a request that has ended."""
        if self._listeners.pop(request_id, None):
            self._next_commands().cancel.append(request_id)

    async def end_of_step(self) -> None:
        """Return once the step under way has been reported, or the engine has failed."""
        if not self.failure:
            self._stepped.clear()
            await self._stepped.wait()

    def return_freed_memory(self) -> None:
        self._next_commands().return_freed_memory = True

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.stats = self.stats.totals()
        self._stepped.set()
        listeners = self._listeners
        self._listeners = {}
        for listener in listeners.values():
            listener(None)

    def _next_commands(self) -> Commands:
        """Commands given in one turn of the event loop travel together, and what they share is sent once."""
        if self._commands is None:
            self._commands = Commands()
            asyncio.get_running_loop().call_soon(self._send_commands)
        return self._commands

    def _send_commands(self) -> None:
        if not self.failure:
            self._writer.write(frame(self._commands))
        self._commands = None

    async def _receive(self, reader: asyncio.StreamReader) -> None:
        watching = asyncio.create_task(self._watch())
        try:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                update = pickle.loads(await reader.readexactly(size))
                self._silent_ticks = 0
                if update:
                    self._dispatch(update)
                del update  # an idle server keeps no reply
        except (asyncio.IncompleteReadError, OSError):
            self.fail("The engine process died.")
        finally:
            watching.cancel()
            self._writer.close()

    async def _watch(self) -> None:
        """Silence is counted in ticks, not read off a clock, so time in which this process was stopped is none."""
        while self.silent_seconds <= self._timeout:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._silent_ticks += 1
        self.fail(f"The engine made no progress for {self._timeout} seconds.")
        self._writer.transport.abort()

    def _dispatch(self, update: Update) -> None:
        self.stats = update.stats
        self._received = update.received
        self._stepped.set()
        if update.held_pages is not None:
            self.held_pages = update.held_pages
        for move in update.moves:
            if listener := self._listeners.get(move.request_id):
                listener(move)
        for event in update.events:
            find = self._listeners.pop if event.finish_reason else self._listeners.get
            if listener := find(event.request_id, None):
                listener(event)
