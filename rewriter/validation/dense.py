"""Checks the quantized operators outside the experts."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.scheme import Packed, Scheme
from onnx_qmoe.dense import plain_matrix
from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.files.tensors import read_bytes
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import attribute, describe, optional_operand
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.validation.pairing import DensePair
from onnx_qmoe.validation.weights import fit_of

_ROWS_AT_ONCE = 2048
_LARGEST_OUTPUT_ERROR = 0.6


def original_matrix(pair: DensePair) -> Weight | None:
    producer = pair.original.producer()
    product = plain_matrix(producer) if producer is not None else None
    return product.matrices[0] if product else None


def weight_fault(node: ir.Node, original: Weight) -> str | None:
    """For a MatMulNBits in its plain form; other forms are judged by their output alone."""
    codes, scales, zeros = (stored(v) if (v := optional_operand(node, i)) else None for i in (1, 2, 3))
    plain = not attribute(node, "weight_prepacked") and optional_operand(node, 4) is None
    if (
        node.op_type != "MatMulNBits"
        or codes is None
        or scales is None
        or not plain
        or (zeros and zeros.dtype != ir.DataType.UINT8)
    ):
        return None
    rows, block = attribute(node, "N"), attribute(node, "block_size")
    if (rows, attribute(node, "K")) != original.shape:
        return f"{describe(node)} has other sizes than the matrix that it replaces"
    scheme = Scheme("int", attribute(node, "bits", 4), block, zeros is not None, False, scales.dtype.numpy())
    for first in range(0, rows, _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, rows - first)
        arrays = [
            tensor
            and read_bytes(tensor, first * (tensor.nbytes // rows), count * (tensor.nbytes // rows))
            .view(tensor.dtype.numpy())
            .reshape(1, count, -1)
            for tensor in (codes, scales, zeros)
        ]
        decoded = decode(Packed(*arrays), (count, -(-original.shape[1] // block) * block), scheme)[0]
        wanted = read_weight(original.taken(0, slice(first, first + count)))
        if not (fit := fit_of(np.ascontiguousarray(decoded[:, : wanted.shape[1]]), wanted, scheme)).is_sound:
            return (
                f"the weights of {describe(node)} are {fit.error:.1%} off, where their format costs {fit.expected:.1%}"
            )
    return None


def output_fault(node: ir.Node, error: float) -> str | None:
    if error <= _LARGEST_OUTPUT_ERROR:
        return None
    return f"on the original's own input {describe(node)} is {min(error, 99):.0%} off, more than quantizing explains"
