"""How much of a model fits in memory at once. The factors are measured, and err on the large side."""

from __future__ import annotations

import dataclasses
import functools

import onnx_ir as ir

from onnx_qmoe.execution.client import RuntimeFailure
from onnx_qmoe.execution.cutting import Footprint
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.text import size

MIB = 1 << 20
IDLE_RUNTIME = 120 * MIB  # a child process
IDLE_GPU_RUNTIME = 900 * MIB  # one that has started a GPU: this much on the host, and as much there
_USUAL_SEGMENT, _USUAL_GPU_SEGMENT = 450 * MIB, 700 * MIB  # larger ones are no faster
_WAITING_GPU_RUNTIME = 550 * MIB  # one that has loaded a segment and not yet run it
_MOST_WORKERS = 5


class TooLarge(RuntimeFailure):
    """Something was measured before it was loaded, and does not fit."""


def footprint(provider: Provider, tensor: ir.TensorProtocol) -> float:
    if tensor.dtype == ir.DataType.STRING:
        return 0
    if provider.free_memory is not None:
        return tensor.nbytes
    # The host computes in float32, and keeps transposed or packed copies.
    return tensor.nbytes * (4 if tensor.dtype.is_floating_point() and tensor.dtype.bitwidth <= 16 else 2)


@dataclasses.dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a step may use, beyond what the command holds throughout."""

    host: int
    gpu: int = 0
    activations: int = 0  # of one run

    def footprint(self, provider: Provider) -> Footprint:
        return functools.partial(footprint, provider)

    def for_weights(self, provider: Provider) -> int:
        """With one process."""
        if provider.free_memory is None:
            return self.host - self.activations
        return self.gpu - IDLE_GPU_RUNTIME - self.activations

    def segment_limit(self, provider: Provider) -> int:
        return min(self.for_weights(provider), _USUAL_SEGMENT if provider.free_memory is None else _USUAL_GPU_SEGMENT)

    def workers(self, provider: Provider, heaviest: float) -> int:
        """How many processes may hold a segment each. Raises TooLarge if not even one can."""
        if heaviest > (room := self.for_weights(provider)):
            needed = size(heaviest + self.activations)
            raise TooLarge(f"one node needs {needed} of memory, and {size(max(0, room + self.activations))} are free")
        if provider.free_memory is None:  # loading is quick there, and running takes every core
            return 1
        on_the_gpu = (room - heaviest) // (_WAITING_GPU_RUNTIME + heaviest)
        on_the_host = (self.host - self.activations - heaviest / 2) // (_WAITING_GPU_RUNTIME + heaviest / 2)
        return 1 + int(max(0, min(_MOST_WORKERS - 1, on_the_gpu, on_the_host)))
