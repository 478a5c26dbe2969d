"""The exporter's process, which keeps torch and the Hub's client out of ours."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.child import Child
from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.exporting.graph import Reference, TracedDecoder
from onnx_qmoe.genai.samples import Expected
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.targets.target import Export

_HUB, _TRACING = f"{__package__}.hub", f"{__package__}.tracing"
_MOST_SECONDS = 120
_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1", "TOKENIZERS_PARALLELISM": "false"}


class Exporter(Child):
    def __init__(self, scratch: Path) -> None:
        for module in ("torch", "transformers", "huggingface_hub"):
            if importlib.util.find_spec(module) is None:
                raise UsageError(
                    f'a checkpoint needs {module}; install onnx-qmoe with its export extra: pip install ".[export]"'
                )
        super().__init__(scratch, _ENVIRONMENT)

    def find(self, name: str, revision: str | None) -> Checkpoint:
        return self.call(_HUB, "find", name, revision)

    def with_sizes(self, checkpoint: Checkpoint) -> Checkpoint:
        return self.call(_HUB, "with_sizes", checkpoint)

    def front_matter(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return self.call(_HUB, "front_matter", checkpoint)

    def download(self, checkpoint: Checkpoint, progress: ProgressCallback) -> None:
        self.call(_HUB, "download", checkpoint, progress=progress)

    def trace(self, checkpoint: Checkpoint, how: Export, tokenizer: Expected | None) -> TracedDecoder:
        return self.call(f"{_TRACING}.decoder", "trace", checkpoint, how, tokenizer)

    def reference(self, checkpoint: Checkpoint, tokens: Sequence[int]) -> Reference:
        return self.call(f"{_TRACING}.reference", "reference", checkpoint, tokens)

    def write_tiny(self, checkpoint: Checkpoint, folder: Path) -> Reference:
        return self.call(f"{_TRACING}.tiny", "write_tiny", checkpoint, folder)

    def settle_tokenizer(self, checkpoint: Checkpoint, folder: Path) -> Expected | None:
        with self.within(_MOST_SECONDS):  # a chat template is a program
            return self.call(f"{_TRACING}.tokenizer", "settle_tokenizer", checkpoint, folder)
