"""The exporter's process, which keeps torch and the Hub's client out of ours."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.child import Child
from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.exporting.needs import Outline
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.targets.target import Export

_HUB, _MOBIUS = f"{__package__}.hub", f"{__package__}.mobius_export"
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}


class Reference(NamedTuple):
    """A miniature, and what transformers computes with it."""

    checkpoint: Checkpoint
    tokens: list[int]
    logits: dict[int | None, np.ndarray]  # under None; under a sliding window's size, those of a context within it


class Exporter(Child):
    def __init__(self, scratch: Path) -> None:
        for module in ("mobius", "torch", "transformers", "huggingface_hub"):
            if importlib.util.find_spec(module) is None:
                raise UsageError(
                    f'convert needs {module}; install onnx-qmoe with its export extra: pip install ".[export]"'
                )
        super().__init__(scratch, _ENVIRONMENT)

    def find(self, name: str) -> Checkpoint:
        return self.call(_HUB, "find", name)

    def front_matter(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return self.call(_HUB, "front_matter", checkpoint)

    def download(self, checkpoint: Checkpoint, progress: ProgressCallback) -> None:
        self.call(_HUB, "download", checkpoint, progress=progress)

    def outline(self, checkpoint: Checkpoint) -> Outline:
        return self.call(_MOBIUS, "outline", checkpoint)

    def make_reference(self, checkpoint: Checkpoint, folder: Path) -> Reference:
        return self.call(_MOBIUS, "make_reference", checkpoint, folder)

    def export(
        self, checkpoint: Checkpoint, how: Export, folder: Path, progress: ProgressCallback | None = None
    ) -> None:
        self.call(_MOBIUS, "export", checkpoint, how, folder, progress=progress)
