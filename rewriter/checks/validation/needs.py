"""The memory that validating a model takes, known before any weight is read."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

from onnx_qmoe.checks.validation.samples import Samples
from onnx_qmoe.execution.cutting import Cutter
from onnx_qmoe.execution.memory import MemoryEstimate
from onnx_qmoe.execution.room import footprint
from onnx_qmoe.ops.site import QuantizedNode, Replacement
from onnx_qmoe.targets import HOST
from onnx_qmoe.targets.target import Provider

_BYTES_A_WEIGHT = 20  # of a matrix that is quantized or compared in one piece


def whole_matrix_bytes(nodes: Iterable[Replacement | QuantizedNode]) -> int:
    return _BYTES_A_WEIGHT * max((math.prod(each.shape) for node in nodes for each in node.projections), default=0)


def uncut_bytes(nodes: Iterable[Replacement | QuantizedNode]) -> int:
    """For the largest matrix of a format that cannot be cut by rows."""
    return whole_matrix_bytes(node for node in nodes if not node.projections[0].scheme.can_be_cut)


def _node_bytes(node: Replacement | QuantizedNode, provider: Provider) -> float:
    if provider.free_memory is None and not HOST.runs(node.precision):  # it runs as a float32 decode
        return 8 * node.experts * sum(math.prod(each.shape) for each in node.projections)
    return 3 * sum(each.scheme.nbytes(node.experts, each.shape) for each in node.projections)


def validation_needs(
    samples: Samples, nodes: Sequence[Replacement | QuantizedNode], providers: Sequence[Provider]
) -> list[MemoryEstimate]:
    original = Cutter(samples.loaded.model, (), functools.partial(footprint, providers[0])).heaviest()
    needs = [MemoryEstimate(uncut_bytes(nodes), providers[0], original, samples.activations)]
    return needs + [
        MemoryEstimate(0, each, max((_node_bytes(node, each) for node in nodes), default=0), samples.activations)
        for each in providers
    ]
