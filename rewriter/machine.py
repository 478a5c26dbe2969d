"""What this machine has to spare."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

import psutil

_MOST_THREADS = 16
_CGROUP = Path("/sys/fs/cgroup")
# The limit's file, the statistics' file and the key of the memory in use, for cgroup v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def usable_threads() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def thread_count() -> int:
    return min(usable_threads(), _MOST_THREADS)


def free_memory() -> int:
    """Returns the bytes that this process can still take within its container, counting the page cache as free."""
    free = psutil.virtual_memory().available
    for limit, statistics, used in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no container, or one with no limit
            counts = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free = min(free, int((_CGROUP / limit).read_text()) - int(counts[used]))
    return free
