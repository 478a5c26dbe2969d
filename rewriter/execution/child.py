"""Calls our own functions in a child process, for libraries that are large, print, or may crash."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import psutil

from onnx_qmoe.errors import QMoEError
from onnx_qmoe.progress import Progress, ProgressCallback
from onnx_qmoe.text import first_line


class ChildFailure(Exception):
    """The function raised something other than our own errors, or its process died."""


class Child:
    """The process starts with the first call, and again after it has died.

    Its temporary files go to `scratch`, since it is killed with no chance to remove them.
    """

    def __init__(self, scratch: Path, environment: Mapping[str, str] | None = None, folder: Path | None = None) -> None:
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path if path)
        self._environment = {**os.environ, **(environment or {}), "ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": paths}
        self._environment["TMPDIR"] = str(scratch.absolute())
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()

    def start(self) -> subprocess.Popen[bytes]:
        if self._process is None:
            self._log.truncate(self._log.seek(0))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment,
                cwd=self._folder,
            )
        return self._process

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(OSError):
                self._process.communicate()
            self._process = None

    def call(self, module: str, function: str, *arguments: Any, progress: ProgressCallback | None = None) -> Any:
        """With `progress`, the function gets a callback under that name too."""
        process = self.start()
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(OSError):  # if it is dead, the answer says so
            pickle.dump((module, function, arguments, progress is not None), process.stdin)
            process.stdin.flush()
        while True:
            try:
                reply = pickle.load(process.stdout)
            except (EOFError, pickle.UnpicklingError):
                raise self._death(process) from None
            if isinstance(reply, Exception):
                raise reply
            if progress is None or not isinstance(reply, Progress):
                return reply
            progress(reply)

    @contextlib.contextmanager
    def within(self, seconds: float) -> Any:
        """A call that takes longer fails."""
        timer = threading.Timer(seconds, self.start().kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _death(self, process: subprocess.Popen[bytes]) -> ChildFailure:
        status = process.wait()
        self.stop()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines()
        cause = first_line(said[-1]) if said and status != -9 else "it ran out of memory or time"
        return ChildFailure(f"its process ended with status {status}: {cause}")


def _end_with_the_parent() -> None:
    psutil.Process(os.getppid()).wait()
    os._exit(1)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    if sys.platform != "win32":
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # or Ctrl-\ would leave a core file with the model in it
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    requests, replies, lock = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library that asks a question gets no answer
    os.dup2(2, 1)  # and whatever it prints stays out of the replies
    failure = importlib.import_module(__spec__.name).ChildFailure  # under the name that the parent knows

    def send(reply: Any) -> None:
        with lock:
            replies.write(pickle.dumps(reply))
            replies.flush()

    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            module, function, arguments, has_progress = pickle.load(requests)
            try:
                reply = getattr(importlib.import_module(module), function)(
                    *arguments, **({"progress": send} if has_progress else {})
                )
            except QMoEError as error:
                reply = error
            except Exception as error:
                reply = failure(first_line(error))
            send(reply)


if __name__ == "__main__":
    _serve()
