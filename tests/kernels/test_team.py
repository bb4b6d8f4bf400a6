"""The thread team: every item runs once, whoever calls and however many threads there are."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from transom_kernels.cpu import team, threads
from transom_kernels.cpu.primitives import at

TOO_MANY = 2 * os.cpu_count() + 3
kernel = numba.njit(nogil=True)


@pytest.fixture(autouse=True)
def size_is_restored():
    before = team.size()
    yield
    team.resize(before)


@kernel
def count(item, counts, spin):
    until = threads.nanoseconds(threads.WALL_CLOCK) + spin
    while threads.nanoseconds(threads.WALL_CLOCK) < until:
        pass
    counts[item] += 1


@kernel
def miscounted_jobs(jobs, spin):
    wrong = 0
    for job in range(jobs):
        counts = np.zeros(job % 23, np.int64)
        team.share(count, len(counts), (counts, spin))
        wrong += (counts != 1).any()
    return wrong


@kernel
def meet(item, arrived, naps):
    """Ends only once every item has begun, so each must have a thread of its own."""
    threads.fetch_add(at(arrived, 0), 0, 1)
    for _ in range(2000):
        if threads.load(at(arrived, 0), 0) == len(naps):
            threads.fetch_add(at(arrived, 0), 1, 1)
            break
        threads.sleep_microseconds(100)
    threads.sleep_microseconds(naps[item])


@kernel
def all_meet(naps):
    arrived = np.zeros(2, np.int64)
    team.share(meet, len(naps), (arrived, naps))
    return arrived[1] == len(naps)


def soon(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline


@pytest.mark.parametrize("size", [1, 2, TOO_MANY])
@pytest.mark.parametrize(("jobs", "spin"), [(50_000, 0), (2000, 5000), (50, 300_000)])
def test_each_item_is_done_once_before_the_job_ends(size, jobs, spin):
    team.resize(size)
    assert miscounted_jobs(jobs, spin) == 0


def test_several_threads_may_call_at_once():
    team.resize(3)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(miscounted_jobs, [5000] * 4, [1000] * 4)) == [0] * 4


@kernel
def share_again(item, wrong):
    wrong[item] = miscounted_jobs(30, np.int64(0))


def test_an_item_may_share_its_own_work():
    team.resize(3)
    wrong = np.ones(50, np.int64)
    kernel(lambda wrong: team.share(share_again, len(wrong), (wrong,)))(wrong)
    assert not wrong.any()


@kernel
def allocate(item, sizes):
    sizes[item] = np.ones(sizes[item]).sum()


def test_an_item_that_raises_fails_its_job_and_no_other():
    team.resize(3)
    run = kernel(lambda sizes: team.share(allocate, len(sizes), (sizes,)))
    for sizes in ([-1], [1000, -1] * 20):
        with pytest.raises(RuntimeError, match="A kernel failed"):
            run(np.array(sizes))
    run(np.array([1000] * 40))


def test_the_size_bounds_the_threads_at_work_from_any_caller():
    team.resize(TOO_MANY)
    soon(lambda: all_meet(np.zeros(TOO_MANY, np.int64)))
    team.resize(2)
    time.sleep(0.3)
    with ThreadPoolExecutor(1) as pool:
        soon(lambda: pool.submit(all_meet, np.zeros(2, np.int64)).result())
        time.sleep(0.3)
        assert not pool.submit(all_meet, np.zeros(3, np.int64)).result()


def test_a_helper_that_keeps_the_caller_waiting_rests_and_comes_back():
    """A nap stands for a lost core. The caller nearly always takes the first item."""
    team.resize(2)
    before = team.rests()
    soon(lambda: all_meet(np.array([0, 30_000])) and team.rests() > before)
    soon(lambda: all_meet(np.zeros(2, np.int64)))


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs another thread's clock")
def test_idle_helpers_use_no_cpu():
    team.resize(TOO_MANY)
    miscounted_jobs(100, 10_000)
    helpers = [thread for thread in threading.enumerate() if thread.name.startswith("kernel helper")]

    def used():
        return [time.clock_gettime_ns(time.pthread_getcpuclockid(helper.ident)) for helper in helpers]

    def still():
        before = used()
        time.sleep(0.3)
        return used() == before

    assert len(helpers) >= TOO_MANY - 1
    soon(still)


FORK_AND_EXIT = """
import os, torch
from transom_kernels.cpu.backend import CpuBackend
backend = CpuBackend(torch.float32, threads=5)
x, gain = torch.ones(64, 4096), torch.ones(4096)
expected = backend.norm(x, gain, 0.1).numpy()
if (child := os.fork()) == 0:
    os._exit(int((backend.norm(x, gain, 0.1).numpy() != expected).any()))
assert os.waitpid(child, 0)[1] == 0
backend.norm(x, gain, 0.1)
"""


def test_a_fork_works_without_helpers_and_the_interpreter_exits_while_they_spin():
    done = subprocess.run([sys.executable, "-c", FORK_AND_EXIT], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
