"""What to call a finding, and how large it is. Names are only ever shown, never matched on."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import operands


def _stored_matrices(anchors: Iterable[ir.Value]) -> dict[ir.Value, ir.TensorProtocol]:
    found, pending, seen = {}, list(anchors)[::-1], set()
    while pending:
        value = pending.pop()
        tensor, source = stored(value), value.producer()
        if tensor is not None:
            if len(tensor.shape) > 1:
                found[value] = tensor
        elif source is not None and source not in seen:
            seen.add(source)
            pending += operands(source)
    return found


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
