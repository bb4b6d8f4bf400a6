"""A worker's process: `python -m transom.frontend.sandbox.supervisor SOCKET_FD`.

It loads its libraries once, and then runs each job in a fork of itself. A fork starts in about a millisecond, can be
killed at any moment, and gives all its memory back.
"""

import contextlib
import gc
import os
import pickle
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection, Pipe, wait

from transom.errors import TransomError
from transom.frontend.sandbox.jobs import CANCEL, Answer, Job, JobError, LimitError, Limits
from transom.frontend.sandbox.usage import data_bytes

# Half of what the engine's threads have, so that a recursion which passes here cannot overflow there.
_STACK_BYTES = 4 << 20
# A job that blocks uses no processor time, so it is also ended after this many one-second waits.
_MOST_WAITS = 120
# A job that may run for long gives way to the engine, and still gets a quarter of a core that the two share.
_LONG_SECONDS = 1
_LONG_NICENESS = 5


def _confine(limits: Limits) -> None:
    signal.setitimer(signal.ITIMER_PROF, limits.seconds)  # its signal kills, even inside native code
    if limits.seconds > _LONG_SECONDS:
        os.nice(_LONG_NICENESS)
    wanted = {
        resource.RLIMIT_DATA: data_bytes() + limits.nbytes,
        resource.RLIMIT_STACK: _STACK_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in wanted.items():
        with contextlib.suppress(ValueError):  # the limit in force is lower already
            resource.setrlimit(kind, (limit, limit))
    # Native libraries quote their input as they crash, and the log must never hold a caller's text.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def _answer(job: Job) -> Answer:
    try:
        function, arguments = pickle.loads(job.call)
        return Answer(value=function(*arguments))
    except TransomError as error:
        return Answer(error=error)
    except MemoryError:
        return Answer(error=LimitError.of_memory(job.limits))
    except RecursionError:
        return Answer(error=JobError("it is nested too deeply"))
    except BaseException as error:  # Rust's panics are no `Exception`
        place = traceback.extract_tb(error.__traceback__)[-1].name
        return Answer(error=JobError(f"reading it failed with {type(error).__name__} in {place}"))


def _cause_of_death(status: int, limits: Limits) -> JobError:
    match -os.waitstatus_to_exitcode(status):
        case signal.SIGPROF | signal.SIGKILL:
            return LimitError.of_time(limits)
        case signal.SIGABRT:  # how Rust ends when an allocation fails
            return LimitError.of_memory(limits)
    return JobError("it is nested too deeply, or holds a value that crashes its parser")


def _run(job: Job, owner: Connection) -> None:
    """Send the owner exactly one answer."""
    reader, writer = Pipe(duplex=False)
    child = os.fork()
    if child == 0:
        try:
            owner.close()
            _confine(job.limits)
            writer.send(_answer(job))
        finally:
            os._exit(0)
    writer.close()
    answered = False
    try:
        for _ in range(_MOST_WAITS):
            if ready := wait([reader, owner], timeout=1):  # the owner speaks only to cancel, or by going away
                break
        if reader in ready:
            with contextlib.suppress(EOFError):
                owner.send_bytes(reader.recv_bytes())
                answered = True
    finally:
        reader.close()
        os.kill(child, signal.SIGKILL)
        _, status = os.waitpid(child, 0)
    if not answered:
        owner.send(Answer(error=_cause_of_death(status, job.limits)))


def _serve(owner: Connection) -> None:
    warm_up, arguments = owner.recv()
    try:
        warm_up(*arguments)
    except TransomError as error:
        owner.send(Answer(error=error))
        return
    gc.freeze()  # or a collection in a fork would copy every page
    owner.send(Answer())
    while True:
        if (message := owner.recv_bytes()) != CANCEL:
            _run(pickle.loads(message), owner)
        del message  # a caller's file is not kept while idle


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):  # the owner has gone
        _serve(Connection(int(sys.argv[1])))
