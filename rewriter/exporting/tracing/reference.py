"""Runs a checkpoint in transformers, reading each weight only while it is needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.exporting.graph import Reference
from onnx_qmoe.exporting.tracing import models
from onnx_qmoe.exporting.tracing.stored import Stored, aten
from onnx_qmoe.exporting.tracing.vision import drawn_image

_LINEAR = (aten.linear, aten.matmul, aten.bmm)


class _Range(TorchDispatchMode):  # type: ignore[misc]
    """Keeps the largest value that a weight multiplies or gives."""

    def __init__(self) -> None:
        super().__init__()
        self.largest = 0.0

    def see(self, tensor: torch.Tensor) -> None:
        if tensor.numel() and not isinstance(tensor, Stored):
            self.largest = max(self.largest, float(tensor.abs().max()))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket in _LINEAR and isinstance(args[1], Stored):
            self.see(args[0])
            self.see(result)
        return result


@torch.inference_mode()  # type: ignore[untyped-decorator]
def reference(checkpoint: Checkpoint, tokens: Sequence[int]) -> Reference:
    config = models.read_config(checkpoint)
    model = models.load(checkpoint, config, models.tensors_of(checkpoint, config), torch.float32)
    boundaries: list[np.ndarray] = []
    seen = _Range()

    def keep(hidden: torch.Tensor, _: str | None) -> torch.Tensor:
        boundaries.append(hidden.numpy().copy())
        seen.see(hidden)
        return hidden

    models.watch_layers(model, keep)
    with seen:
        logits = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]
        image = drawn_image(model) if models.has_vision(config) else None
    return Reference(tokens, logits.numpy(), boundaries, seen.largest, image)
