"""A model that is open on a provider."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_qmoe.files.tensors import tensors_of
from onnx_qmoe.machine import free_memory
from onnx_qmoe.runtime.client import Feeds, Runtime
from onnx_qmoe.runtime.models import open_model
from onnx_qmoe.runtime.room import TooLarge
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.text import size

_MEMORY_OVERHEAD = 1.3  # the host keeps packed copies, and needs room for activations


class Session:
    """`file`, if it holds this very model, is loaded as a user would load it."""

    def __init__(
        self,
        runtime: Runtime,
        model: ir.Model,
        provider: Provider,
        in_place: dict[str, str],
        scratch: Path,
        file: Path | None = None,
    ) -> None:
        self._runtime, self._in_place, self.is_the_file = runtime, in_place, file is not None
        self._types = {value.name: value.dtype for value in model.graph.inputs}
        needed = _MEMORY_OVERHEAD * sum(tensor.nbytes for tensor in tensors_of(model))
        runtime.close()
        if provider.device == "cpu" and needed > (free := free_memory()):
            raise TooLarge(f"it needs about {size(needed)} of memory, and {size(free)} are free")
        self.placed = runtime.open(file, provider) if file else open_model(runtime, model, provider, scratch)

    def run(self, feeds: Feeds, wanted: Sequence[str] = (), carry: dict[str, str] | None = None) -> Feeds:
        """Feeds are cast to the model's types, which a stand-in may have changed."""
        cast = {n: a.astype(dtype.numpy()) for n, a in feeds.items() if (dtype := self._types.get(n)) is not None}
        return self._runtime.run(cast, self._in_place, wanted, carry)
