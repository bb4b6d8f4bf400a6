"""Workers outlive whatever their jobs do, and claims keep to their budget."""

import ctypes
import os
import signal
import threading
import time

import psutil
import pytest

from transom.errors import AbandonedError, OverloadedError, TooLargeError
from transom.frontend.claims import Claim, MemoryBudget
from transom.frontend.sandbox.jobs import JobError, Limits
from transom.frontend.sandbox.worker import Worker

LIMITS = Limits(seconds=0.2, nbytes=32 << 20)
MIB = 1 << 20


@pytest.fixture(scope="module")
def worker():
    return Worker(os.getpid)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ((ctypes.string_at, 8), "crashes its parser"),
        ((sum, range(10**15)), "longer than the limit of 0.2 seconds"),
        ((bytearray, 64 * MIB), "more than the limit of 32 MiB"),
        ((int, "a secret"), "failed with ValueError"),
    ],
    ids=["crash", "spin", "swell", "raise"],
)
def test_a_bad_job_is_named_and_leaves_the_worker_as_it_was(worker, job, cause):
    before = worker.run(os.getppid, limits=LIMITS, claim=Claim())
    with pytest.raises(JobError, match=cause) as raised:
        worker.run(*job, limits=LIMITS, claim=Claim())
    assert "secret" not in str(raised.value)
    assert worker.run(os.getppid, limits=LIMITS, claim=Claim()) == before == worker.pid


def test_time_spent_waiting_is_not_held_against_a_job(worker):
    worker.run(time.sleep, 0.5, limits=LIMITS, claim=Claim())


def test_closing_a_claim_ends_its_job(worker):
    claim = Claim()
    threading.Timer(0.1, claim.close).start()
    with pytest.raises(AbandonedError):
        worker.run(signal.pause, limits=LIMITS, claim=claim)
    assert not psutil.Process(worker.pid).children()
    assert worker.run(abs, -1, limits=LIMITS, claim=Claim()) == 1


def test_a_worker_that_was_killed_starts_again(worker):
    worker.start()
    process = psutil.Process(worker.pid)
    process.kill()
    while process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert worker.run(os.getppid, limits=LIMITS, claim=Claim()) != process.pid


def test_large_claims_leave_room_for_small_ones_and_those_for_replies():
    budget = MemoryBudget(64 * MIB)
    large, small, late = (Claim(budget) for _ in range(3))
    with pytest.raises(TooLargeError, match="With a test, this request needs 57 MiB"):
        large.add(57 * MIB, "a test")
    large.add(56 * MIB, "a test")
    with pytest.raises(OverloadedError):
        late.add(5 * MIB, "a test")
    small.add(4 * MIB, "a test")
    with pytest.raises(OverloadedError):
        late.add(1, "a test")
    small.add(4 * MIB, "a test", urgent=True)
    for claim in (large, small, late):
        claim.close()
        claim.release(MIB)
    assert budget.held == 0
