"""Opens data files for one read or write, or for a run of them."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Literal


class _Kept(threading.local):
    files: dict[str, tuple[Path, io.FileIO]] | None = None


_kept = _Kept()


@contextlib.contextmanager
def keeping_open() -> Iterator[None]:
    """Within this block, this thread's last file for reading and its last for writing stay open."""
    outer = _kept.files
    files = _kept.files = {}
    try:
        yield
    finally:
        _kept.files = outer
        for _, file in files.values():
            file.close()


@contextlib.contextmanager
def opened_at(path: Path, offset: int, mode: Literal["r", "r+"]) -> Iterator[io.FileIO]:
    """Opens a file at an offset. It is unbuffered, so a read or a write may be short."""
    files = _kept.files
    if files is None:
        with io.FileIO(path, mode) as file:
            file.seek(offset)
            yield file
        return
    if mode in files and files[mode][0] != path:
        _, other = files.pop(mode)
        other.close()
    if mode not in files:
        files[mode] = path, io.FileIO(path, mode)
    _, file = files[mode]
    file.seek(offset)
    yield file
