"""Talks to the child process that runs ONNX Runtime."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.spilled import Held, Spilled
from onnx_qmoe.targets import PROVIDERS
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.text import first_line

Feeds = dict[str, np.ndarray]

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S*onnxruntime\S*\.(?:cc|h|cu):\d+ .*?\)(?: const)?(?: \[with .*?\])? "
)


class RuntimeFailure(Exception):
    """ONNX Runtime refused a model, or failed while running it."""


class RuntimeCrash(RuntimeFailure):
    """Its process died."""


class Placement(NamedTuple):
    """The operators of an open model."""

    taken: list[str]  # by the provider that was asked for
    fallen: list[str]  # to the CPU


class Runtime:
    """One session at a time. The process starts at once, so that its imports overlap the caller's work."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        environment = {name: value for each in PROVIDERS.values() for name, value in each.environment.items()}
        environment |= os.environ
        environment |= {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._log.close()

    def stop(self) -> None:
        """Give the child's memory back; the next call starts another."""
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(OSError):
                self._process.communicate()
            self._process = None

    def kill(self) -> None:
        """From any thread. A call that is under way raises RuntimeCrash."""
        if (process := self._process) is not None:
            process.kill()

    def _call(self, method: str, *arguments: Any) -> Any:
        process = self._process = self._process or self._start()
        assert process.stdin is not None and process.stdout is not None
        try:
            pickle.dump((method, arguments), process.stdin, protocol=5)
            process.stdin.flush()
            succeeded, result = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise self._death(process) from None
        if isinstance(result, OSError):
            raise result
        if not succeeded:
            raise RuntimeFailure(first_line(_NOISE.sub("", result)))
        return result

    def _death(self, process: subprocess.Popen[bytes]) -> Exception:
        status = process.wait()
        self.stop()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip()
        self._log.truncate(self._log.seek(0))
        last = first_line(said.splitlines()[-1]) if said else "no message; it may have run out of memory"
        if "ImportError" in last or "ModuleNotFoundError" in last:
            return UsageError(f"ONNX Runtime does not import ({last}); install onnxruntime-gpu>=1.32 again")
        return RuntimeCrash(f"ONNX Runtime aborted with status {status}: {last}")

    def open(
        self,
        model: bytes | Path,
        provider: Provider,
        data_folder: Path | None = None,
        optimize: bool = True,
        prepack: bool = True,
        entries: Mapping[str, str] | None = None,
    ) -> Placement:
        """`entries` are added to the session's configuration."""
        source = model if isinstance(model, bytes) else str(model.absolute())
        where = provider.runtime_name, provider.plugin, dict(provider.options), provider.device
        folder = data_folder and str(data_folder.absolute())
        return Placement(*self._call("open", source, *where, folder, optimize, prepack, dict(entries or {})))

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        in_place: Mapping[str, str] | None = None,
        wanted: Sequence[str] = (),
        carry: Mapping[str, str] | None = None,
    ) -> Feeds:
        """Every output, or the `wanted` ones. `carry` keeps outputs in the child, as inputs of the next run."""
        return self._call("run", dict(feeds), dict(in_place or {}), list(wanted), dict(carry or {}))

    def run_spilling(
        self, feeds: Mapping[str, Held], types: Mapping[str, np.dtype], in_place: Mapping[str, str], folder: Path
    ) -> dict[str, Held]:
        """Large arrays travel as files in `folder`. The feeds are cast to `types`."""
        sent = {name: (x.file, x.dtype, x.shape) if isinstance(x, Spilled) else x for name, x in feeds.items()}
        results = self._call("run_spilling", sent, dict(types), dict(in_place), str(folder))
        return {name: Spilled(*result) if isinstance(result, tuple) else result for name, result in results.items()}

    def timed(self, steps: Sequence[Feeds], in_place: Mapping[str, str], carry: Mapping[str, str]) -> list[float]:
        """The seconds that the runtime takes for each step. The outputs stay where they were computed."""
        return self._call("timed", list(steps), dict(in_place), dict(carry))

    def peak_memory(self) -> int:
        """The most resident bytes that the child has had, with the files that it mapped."""
        return self._call("peak_memory")

    def close(self) -> None:
        """Drop the session."""
        if self._process is not None:
            with contextlib.suppress(RuntimeCrash):  # it is gone either way
                self._call("close")
