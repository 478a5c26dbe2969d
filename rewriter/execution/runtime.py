"""ONNX Runtime in a child process, where it can crash without harm and give all of its memory back."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_qmoe.execution.child import Child, ChildCrash, ChildFailure
from onnx_qmoe.execution.spilled import Held, Spilled
from onnx_qmoe.targets import PROVIDERS
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.text import first_line

Feeds = dict[str, np.ndarray]

ALL_CORES = 0  # as a number of threads
_SESSION = f"{__package__}.session"
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S*onnxruntime\S*\.(?:cc|h|cu):\d+ .*?\)(?: const)?(?: \[with .*?\])? "
)


class RuntimeFailure(Exception):
    """ONNX Runtime refused a model, or failed while running it."""


class RuntimeCrash(RuntimeFailure):
    """Its process died."""


class LoadFailure(RuntimeFailure):
    """The model does not load, so no other inputs would help."""


class Placement(NamedTuple):
    """The operators of an open model."""

    taken: list[str]  # by the provider that was asked for
    fallen: list[str]  # to the CPU


class Runtime(Child):
    """Holds one session at a time. The process starts at once, so that its imports overlap the caller's work."""

    def __init__(self) -> None:
        defaults = {name: value for each in PROVIDERS.values() for name, value in each.environment.items()}
        super().__init__(environment=defaults | os.environ)
        self.start(_SESSION)

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return self.call(_SESSION, "call", method, *arguments)
        except ChildCrash as crash:
            raise RuntimeCrash(f"ONNX Runtime failed: {crash}") from None
        except ChildFailure as failure:
            if failure.errno is not None:  # of our own files, such as a full disk
                raise OSError(failure.errno, os.strerror(failure.errno)) from None
            raise RuntimeFailure(first_line(_NOISE.sub("", failure.text))) from None

    def open(
        self,
        model: bytes | Path,
        provider: Provider,
        data_folder: Path | None = None,
        optimize: bool = True,
        prepack: bool = True,
        memory_pattern: bool = True,
        threads: int = ALL_CORES,
        entries: Mapping[str, str] | None = None,
    ) -> Placement:
        """Loads a serialized model or a file. `entries` are added to the session's configuration."""
        config: dict[str, str | bytes] = {"session.intra_op.allow_spinning": "0", **(entries or {})}
        if data_folder is not None:
            config["session.model_external_initializers_file_folder_path"] = os.fsencode(data_folder.absolute())
        if not prepack:
            config["session.disable_prepacking"] = "1"
        if isinstance(model, Path):
            model = model.absolute()
        where = provider.runtime_name, provider.plugin, dict(provider.options), provider.device
        return Placement(*self._ask("open", model, *where, optimize, memory_pattern, threads, config))

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        in_place: Mapping[str, str] | None = None,
        wanted: Sequence[str] = (),
        carry: Mapping[str, str] | None = None,
    ) -> Feeds:
        """Returns every output, or the `wanted` ones. `carry` keeps outputs in the child, as the next run's inputs."""
        return self._ask("run", dict(feeds), dict(in_place or {}), list(wanted), dict(carry or {}))

    def run_spilling(
        self,
        wave: Sequence[Mapping[str, Held]],
        types: Mapping[str, np.dtype],
        in_place: Mapping[str, str],
        folder: Path,
    ) -> list[dict[str, Held]]:
        """Runs each of the feeds, cast to `types`, a few at a time. Large arrays travel as files in `folder`."""
        results = self._ask("run_spilling", list(map(dict, wave)), dict(types), dict(in_place), folder)
        for array in (array for outputs in results for array in outputs.values()):
            if isinstance(array, Spilled):
                array.own()
        return results

    def timed(self, steps: Sequence[Feeds], in_place: Mapping[str, str], carry: Mapping[str, str]) -> list[float]:
        """Returns the seconds that each step takes. The outputs stay where they were computed."""
        return self._ask("timed", list(steps), dict(in_place), dict(carry))

    def peak_memory(self) -> int:
        """Returns the most resident bytes that the process has had, with the files that it mapped."""
        return self._ask("peak_memory")

    def close(self) -> None:
        """Drops the session."""
        if self.is_running:
            with contextlib.suppress(RuntimeCrash):  # it is gone either way
                self._ask("close")
