"""Standard output and error for a process that may outlive its terminal or the reader of its pipe."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from onnx_qmoe.errors import OutputError

_NO_READER = (errno.EPIPE, errno.EIO, errno.EINVAL)  # the last is a closed pipe on Windows


class _Stream:
    """Drops what nobody can read any more. Results that are lost in another way, as to a full disk, are an error."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if text == "":  # click probes a stream with this, and would swallow the error
            return 0
        with self._guarded():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guarded():
            self._stream.flush()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with Path(os.devnull).open("wb") as nowhere:  # or Python would fail on the same text when it exits
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._holds_results and error.errno not in _NO_READER:
                raise OutputError(f"cannot write to standard output: {error.strerror}") from None


def guard_streams() -> None:
    if sys.stdout is not None:
        sys.stdout = _Stream(sys.stdout, holds_results=True)
    if sys.stderr is not None:
        sys.stderr = _Stream(sys.stderr, holds_results=False)
