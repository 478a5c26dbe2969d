"""Shares out `--max-memory`, or a modest part of what is free. The factors are measured, and err on the large side."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.assembling import is_widened
from onnx_qmoe.execution.cutting import Cutter
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.io.tensors import is_on_disk, tensors_of
from onnx_qmoe.machine import free_memory
from onnx_qmoe.ops.site import QuantizedNode, Replacement
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.rules.graph.nodes import graphs_of
from onnx_qmoe.rules.graph.shapes import width
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.text import size

MIB = 1 << 20
_USUAL_MOST = 8 << 30  # on the host, and on a GPU
_IDLE_COMMAND = 140 * MIB
_IDLE_RUNTIME = 120 * MIB  # a child process
_IDLE_GPU_RUNTIME = 900 * MIB  # one that has started a GPU: this much on the host, and as much there
_WAITING_GPU_RUNTIME = 550 * MIB  # one that has loaded a segment and not yet run it
_CUPY = 700 * MIB  # its libraries and pinned buffers on the host; its buffers on the GPU
_GPU_CONTEXT = 550 * MIB
_LEAST_WORK = 160 * MIB  # one chunk of weights on its way
_USUAL_SEGMENT, _USUAL_GPU_SEGMENT = 450 * MIB, 700 * MIB  # larger ones are no faster
_MOST_WORKERS = 5
_BYTES_A_NODE = 12_000  # of a loaded graph, with what the rules know of it
_BYTES_A_WEIGHT = 20  # of a matrix that is quantized or compared in one piece
_LEAST_BYTES_A_TOKEN = 16 << 10
BYTES_A_LOGIT = 12
ATTENTION_BYTES_A_TOKEN = 256 << 10  # in a sequence of a few hundred


class TooLarge(RuntimeFailure):
    """Something was measured before it was loaded, and does not fit."""


def footprint(provider: Provider, tensor: ir.TensorProtocol) -> float:
    """Returns the memory that a tensor takes once a provider has loaded it."""
    if tensor.dtype == ir.DataType.STRING:
        return 0
    if provider.free_memory is not None:
        return tensor.nbytes
    # The host computes in float32, and keeps transposed or packed copies.
    if tensor.dtype.is_floating_point() and tensor.dtype.bitwidth <= 16:
        return 4 * tensor.nbytes
    return 2 * tensor.nbytes


def segment_footprint(provider: Provider, tensor: ir.TensorProtocol) -> float:
    """Returns the same for a segment, in which float matrices are not packed."""
    if provider.free_memory is None and is_widened(tensor):
        return 1.2 * tensor.nbytes
    return footprint(provider, tensor)


def whole_footprint(provider: Provider, *models: ir.Model) -> float:
    return sum(footprint(provider, tensor) for model in models for tensor in tensors_of(model))


def bytes_a_token(model: ir.Model, layers: Iterable[MoeLayer], vocabulary: int | None = None) -> int:
    """Estimates the largest activations of a float model with these layers, in a short sequence.

    An output whose width is neither declared nor inferred is taken to be as wide as the vocabulary.
    """
    with remembering():
        sizes = [BYTES_A_LOGIT * (width(value) or vocabulary or 0) for value in model.graph.outputs]
    for layer in layers:
        if layer.copies_weights:
            sizes.append(12 * layer.routing.k * layer.hidden * layer.intermediate)
        elif layer.region is not None:
            sizes.append(4 * len(layer.experts) * (layer.hidden + 3 * layer.intermediate))
    return max([_LEAST_BYTES_A_TOKEN, *sizes])


def whole_matrix_bytes(nodes: Iterable[Replacement | QuantizedNode]) -> int:
    """Estimates what it takes to work on the largest matrix in one piece."""
    return _BYTES_A_WEIGHT * max((math.prod(each.shape) for node in nodes for each in node.projections), default=0)


def uncut_bytes(nodes: Iterable[Replacement | QuantizedNode]) -> int:
    """Estimates the same for the formats that cannot be cut by rows."""
    return whole_matrix_bytes(node for node in nodes if not node.projections[0].scheme.can_be_cut)


class MemoryEstimate(NamedTuple):
    """The most that one step of a command must hold at once."""

    host: float = 0  # in the command's own process
    provider: Provider | None = None  # that runs a model
    heaviest: float = 0  # the footprint of that model's largest node
    activations: int = 0  # of one run

    @property
    def is_on_a_gpu(self) -> bool:
        return self.provider is not None and self.provider.free_memory is not None


def estimate_run(model: ir.Model, provider: Provider, activations: int = 0, host: float = 0) -> MemoryEstimate:
    """Estimates a run in the smallest segments that the model can be cut into."""
    heaviest = Cutter(model, (), functools.partial(segment_footprint, provider)).heaviest()
    return MemoryEstimate(host, provider, heaviest, activations)


@dataclasses.dataclass(frozen=True)
class MemoryBudget:
    """The bytes that a step may use, beyond what the command holds throughout."""

    host: int
    gpu: int = 0
    activations: int = 0  # of one run

    def for_weights(self, provider: Provider) -> int:
        """Returns what is left for the weights of one session."""
        if provider.free_memory is None:
            return self.host - self.activations
        return self.gpu - _IDLE_GPU_RUNTIME - self.activations

    def holds_whole(self, provider: Provider, *models: ir.Model) -> bool:
        return whole_footprint(provider, *models) <= self.for_weights(provider)

    def segment_limit(self, provider: Provider) -> int:
        if provider.free_memory is None:
            return min(self.for_weights(provider), _USUAL_SEGMENT)
        return min(self.for_weights(provider), _USUAL_GPU_SEGMENT)

    def workers(self, provider: Provider, heaviest: float) -> int:
        """Returns how many processes may hold a segment each. Raises TooLarge if not even one can."""
        available = self.for_weights(provider)
        if heaviest > available:
            needed, free = size(heaviest + self.activations), size(max(0, available + self.activations))
            raise TooLarge(f"one node needs {needed} of memory, and {free} are free")
        if provider.free_memory is None:  # loading is quick there, and running takes every core
            return 1
        on_the_gpu = (available - heaviest) // (_WAITING_GPU_RUNTIME + heaviest)
        on_the_host = (self.host - self.activations - heaviest / 2) // (_WAITING_GPU_RUNTIME + heaviest / 2)
        return 1 + int(max(0, min(_MOST_WORKERS - 1, on_the_gpu, on_the_host)))


def _resident(model: ir.Model) -> int:
    graphs = graphs_of(model.graph)
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values()]
    inline = [t for t in tensors if t is not None and not is_on_disk(t) and t.dtype != ir.DataType.STRING]
    return _BYTES_A_NODE * sum(map(len, graphs)) + 2 * sum(tensor.nbytes for tensor in inline)


class Memory:
    """One command's memory. It counts by estimates, so that a limit that it names is one that it accepts."""

    def __init__(self, limit: int | None, models: Iterable[Loaded], uses_cupy: bool) -> None:
        self.limit = limit
        self._held = _IDLE_COMMAND + _IDLE_RUNTIME + sum(_resident(each.model) for each in models)
        if uses_cupy:
            self._held += _CUPY
        self._free = free_memory() + _IDLE_COMMAND

    def _held_for(self, steps: Iterable[MemoryEstimate]) -> int:
        if any(step.is_on_a_gpu for step in steps):
            return self._held + _IDLE_GPU_RUNTIME
        return self._held

    def least(self, *steps: MemoryEstimate) -> int:
        """Returns the smallest limit that serves each of the steps."""
        work = float(_LEAST_WORK)
        for step in steps:
            running = step.heaviest + step.activations
            if step.is_on_a_gpu:
                running /= 2  # what passes through the host
            work = max(work, step.host, running)
        return self._held_for(steps) + math.ceil(work)

    def budget(self, *steps: MemoryEstimate) -> MemoryBudget:
        """Returns a budget that serves each of the steps. Raises if the user's limit is too small for one."""
        held, least, gpu = self._held_for(steps), self.least(*steps), 0
        for step in steps:
            if step.provider is not None and step.provider.free_memory is not None:
                usual = max(self.limit or 0, _USUAL_MOST) - _GPU_CONTEXT - _CUPY
                needed = int(2 * (step.heaviest + step.activations)) + _IDLE_GPU_RUNTIME
                gpu = min(step.provider.free_memory() - _CUPY, max(gpu, usual, needed))
        if self.limit is not None and self.limit < least:
            raise UsageError(f"--max-memory is too small: this needs at least {math.ceil(least / MIB)}MiB")
        share = self.limit or max(least, min(self._free // 2, _USUAL_MOST))
        return MemoryBudget(min(share, self._free) - held, gpu, max((step.activations for step in steps), default=0))


@dataclasses.dataclass(frozen=True)
class Resources:
    """What a command lends to each step that reads weights or runs a model."""

    runtime: Runtime
    device: Device
    memory: Memory
    scratch: Path
    progress: ProgressCallback | None
