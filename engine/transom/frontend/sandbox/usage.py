"""How much memory this process uses. Only Linux tells its kinds apart; elsewhere, all that is resident counts."""

import resource
import sys

import psutil


def data_bytes() -> int:
    """What `RLIMIT_DATA` limits."""
    memory = psutil.Process().memory_info()
    return int(getattr(memory, "data", memory.rss))


def peak_private_bytes() -> int:
    """The most that has been resident, less the libraries' code."""
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return int(peak - getattr(psutil.Process().memory_info(), "shared", 0))
