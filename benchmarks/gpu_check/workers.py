"""Runs jobs in child processes, so that one that crashes, hangs or spoils its CUDA context loses no other."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

_CHECKS_SHARE = 0.38  # of the time


class Figure(NamedTuple):
    what: str
    measured: str
    target: str = ""
    met: bool | None = None


class Job(NamedTuple):
    run: Callable[[], Iterable[Figure] | None]
    process: str = ""  # timings that name the same one share it
    rehearse: bool = False  # also run it beside the checks, only to fill the compilers' caches


@dataclass
class Outcome:
    job: str
    figures: list[Figure] = field(default_factory=list)
    error: str | None = None


def work(log: Path, names: list[str], jobs: Mapping[str, Job]) -> None:
    """In the child. Each figure is written at once."""
    with log.open("a", buffering=1) as file:
        for name in names:
            error = None
            try:
                for figure in jobs[name].run() or ():
                    print(json.dumps({"job": name, "figure": figure}), file=file)
            except Exception:
                error = traceback.format_exc(limit=-4)
            print(json.dumps({"job": name, "error": error}), file=file)
            if error and re.search("CUDA|CUBLAS", error):
                return


def supervise(command: list[str], names: list[str], deadline: float) -> list[Outcome]:
    """Run the jobs in order, in a new child after each that dies."""
    outcomes = {name: Outcome(name) for name in names}
    left = list(names)
    while left and time.monotonic() < deadline:
        with tempfile.NamedTemporaryFile("r") as log, tempfile.TemporaryFile("w+", errors="replace") as output:
            child = subprocess.Popen([*command, log.name, *left], stdout=output, stderr=output, start_new_session=True)
            try:
                code = child.wait(deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                code = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # with its compilers
                child.wait()
            for entry in (json.loads(line) for line in log if line.endswith("\n")):
                if "figure" in entry:
                    outcomes[entry["job"]].figures.append(Figure(*entry["figure"]))
                else:
                    outcomes[entry["job"]].error = entry["error"]
                    left.remove(entry["job"])
            if code and left:
                output.seek(0)
                outcomes[left.pop(0)].error = f"Its process ended with code {code}.\n{output.read()[-2000:]}"
    for name in left:
        outcomes[name].error = "Out of time."
    return list(outcomes.values())


def run_all(
    command: list[str], checks: Mapping[str, Job], timings: Mapping[str, Job], only: str, lanes: int, deadline: float
) -> tuple[list[Outcome], list[Outcome]]:
    """Checks run side by side, since compiling takes most of their time. Timings then have the GPU to themselves."""
    to_check, to_time = ([name for name in jobs if re.search(only, name)] for jobs in (checks, timings))
    now = time.monotonic()
    checks_end = now + (deadline - now) * (_CHECKS_SHARE if to_time else 1)
    shares = [to_check[lane::lanes] for lane in range(lanes)]
    groups: dict[str, list[str]] = {}
    for name in to_time:
        groups.setdefault(timings[name].process or name, []).append(name)
    rehearsals = [names for names in groups.values() if to_check and timings[names[0]].rehearse]
    print(f"Running {len(to_check)} checks.", file=sys.stderr)
    with ThreadPoolExecutor(lanes + len(rehearsals)) as pool:
        results = list(pool.map(lambda names: supervise(command, names, checks_end), shares + rehearsals))

    timed = []
    for done, (process, names) in enumerate(groups.items()):
        print(f"Timing {process}.", file=sys.stderr)
        now = time.monotonic()  # each may take nearly twice an even share of what is left
        timed += supervise(command, names, now + (deadline - now) * 2 / (len(groups) - done + 1))
    return [outcome for share in results[:lanes] for outcome in share], timed
