"""The small constants of a graph, through the arithmetic that exporters leave unfolded."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, both_orders, op_of, operand, operands, optional_operand, producer_of
from onnx_qmoe.rules.graph.operators import CASTS, RESHAPES
from onnx_qmoe.rules.graph.walks import memoized

LARGEST_CONSTANT = 1 << 16  # elements; anything larger is a weight
_KEEP_SPLAT = RESHAPES | CASTS | {"Expand", "Tile", "Transpose", "Gather", "GatherND", "Slice"}


def stored(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor of an initializer or of a Constant node."""
    node = value.producer()
    if node is None or node.op_type != "Constant" or value.const_value is not None:
        return value.const_value
    return _tensor_of_constant(node)


def stored_before_cast(value: ir.Value) -> ir.TensorProtocol | None:
    """The stored tensor, looking through a Cast from float16 to float32, which changes no number."""
    cast = producer_of(value, "Cast")
    if cast is None or attribute(cast, "to") != ir.DataType.FLOAT:
        return stored(value)
    tensor = stored(operand(cast, 0))
    if tensor is None or tensor.dtype != ir.DataType.FLOAT16:
        return None
    return tensor


def is_overridable(value: ir.Value) -> bool:
    """Whether this initializer is also a graph input, so that the caller may feed anything in its place."""
    return value.const_value is not None and value.is_graph_input()


def overridden(value: ir.Value, node: ir.Node | None = None) -> Mismatch:
    reason = f"'{value.name}' is a graph input as well as an initializer, so a caller can override it"
    return Mismatch(reason, f"take it out of the graph's inputs, or {LEAVE_IN_FLOAT}", node)


@memoized
def _tensor_of_constant(node: ir.Node) -> ir.TensorProtocol | None:
    """The node's tensor, which must be the same object each time: views tell tensors apart by their identity."""
    if node.domain or len(node.attributes) != 1 or "sparse_value" in node.attributes:
        return None
    tensor = attribute(node, "value")  # get_const_tensor() spends most of its time checking the type of this one
    if tensor is None:
        return ir.convenience.get_const_tensor(node.outputs[0])
    tensor.name = node.outputs[0].name
    return tensor


def fixed_tensor(value: ir.Value) -> ir.TensorProtocol | None:
    """The stored tensor, if it is the same on every run and holds numbers."""
    tensor = stored(value)
    if tensor is None or value.is_graph_input() or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor


def _axes(node: ir.Node, axes: np.ndarray | None) -> tuple[int, ...] | None:
    if axes is not None:
        return tuple(axes.ravel().tolist())
    return tuple(attribute(node, "axes", ())) or None


