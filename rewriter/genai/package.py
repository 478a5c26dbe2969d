"""The installed onnxruntime-genai, if there is one."""

from __future__ import annotations

import contextlib
import importlib.util
from importlib import metadata
from pathlib import Path
from typing import Any

from onnx_qmoe.execution.child import Child, ChildFailure
from onnx_qmoe.execution.placement import clashing_runtimes
from onnx_qmoe.targets.target import Provider


def is_installed() -> bool:
    return importlib.util.find_spec("onnxruntime_genai") is not None


def has_provider(provider: Provider) -> bool:
    """Whether the installed build has a provider. Every build has the one that needs no device."""
    if provider.serving.package is not None:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return bool(metadata.version(provider.serving.package))
    return not provider.needs_device


class Genai(Child):
    """`obstacle` says why it cannot be asked. It works in `scratch`, where a config's profiles then go."""

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch, folder=scratch)
        self.version: str | None = None
        self.obstacle: str | None = None
        if not is_installed():
            self.obstacle = "onnxruntime-genai is not installed"
            return
        try:
            self.version = self.ask("version")
        except ChildFailure as failure:
            self.obstacle = f"onnxruntime-genai does not import ({clashing_runtimes() or failure})"

    def ask(self, function: str, *arguments: Any) -> Any:
        return self.call(f"{__package__}.worker", function, *arguments)

    def has_type(self, model_type: str) -> bool:
        return bool(self.ask("has_type", model_type))
