"""Puts files and their names on the disk, so that they outlive a power cut."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_UNSUPPORTED_FOR_A_FOLDER = _UNSUPPORTED | {errno.EACCES, errno.EPERM, errno.EBADF, errno.EISDIR, errno.EROFS}
_SECONDS_BETWEEN_PASSES = 0.2


def _flush(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # its fsync stops at the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno != errno.ENOTTY:  # as some network disks say that they lack it
                raise


def _sync(path: Path, flags: int, unsupported: set[int]) -> None:
    try:
        descriptor = os.open(path, flags)
        try:
            _flush(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in unsupported:
            raise


def sync_file(path: Path) -> None:
    """Syncs a file's content, and raises if the disk did not take it."""
    _sync(path, os.O_RDWR, _UNSUPPORTED)  # Windows flushes only what is open for writing


def sync_folder(folder: Path) -> None:
    """Syncs the names in a folder, where the system can. Windows and some file systems cannot."""
    _sync(folder, os.O_RDONLY, _UNSUPPORTED_FOR_A_FOLDER)


def sync_parents(path: Path) -> None:
    """Syncs each folder that leads to `path` on its disk, since any of them may be new."""
    real = path.resolve()
    disk = real.stat().st_dev
    for folder in real.parents:
        if folder.stat().st_dev != disk:
            return
        sync_folder(folder)


def sync_tree(folder: Path) -> None:
    """Syncs a folder and all that it holds."""
    for root, _, names in os.walk(folder, topdown=False):
        for name in names:
            sync_file(Path(root, name))
        sync_folder(Path(root))


def files_under(folder: Path) -> Iterator[Path]:
    for root, _, names in os.walk(folder):
        yield from (Path(root, name) for name in names)


class Writeback:
    """Syncs a folder's files while they are written and checked, so that little is left for the last sync."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._synced: dict[Path, int] = {}  # each file's time of change when its last sync began
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="writeback", daemon=True)
        self._failure: OSError | None = None

    def start(self) -> None:
        # On Windows our handle would lock ONNX Runtime out, and the system writes back within seconds anyway.
        if sys.platform != "win32":
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()

    def finish(self) -> None:
        """Syncs the rest. Raises for an earlier failure too, since Linux reports a lost write only once."""
        self.stop()
        if self._failure is not None:
            raise self._failure
        sync_tree(self._folder)

    def _run(self) -> None:
        try:
            while not self._stopping.wait(_SECONDS_BETWEEN_PASSES):
                self._sync_changed_files()
        except OSError as error:
            self._failure = error

    def _sync_changed_files(self) -> None:
        for file in files_under(self._folder):
            if self._stopping.is_set():
                return
            with contextlib.suppress(FileNotFoundError):  # a second attempt removes the files of the first
                changed = file.stat().st_mtime_ns
                if self._synced.get(file) != changed:
                    self._synced[file] = changed
                    sync_file(file)
