"""The owner's end of a worker."""

import pickle
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from transom.errors import AbandonedError, OverloadedError, TransomError
from transom.frontend.claims import Claim
from transom.frontend.sandbox.jobs import CANCEL, Answer, Job, Limits
from transom.system.children import start_child, stop_child

T = TypeVar("T")

UNCLAIMED_BYTES = 32 << 20  # a job may take this much even when requests hold all that they may
_POLL_SECONDS = 0.02  # how soon an abandoned job is noticed
# A process that forks must have no other threads, and a job is to take one core at most.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RUST_BACKTRACE": "0"}


class Worker:
    """A lasting process that runs jobs one at a time, in order of arrival. It is started again if it dies.

    Several threads may use it at once. `warm_up(*arguments)` runs in it first, to load what its jobs need.
    """

    def __init__(self, warm_up: Callable[..., object], *arguments: Any, most_waiting: int | None = None) -> None:
        self.pid: int | None = None
        self._warm_up = (warm_up, arguments)
        self._most_waiting = most_waiting
        self._link: Connection | None = None
        self._queue: deque[object] = deque()
        self._queue_changed = threading.Condition()

    def start(self) -> None:
        """Return once it is ready. Without this call, the first job starts it."""
        with self._turn(Claim()):
            self._connected()

    def run(self, function: Callable[..., T], *arguments: Any, limits: Limits, claim: Claim) -> T:
        """Raises what the function raises if that is a `TransomError`, and a `JobError` for any other failure."""
        charged = max(0, limits.nbytes - UNCLAIMED_BYTES)
        with self._turn(claim), claim.borrowing(charged, "parsing its grammar or image"):
            answer = self._exchange(Job(pickle.dumps((function, arguments)), limits), claim)
        if answer.error:
            raise answer.error
        value: T = answer.value
        return value

    @contextmanager
    def _turn(self, claim: Claim) -> Iterator[None]:
        ticket = object()
        try:
            with self._queue_changed:
                self._queue.append(ticket)
                if self._most_waiting is not None and len(self._queue) > 1 + self._most_waiting:
                    raise OverloadedError("Too many large grammars or files are waiting to be read; try again shortly.")
                while self._queue[0] is not ticket:
                    self._queue_changed.wait(_POLL_SECONDS)
                    claim.check_open()
            yield
        finally:
            with self._queue_changed:
                self._queue.remove(ticket)
                self._queue_changed.notify_all()

    def _connected(self) -> Connection:
        if self._link and self._link.poll():  # it has nothing to say between jobs, so this is its end
            self._disconnect()
        if self._link is None:
            process, socket = start_child("transom.frontend.sandbox.supervisor", _ONE_THREAD)
            self._stop = weakref.finalize(self, stop_child, process)
            self.pid = process.pid
            self._link = Connection(socket.detach())
            with self._talking() as link:
                link.send(self._warm_up)
                if error := link.recv().error:
                    raise error
        return self._link

    def _exchange(self, job: Job, claim: Claim) -> Answer:
        self._connected()
        with self._talking() as link:
            link.send(job)
            try:
                while not link.poll(_POLL_SECONDS):
                    claim.check_open()
            except AbandonedError as error:
                link.send_bytes(CANCEL)
                link.recv_bytes()
                return Answer(error=error)
            answer: Answer = link.recv()
            return answer

    @contextmanager
    def _talking(self) -> Iterator[Connection]:
        """A conversation that breaks off, as on Ctrl-C, ends the process: its answer must not reach the next job."""
        assert self._link
        try:
            yield self._link
        except (EOFError, OSError):
            self._disconnect()
            raise TransomError("The worker process that reads grammars and files died; try again.") from None
        except BaseException:
            self._disconnect()
            raise

    def _disconnect(self) -> None:
        if self._link:
            self._link.close()
        self._link = None
        self._stop()
