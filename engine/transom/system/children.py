"""Starting a module of this package as a child process."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping


def start_child(
    module: str, variables: Mapping[str, str] | None = None
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Return the child and a socket to it, which nobody else can reach. Its end's number is the child's argument.

    The child has its own session, so that Ctrl-C reaches only the parent, which then ends it.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
            env={**os.environ, **(variables or {})},
        )
    return process, ours


def stop_child(process: subprocess.Popen[bytes]) -> None:
    """With any that it has started in its own session."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
