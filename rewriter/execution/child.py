"""Calls our own functions in a child process, for libraries that are large, print, or may crash.

This module is also the child's main program, so it imports little.
"""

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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import psutil

from onnx_qmoe.errors import QMoEError
from onnx_qmoe.progress import Progress, ProgressCallback
from onnx_qmoe.text import first_line

_KILLED = -9  # a process's status
_START = f"import sys; from {__name__} import serve; serve(parent=int(sys.argv[1]))"


class ChildFailure(Exception):
    """The function raised something other than our own errors, or its process died."""

    def __init__(self, text: str, errno: int | None = None) -> None:
        super().__init__(text, errno)
        self.text, self.errno = text, errno

    def __str__(self) -> str:
        return first_line(self.text)


class ChildCrash(ChildFailure):
    """The process died."""


class ChildTimeout(ChildCrash):
    """The process was killed, since a call took too long."""


class Child:
    """The process starts with the first call, and again after it has died. It never outlives its parent.

    Its temporary files go to `scratch`, since it is killed with no chance to remove them.
    """

    def __init__(
        self, scratch: Path | None = None, environment: Mapping[str, str] | None = None, folder: Path | None = None
    ) -> None:
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path if path)
        self._environment = {**os.environ, **(environment or {}), "ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": paths}
        if scratch is not None:
            self._environment["TMPDIR"] = str(scratch.absolute())
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def start(self, *modules: str) -> subprocess.Popen[bytes]:
        """Starts the process, unless it runs. It imports these modules while the caller goes on."""
        if self._process is None:
            self._log.truncate(self._log.seek(0))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(os.getpid()), *modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=self._environment,
                cwd=self._folder,
            )
        return self._process

    def stop(self) -> None:
        """Ends the process, which gives its memory back."""
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(OSError):
                self._process.communicate()
            self._process = None

    def kill(self) -> None:
        """Ends a call that another thread is in, which then raises ChildCrash."""
        process = self._process
        if process is not None:
            process.kill()

    def call(self, module: str, function: str, *arguments: Any, progress: ProgressCallback | None = None) -> Any:
        """Returns what the function returns. With `progress`, it gets a callback under that name too."""
        process = self.start()
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(OSError):  # if it is dead, the reply says so
            pickle.dump((module, function, arguments, progress is not None), process.stdin, protocol=5)
            process.stdin.flush()
        while True:
            try:
                reply = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                raise self._crash(process) from None
            if isinstance(reply, Exception):
                raise reply
            if progress is None or not isinstance(reply, Progress):
                return reply
            progress(reply)

    @contextlib.contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        """Makes the block's calls raise ChildTimeout if they take longer."""
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            self.kill()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            yield
        except ChildCrash:
            if is_late.is_set():
                raise ChildTimeout(f"it takes over {seconds:g} s") from None
            raise
        finally:
            timer.cancel()

    def _crash(self, process: subprocess.Popen[bytes]) -> ChildCrash:
        status = process.wait()
        self.stop()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().splitlines()
        cause = "no message; it may have run out of memory"
        if said and status != _KILLED:
            cause = first_line(said[-1])
        return ChildCrash(f"its process aborted with status {status}: {cause}")


def _end_with(parent: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(timeout=1)
    os._exit(1)


def _reply_to(module: str, function: str, arguments: tuple, options: Mapping[str, Callable]) -> Any:
    try:
        return getattr(importlib.import_module(module), function)(*arguments, **options)
    except QMoEError as error:
        return error
    except OSError as error:
        return ChildFailure(str(error), error.errno)
    except Exception as error:
        return ChildFailure(str(error) or type(error).__name__)


def serve(parent: int) -> None:
    """Answers calls until the parent hangs up or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    if sys.platform != "win32":
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # or Ctrl-\ would leave a core file with the model in it
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()
    requests, replies, lock = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a library that asks a question gets no answer
    os.dup2(2, 1)  # and whatever it prints stays out of the replies
    for module in sys.argv[2:]:
        with contextlib.suppress(Exception):  # the first call meets it again, and reports it
            importlib.import_module(module)

    def send(reply: Any) -> None:
        with lock:
            pickle.dump(reply, replies, protocol=5)
            replies.flush()

    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            module, function, arguments, has_progress = pickle.load(requests)
            options = {}
            if has_progress:
                options["progress"] = send
            send(_reply_to(module, function, arguments, options))
