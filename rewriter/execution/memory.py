"""Shares out the memory: `--max-memory`, or a modest part of what is free."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.room import IDLE_GPU_RUNTIME, IDLE_RUNTIME, MIB, MemoryBudget
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.io.tensors import FileTensor
from onnx_qmoe.machine import free_memory
from onnx_qmoe.rules.graph.nodes import graphs_of
from onnx_qmoe.targets.target import Provider

_USUAL_MOST = 8 << 30  # on the host, and on a GPU
_IDLE_COMMAND = 140 * MIB
_CUPY = 700 * MIB  # its libraries and pinned buffers on the host; its buffers on the GPU
_GPU_CONTEXT = 550 * MIB
_BYTES_A_NODE = 12_000  # of a loaded graph, with what the rules know of it
_LEAST_WORK = 160 * MIB  # one chunk of weights on its way


class MemoryEstimate(NamedTuple):
    """The most that one step of a command must hold at once."""

    host: float = 0  # in the command's own process
    provider: Provider | None = None  # that runs a model
    heaviest: float = 0  # the footprint of that model's largest node
    activations: int = 0  # of one run


def _resident(model: ir.Model) -> int:
    graphs = graphs_of(model.graph)
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values()]
    inline = [t for t in tensors if t is not None and not isinstance(t, FileTensor) and t.dtype != ir.DataType.STRING]
    return _BYTES_A_NODE * sum(map(len, graphs)) + 2 * sum(tensor.nbytes for tensor in inline)


class Memory:
    """It counts by estimates, so that a limit that it names is one that it accepts."""

    def __init__(self, limit: int | None, models: Iterable[Loaded], uses_cupy: bool) -> None:
        self.limit = limit
        self._held = _IDLE_COMMAND + IDLE_RUNTIME + _CUPY * uses_cupy + sum(_resident(each.model) for each in models)
        self._free = free_memory() + _IDLE_COMMAND

    def room(self, *steps: MemoryEstimate) -> MemoryBudget:
        """Raises if the user's limit is too small for one of the steps."""
        held, work, gpu = self._held, float(_LEAST_WORK), 0
        for needs in steps:
            running = needs.heaviest + needs.activations
            if needs.provider is not None and needs.provider.free_memory is not None:
                wanted = max((self.limit or 0), _USUAL_MOST) - _GPU_CONTEXT - _CUPY
                gpu = min(needs.provider.free_memory() - _CUPY, max(gpu, wanted, int(2 * running) + IDLE_GPU_RUNTIME))
                held, running = self._held + IDLE_GPU_RUNTIME, running / 2  # what passes through the host
            work = max(work, needs.host, running)
        least = held + math.ceil(work)
        if self.limit is not None and self.limit < least:
            raise UsageError(f"--max-memory is too small: this needs at least {math.ceil(least / MIB)}MiB")
        share = self.limit or max(least, min(self._free // 2, _USUAL_MOST))
        return MemoryBudget(min(share, self._free) - held, gpu, max((needs.activations for needs in steps), default=0))
