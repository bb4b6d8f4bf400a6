"""The memory, cores and files that this process may use, inside a container or not."""

import contextlib
import ctypes
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# Limit, usage, and the part of the usage that is reclaimable file cache: cgroup v2, then v1.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
]


def available_memory(root: Path = Path("/")) -> int:
    rooms = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        words = _words(group / "memory.stat")
        statistics = dict(zip(words[::2], words[1::2], strict=True))
        for limit_file, usage_file, cache_keys in _MEMORY_FILES:
            match _words(group / limit_file) + _words(group / usage_file):
                case [limit, usage] if limit.isdecimal():
                    rooms.append(int(limit) - int(usage) + sum(int(statistics.get(key, 0)) for key in cache_keys))
    return max(0, min(rooms))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, since the kernels saturate one. OMP_NUM_THREADS overrides it."""
    if (chosen := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(chosen):
        return int(chosen)
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _control_groups(root, "cpu"):
        match _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us"):
            case [quota, period] if quota.isdecimal():
                limits.append(int(quota) // int(period))
    return max(1, min(limits))


def raise_open_file_limit() -> None:
    """Each stream is a file descriptor, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 65_536 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def return_freed_memory() -> None:
    """glibc keeps what a process frees for that thread's own later use, so every thread's peak would add up."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it; a limit on any of them binds."""
    for line in _words(root / "proc/self/cgroup"):
        match line.split(":", 2):
            case [_, controllers, name] if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
