"""The processes of the ranks past the first: `python -m transom.runner.distributed.followers SOCKET_FD`.

Each loads its shard, and then makes every call on its model that the leader commands.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from multiprocessing.connection import Connection
from typing import Any

from transom.description.capacity import Capacity
from transom.errors import StartupError
from transom.loading.checkpoint import Checkpoint
from transom.options import EngineOptions
from transom.runner.device import choose_backend
from transom.runner.distributed.group import LinkedShard
from transom.runner.model import Model
from transom.system.children import start_child, stop_child
from transom_kernels.backend import Backend


class Followers:
    """Starts the other ranks' processes, and stops them when it is dropped."""

    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, backend: Backend, capacity: Capacity) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="transom-ranks-")
        self._links: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        weakref.finalize(self, _stop, self._processes)
        for rank in range(1, options.tensor_parallel_size):
            process, socket = start_child(__name__)
            self._processes.append(process)
            ours = Connection(socket.detach())
            ours.send((rank, checkpoint, options, capacity))
            self._links.append(ours)
        self.shard = LinkedShard(0, options.tensor_parallel_size, backend, self._links)

    @property
    def alive(self) -> bool:
        return all(process.poll() is None for process in self._processes)

    def connect(self) -> None:
        """Wait for every rank to load, and join them in a group. Call once the leader's own shard is loaded."""
        self.answers()
        meeting_file = os.path.join(self._folder.name, "store")
        for link in self._links:
            link.send(meeting_file)
        self.shard.connect(meeting_file)

    def answers(self) -> list[Any]:
        try:
            answers = [link.recv() for link in self._links]
        except (EOFError, OSError):
            raise StartupError("A tensor-parallel rank died while starting; see the log above.") from None
        if error := next((answer for answer in answers if isinstance(answer, StartupError)), None):
            raise error
        return answers


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        stop_child(process)


def _exit_with(leader: int) -> None:
    """A rank that waits inside a collective would never notice that its link has closed."""
    while os.getppid() == leader:
        time.sleep(0.5)
    os._exit(0)


def _follow(link: Connection) -> None:
    rank, checkpoint, options, capacity = link.recv()
    try:
        backend = choose_backend(options, rank)
        shard = LinkedShard(rank, options.tensor_parallel_size, backend)
        model = Model(checkpoint, options, backend, shard, capacity)
    except StartupError as error:
        link.send(error)
        return
    link.send(None)
    shard.connect(link.recv())
    while True:
        method, args = link.recv()
        with backend.stepping():
            result = getattr(model, method)(*args)
        if method == "memory":
            link.send(result)


if __name__ == "__main__":
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    with contextlib.suppress(EOFError):
        _follow(Connection(int(sys.argv[1])))
