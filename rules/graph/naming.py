"""What to call a finding, and how large it is. Names are only ever shown, never matched on."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import operands, values_behind


def _stored_matrices(anchors: Iterable[ir.Value]) -> dict[ir.Value, ir.TensorProtocol]:
    tensors = {value: stored(value) for value in values_behind(list(anchors)[::-1], operands)}
    return {value: tensor for value, tensor in tensors.items() if tensor is not None and len(tensor.shape) > 1}


def identify(anchors: Iterable[ir.Value], node: ir.Node) -> dict[str, Any]:
    """The fields of a Finding that ends at this node and whose weights are these static values."""
    tensors = _stored_matrices(anchors)
    aliases = tuple(value.name or "" for value in tensors)
    prefix = os.path.commonprefix(aliases)  # noqa: RUF071, since these are no paths
    scope = prefix[: max(0, prefix.rfind("."), prefix.rfind("/"))]
    return {
        "name": scope or node.name or node.outputs[0].name or node.op_type,
        "aliases": aliases,
        "node": node,
        "weight_bytes": sum(tensor.nbytes for tensor in tensors.values()),
    }
