"""A run's files in the system's temporary folder. What a killed run leaves there goes with the next."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from onnx_qmoe.errors import OutputError
from onnx_qmoe.io.staging import LOCK, SUFFIX, despite_an_interrupt, is_abandoned

_PREFIX = "onnx-qmoe-"
_FILES = "scratch"  # made once the lock is held
_SECONDS_TO_LOCK = 600


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Makes an empty folder that lasts for the block, and is locked meanwhile."""
    try:
        with contextlib.ExitStack() as cleanup:
            folder = Path(tempfile.mkdtemp(SUFFIX, _PREFIX))
            cleanup.callback(despite_an_interrupt, lambda: _remove(folder))
            cleanup.enter_context(filelock.FileLock(folder / LOCK))
            (folder / _FILES).mkdir()
            yield folder / _FILES
    except OSError as error:
        raise OutputError(f"cannot keep temporary files: {error.strerror}; set TMPDIR to a larger disk") from None


def clear_abandoned_scratch() -> None:
    """Removes the folders of this user's runs that no longer live."""
    with contextlib.suppress(OSError):  # there may be no temporary folder at all
        for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*{SUFFIX}"):
            with contextlib.suppress(OSError):  # its own run, or a third, has just removed it
                if _is_own_folder(folder) and _has_been_locked(folder) and is_abandoned(folder):
                    _remove(folder)


def _is_own_folder(path: Path) -> bool:
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode):
        return False
    return sys.platform == "win32" or status.st_uid == os.geteuid()  # Windows gives each user a temporary folder


def _has_been_locked(folder: Path) -> bool:
    """Whether the folder's run has had time to lock it, which it does a moment after making it."""
    return (folder / _FILES).exists() or time.time() - folder.stat().st_mtime > _SECONDS_TO_LOCK


def _remove(folder: Path) -> None:
    shutil.rmtree(folder / _FILES, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)  # also a file that a dying child has added meanwhile
