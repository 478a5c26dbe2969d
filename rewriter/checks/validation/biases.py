"""Finds the biases that another tool has lost. One may move the outputs by less than quantizing does."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.namesakes import QUANTIZED
from onnx_qmoe.editing.copying import live_nodes
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES

# The inputs that an operator adds to its result.
_ADDED = {
    "Add": (0, 1),
    "Sub": (0, 1),
    "Gemm": (2,),
    "Conv": (2,),
    "LayerNormalization": (2,),
    "SkipLayerNormalization": (3, 4),
    "SkipSimplifiedLayerNormalization": (3,),
    "BiasGelu": (1,),
    "FastGelu": (1,),
    "MatMulNBits": (5,),
}
_HOLDING_CODES = (*QUANTIZED, "QMoE")
_ROUNDING = 0.01


def lost_biases(before: ir.Model, after: ir.Model, replaced: Collection[ir.Node]) -> Iterator[str]:
    """The names of those that `after` lacks, where it has no new vector either into which a pass may have put them."""
    old = _vectors(live_nodes(before))
    new = _vectors(live_nodes(after))
    known, kept = _BySize(old.values()), _BySize(new.values())
    longest_new = max((len(vector) for vector in new.values() if vector not in known), default=0)
    for value, vector in old.items():
        is_added = any(index in _ADDED.get(node.op_type, ()) and node not in replaced for node, index in value.uses())
        if is_added and len(vector) > longest_new and vector not in kept:
            yield value.name or ""


def _vectors(nodes: Collection[ir.Node]) -> dict[ir.Value, np.ndarray]:
    """The stored vectors that these nodes read, but for zeros, shapes, and what belongs to quantized weights."""
    found = {}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            holds_codes = node.op_type in _HOLDING_CODES and index not in _ADDED.get(node.op_type, ())
            tensor = None if value is None or holds_codes else stored(value)
            if value is None or tensor is None or tensor.dtype not in (*FLOAT_TYPES, ir.DataType.INT32):
                continue
            if 1 < tensor.size == max(tensor.shape.numpy(), default=0) and tensor.numpy().any():
                found[value] = tensor.numpy().astype(np.float64).ravel()
    return dict(sorted(found.items(), key=lambda item: item[0].name or ""))


class _BySize:
    """Vectors, looked up as far as a narrower type keeps them."""

    def __init__(self, vectors: Collection[np.ndarray]) -> None:
        sizes = {len(vector) for vector in vectors}
        self._stacks = {size: np.stack([each for each in vectors if len(each) == size]) for size in sizes}

    def __contains__(self, vector: np.ndarray) -> bool:
        stack = self._stacks.get(len(vector))
        return stack is not None and bool(np.isclose(stack, vector, _ROUNDING, 1e-7).all(axis=1).any())
