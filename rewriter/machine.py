"""What this machine has to spare."""

from __future__ import annotations

import os
from pathlib import Path

import psutil

_MOST_THREADS = 16


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def free_memory() -> int:
    """What this process can still take, within its container's limit too."""
    free = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        return free
