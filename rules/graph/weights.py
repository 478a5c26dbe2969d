"""Follows a constant operand back to stored bytes, without reading them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import axes_of, constant, integers, is_overridable, overridden, stored
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import (
    attribute,
    contents_read,
    describe,
    op_of,
    operand,
    operands,
    optional_operand,
    producer_of,
)
from onnx_qmoe.rules.graph.operators import MEASURES
from onnx_qmoe.rules.graph.shapes import keeps_values
from onnx_qmoe.rules.graph.views import View, Weight
from onnx_qmoe.rules.graph.walks import memoized

_FOLD_FIRST = "fold the constant computation into an initializer, or export the weights as plain float tensors"


@memoized
def is_static(value: ir.Value) -> bool:
    """Whether the value comes from stored tensors alone."""
    node = value.producer()
    if value.const_value is not None or op_of(node) == "Constant":
        return True
    if node is None or not node.inputs or node.op_type in ("If", "Loop", "MatMul", "Gemm"):
        return False
    return all(source is None or is_static(source) for source in contents_read(node))


@memoized
def weight_of(value: ir.Value) -> Weight:
    """A view of a static value. Raises Mismatch for a computation that is no view."""
    tensor = stored(value)
    if tensor is not None:
        if is_overridable(value):
            raise overridden(value)
        return Weight(View.of(tensor))
    node = value.producer()
    assert node is not None
    cut = producer_of(operand(node, 0), "SplitToSequence")
    if op_of(node) == "SequenceAt" and cut is not None:
        return _sequence_item(cut, integers(node.inputs[1]))
    for source in filter(is_overridable, operands(node)):
        raise overridden(source, node)
    if op_of(node) not in _STEPS:
        raise Mismatch(f"its weights are computed by {describe(node)}", _FOLD_FIRST, node)
    try:
        return _STEPS[op_of(node)](node, weight_of(operand(node, 0)), value)
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise Mismatch(f"its weights cannot be read through {describe(node)}: {error}", _FOLD_FIRST, node) from None


def slices_of(value: ir.Value) -> list[Weight]:
    """Cut the value along its first axis. This also reads a stack of separately stored tensors, which is no view."""
    stack, transpose = producer_of(value, "Concat"), producer_of(value, "Transpose")
    if stack is not None and attribute(stack, "axis") == 0:
        return [piece for part in operands(stack) for piece in slices_of(part)]
    if transpose is not None and attribute(transpose, "perm", [1])[0] == 0:
        order = [axis - 1 for axis in attribute(transpose, "perm")[1:]]
        return [piece.transposed(order) for piece in slices_of(operand(transpose, 0))]
    whole = weight_of(value)
    return [whole.taken(0, index) for index in range(whole.shape[0])]


def shape_of(value: ir.Value) -> tuple[int, ...]:
    transpose = producer_of(value, "Transpose")
    if producer_of(value, "Concat") or (transpose is not None and producer_of(transpose.inputs[0], "Concat")):
        pieces = slices_of(value)
        return (len(pieces), *pieces[0].shape)
    return weight_of(value).shape


def _known(value: ir.Value | None) -> list[int]:
    measure = producer_of(value, *MEASURES)
    if measure is not None and not measure.attributes:
        return list(weight_of(operand(measure, 0)).shape)
    numbers = integers(value)
    if numbers is None:
        raise ValueError("its sizes are computed")
    return numbers


def _cast(node: ir.Node, weight: Weight, _: ir.Value) -> Weight:
    if not keeps_values(node):
        raise ValueError("the cast changes its values")
    return weight


def _reshape(node: ir.Node, weight: Weight, _: ir.Value) -> Weight:
    shape = [size or weight.shape[axis] for axis, size in enumerate(_known(operand(node, 1)))]
    rest = math.prod(weight.shape) // abs(math.prod(shape))
    return weight.reshaped([rest if size == -1 else size for size in shape])


def _squeeze(node: ir.Node, weight: Weight, _: ir.Value) -> Weight:
    axes, dummy = axes_of(node), np.broadcast_to(0, weight.shape)
    if axes is None and optional_operand(node, 1) is not None:
        raise ValueError("its axes are computed")
    if node.op_type == "Unsqueeze":
        return weight.reshaped(np.expand_dims(dummy, tuple(axes or ())).shape)
    return weight.reshaped(dummy.squeeze(tuple(axes or ()) or None).shape)


def _gather(node: ir.Node, weight: Weight, _: ir.Value) -> Weight:
    index = constant(operand(node, 1))
    if index is None or index.ndim > 1:
        raise ValueError("its index is not a constant list")
    if index.ndim:
        return weight.taken(attribute(node, "axis", 0), index)
    return weight.taken(attribute(node, "axis", 0), int(index))


def _split(node: ir.Node, weight: Weight, output: ir.Value) -> Weight:
    axis, index, listed = attribute(node, "axis", 0), output.index() or 0, optional_operand(node, 1)
    if listed is None and "split" not in node.attributes:
        size = -(-weight.shape[axis] // len(node.outputs))
        return weight.taken(axis, slice(index * size, (index + 1) * size))
    sizes = attribute(node, "split") or _known(listed)
    return weight.taken(axis, slice(sum(sizes[:index]), sum(sizes[: index + 1])))


def _sequence_item(cut: ir.Node, position: list[int] | None) -> Weight:
    weight, axis, sizes = weight_of(operand(cut, 0)), attribute(cut, "axis", 0), integers(optional_operand(cut, 1))
    has_sizes = optional_operand(cut, 1) is not None
    if not position or position[0] < 0 or (has_sizes and not sizes):
        raise Mismatch(f"its weights are cut by {describe(cut)} at computed places", _FOLD_FIRST, cut)
    index, sizes = position[0], sizes or [1]
    if not has_sizes and not attribute(cut, "keepdims", 1):
        return weight.taken(axis, index)
    if len(sizes) == 1:
        sizes = sizes * (index + 1)
    return weight.taken(axis, slice(sum(sizes[:index]), sum(sizes[: index + 1])))


def _slice(node: ir.Node, weight: Weight, _: ir.Value) -> Weight:
    starts, stops = _known(operand(node, 1)), _known(operand(node, 2))
    axes, steps = list(range(len(starts))), [1] * len(starts)
    if optional_operand(node, 3) is not None:
        axes = _known(node.inputs[3])
    if optional_operand(node, 4) is not None:
        steps = _known(node.inputs[4])
    for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
        weight = weight.taken(axis, slice(start, stop, step))
    return weight


def _plain(weight: Weight) -> View:
    if len(weight.views) > 1:
        raise ValueError("it is scaled twice")
    return weight.values


def _dequantize(node: ir.Node, weight: Weight, _: ir.Value) -> Weight:
    rank, block = len(weight.shape), attribute(node, "block_size", 0)

    def spread(view: View) -> View:
        if math.prod(view.shape) == 1:
            return view.reshaped(()).spread(weight.shape)
        axis = attribute(node, "axis", 1) % rank
        if not block:
            return view.reshaped((*view.shape, *[1] * (rank - 1 - axis))).spread(weight.shape)
        blocks = [1] * rank
        blocks[axis] = block
        return view.spread(weight.shape, blocks)

    scale, zero = weight_of(operand(node, 1)), optional_operand(node, 2)  # NVFP4 dequantizes its scales too
    if scale.zero is not None:
        raise ValueError("its scales have zero points")
    scales = tuple(map(spread, scale.views))
    if zero is None:
        return Weight(_plain(weight), None, scales)
    return Weight(_plain(weight), spread(_plain(weight_of(zero))), scales)


def _multiply(node: ir.Node, weight: Weight, _: ir.Value) -> Weight:
    scale = weight_of(operand(node, 1))
    weight, scale = sorted((weight, scale), key=lambda side: -math.prod(side.shape))
    if scale.zero is not None:
        raise ValueError("both factors have zero points")
    return Weight(weight.values, weight.zero, (*weight.scales, *(view.spread(weight.shape) for view in scale.views)))


def _repeat(node: ir.Node, weight: Weight, _: ir.Value) -> Weight:
    view, sizes = _plain(weight), _known(operand(node, 1))
    if node.op_type == "Expand":
        return Weight(view.spread(np.broadcast_shapes(view.shape, tuple(sizes))))
    for axis, times in enumerate(sizes):
        view = view.taken(axis, np.tile(np.arange(view.shape[axis]), times))
    return Weight(view)


_STEPS: dict[str, Callable[[ir.Node, Weight, ir.Value], Weight]] = {
    "Identity": lambda _, weight, __: weight,
    "Transpose": lambda node, weight, _: weight.transposed(attribute(node, "perm", range(len(weight.shape))[::-1])),
    "Cast": _cast,
    "CastLike": _cast,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": _squeeze,
    "Gather": _gather,
    "Split": _split,
    "Slice": _slice,
    "Expand": _repeat,
    "Tile": _repeat,
    "DequantizeLinear": _dequantize,
    "Mul": _multiply,
}