def _reshape(_: ir.Node, data: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return data.reshape([size or data.shape[axis] for axis, size in enumerate(shape.tolist())])


def _divide(_: ir.Node, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if left.dtype.kind in "iu":
        return np.trunc(left / right).astype(left.dtype)
    return left / right


_FOLDS: dict[str, Callable[..., Any]] = {
    "Identity": lambda _, data: data,
    "Cast": lambda node, data: data.astype(ir.DataType(attribute(node, "to")).numpy()),
    "Reshape": _reshape,
    "Squeeze": lambda node, data, axes=None: data.squeeze(_axes(node, axes)),
    "Unsqueeze": lambda node, data, axes=None: np.expand_dims(data, _axes(node, axes) or ()),
    "Concat": lambda node, *parts: np.concatenate(parts, attribute(node, "axis")),
    "Gather": lambda node, data, indices: np.take(data, indices, attribute(node, "axis", 0)),
    "Range": lambda _, start, stop, step: np.array(range(int(start), int(stop), int(step))[:LARGEST_CONSTANT]),
    "Neg": lambda _, data: -data,
    "Sqrt": lambda _, data: np.sqrt(data),
    "Add": lambda _, left, right: left + right,
    "Sub": lambda _, left, right: left - right,
    "Mul": lambda _, left, right: left * right,
    "Div": _divide,
    "Mod": lambda node, left, right: (np.fmod if attribute(node, "fmod") else np.mod)(left, right),
}


@memoized
def constant(value: ir.Value | None) -> np.ndarray | None:
    """The value's contents, if they are small and the same on every run."""
    if value is None:
        return None
    tensor, node = fixed_tensor(value), value.producer()
    if tensor is not None and tensor.size <= LARGEST_CONSTANT:
        return tensor.numpy()
    if tensor is not None or node is None:
        return None
    if op_of(node) == "CastLike":
        return _cast_like(node)
    return _folded(node)


def _folded(node: ir.Node) -> np.ndarray | None:
    op = op_of(node)
    if op not in _FOLDS or (op == "Range" and not _is_short_range(node)):
        return None
    inputs = []
    for source in operands(node):
        contents = _typed_constant(source)
        if contents is None or contents.size > LARGEST_CONSTANT:
            return None
        inputs.append(contents)
    try:
        with np.errstate(all="ignore"):
            return np.asarray(_FOLDS[op](node, *inputs))
    except (ValueError, IndexError, TypeError, OverflowError):
        return None


def _cast_like(node: ir.Node) -> np.ndarray | None:
    """The numbers that a CastLike gives. They keep their old type unless the new one is a stored tensor's."""
    contents, like = _typed_constant(operand(node, 0)), stored(operand(node, 1))
    if contents is None or like is None:
        return contents
    return contents.astype(like.dtype.numpy())


def _typed_constant(value: ir.Value) -> np.ndarray | None:
    """The value's contents, if their type is known too, as arithmetic on them requires."""
    cast = producer_of(value, "CastLike")
    if cast is not None and stored(operand(cast, 1)) is None:
        return None
    return constant(value)


def _is_short_range(node: ir.Node) -> bool:
    bounds = [constant(value) for value in node.inputs]
    return all(b is not None and b.size == 1 and b.dtype.kind == "i" and abs(b.item()) < 1 << 15 for b in bounds)


def scalar(value: ir.Value | None) -> float | None:
    contents = constant(value)
    if contents is None or contents.size != 1:
        return None
    return float(contents.ravel()[0])


def with_scalar(node: ir.Node | None) -> tuple[ir.Value, float] | None:
    """A commutative node's computed operand and its constant one, if it has just these two."""
    if node is None or len(node.inputs) != 2:
        return None
    for data, other in both_orders(node):
        number = scalar(other)
        if number is not None:
            return data, number
    return None


def integers(value: ir.Value | None) -> list[int] | None:
    contents = constant(value)
    if contents is None or contents.dtype.kind not in "iu":
        return None
    return contents.ravel().tolist()


def integer(value: ir.Value | None) -> int | None:
    listed = integers(value)
    if not listed:
        return None
    return listed[0]


def axes_of(node: ir.Node) -> list[int] | None:
    """A node's axes, which moved from an attribute to input 1 in different opsets."""
    axes = optional_operand(node, 1)
    if axes is not None:
        return integers(axes)
    return list(attribute(node, "axes", [])) or None


def is_about(value: ir.Value | None, expected: float) -> bool:
    """Whether the value is this number, rounded to any of the float types."""
    found = scalar(value)
    types = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return found is not None and any(
        math.isclose(found, float(np.asarray(expected).astype(dtype.numpy())), rel_tol=1e-5) for dtype in types
    )


def is_a_range(table: ir.Value) -> bool:
    """Whether a stored table is 0, 1, 2 and so on."""
    contents = constant(table)
    return contents is not None and np.array_equal(contents.ravel(), np.arange(contents.size))


def _only_number(contents: np.ndarray) -> float | None:
    if contents.size and (contents == contents.flat[0]).all():
        return float(contents.flat[0])
    return None


@memoized
def splat_value(value: ir.Value | None) -> float | None:
    """The one number that a tensor of any shape is filled with."""
    if value is None:
        return None
    tensor, node, number = fixed_tensor(value), value.producer(), scalar(value)
    if tensor is not None:
        return _only_number(tensor.numpy())
    if node is None or number is not None:
        return number
    if op_of(node) == "ConstantOfShape":
        return _only_number(fill_of(node))
    if op_of(node) == "Mul" and producer_of(node.inputs[0], "ConstantOfShape", "Expand"):
        number, factor = splat_value(node.inputs[0]), scalar(node.inputs[1])
        if number is not None and factor is not None:
            return number * factor
    if op_of(node) not in _KEEP_SPLAT:
        return None
    number = splat_value(operand(node, 0))
    if number is None or op_of(node) != "Cast" or ir.DataType(attribute(node, "to")).is_floating_point():
        return number
    with np.errstate(all="ignore"):
        return float(_FOLDS["Cast"](node, np.array(number)))


def fill_of(node: ir.Node) -> np.ndarray:
    """The one element that a ConstantOfShape repeats."""
    fill = attribute(node, "value")
    if fill is None:
        return np.zeros(1, np.float32)
    return fill.numpy()
