"""Seeded examples for the fuzz tests. TRANSOM_FUZZ_SECONDS makes each test go on to further seeds for that long."""

import itertools
import os
import random
import time


def generators(least):
    """One for each example. A long run may start from TRANSOM_FUZZ_SEED, so as not to repeat another."""
    deadline = time.monotonic() + float(os.environ.get("TRANSOM_FUZZ_SECONDS", 0))
    first = int(os.environ.get("TRANSOM_FUZZ_SEED", 0))
    for count in itertools.count():
        if count >= least and time.monotonic() > deadline:
            return
        yield random.Random(first + count)
