"""MatMulNBits -> its codes, zero points and scales as one [N, K] weight."""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, describe, operand, optional_operand
from onnx_qmoe.rules.graph.views import Unpacked, View, Weight, filled
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.graph.weights import weight_of

_TYPES = {2: ir.DataType.UINT2, 4: ir.DataType.UINT4, 8: ir.DataType.UINT8}
_FROM_FLOAT = "start from the float export"


def packed_weight(node: ir.Node) -> Weight:
    rows, columns, block = (attribute(node, name, 0) for name in ("N", "K", "block_size"))
    bits, zero_points = attribute(node, "bits", 4), optional_operand(node, 3)
    if optional_operand(node, 4) is not None:
        raise Mismatch(f"{describe(node)} reorders its columns by g_idx, which QMoE cannot", _FROM_FLOAT, node)
    if attribute(node, "weight_prepacked"):
        raise Mismatch(f"the codes of {describe(node)} are prepacked for one provider", _FROM_FLOAT, node)
    if bits not in _TYPES:
        raise Mismatch(f"{describe(node)} has {bits}-bit codes", _FROM_FLOAT, node)
    try:
        shape, blocks = (rows, columns), -(-columns // block)
        codes = _codes(operand(node, 1), bits, rows, blocks * block).taken(1, slice(columns))
        scales = _stored_view(operand(node, 2)).reshaped((rows, blocks)).spread(shape, (1, block))
        if zero_points is None:
            return Weight(codes, filled(1 << (bits - 1), "uint8", shape), (scales,))
        return Weight(codes, _zero_points(zero_points, bits, rows, blocks).spread(shape, (1, block)), (scales,))
    except (ValueError, ZeroDivisionError):
        raise Mismatch(f"the tensors of {describe(node)} do not fit its attributes", _FROM_FLOAT, node) from None


def _stored_view(value: ir.Value) -> View:
    weight = weight_of(value)
    if len(weight.views) > 1:
        raise ValueError
    return weight.values


def _zero_points(value: ir.Value, bits: int, rows: int, blocks: int) -> View:
    view = _stored_view(value)
    if view.tensor.dtype != ir.DataType.UINT8:
        return view.reshaped((rows, blocks))
    per_byte = 8 // bits
    return _codes(value, bits, rows, -(-blocks // per_byte) * per_byte).taken(1, slice(blocks))


def _codes(value: ir.Value, bits: int, rows: int, columns: int) -> View:
    view = _stored_view(value).reshaped((rows * columns * bits // 8,))
    if view.tensor.dtype != ir.DataType.UINT8 or view.axes[0] != range(len(view.axes[0])):
        raise ValueError
    if bits == 8:
        return view.reshaped((rows, columns))
    first = view.offset * 8 // bits
    whole = View.of(_unpacked(view.tensor, bits))
    return whole.taken(0, slice(first, first + rows * columns)).reshaped((rows, columns))


@memoized
def _unpacked(tensor: ir.TensorProtocol, bits: int) -> Unpacked:
    """The tensor's codes, which must be the same object each time: views tell tensors apart by their identity."""
    return Unpacked(tensor, _TYPES[bits], [tensor.size * 8 // bits])
