"""MatMul from either side, Gemm, Einsum and their fused kin -> a computed value times constant matrices."""

from __future__ import annotations

import dataclasses
import functools
import math

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import (
    attribute,
    describe,
    op_of,
    operand,
    operands,
    optional_operand,
    producer_of,
    skip,
    subscripts_of,
)
from onnx_qmoe.rules.graph.operators import LINEAR_OPS
from onnx_qmoe.rules.graph.shapes import dims, dtype_of, keeps_values
from onnx_qmoe.rules.graph.views import Unpacked, View, Weight, filled
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.graph.weights import is_static, shape_of, slices_of, weight_of

_BIAS_SLOTS = {"Gemm": 2, "FusedGemm": 2, "GroupedMatMul": 3, "MatMulNBits": 5}
_CODE_TYPES = {2: ir.DataType.UINT2, 4: ir.DataType.UINT4, 8: ir.DataType.UINT8}
_FROM_FLOAT = "start from the float export"
_EXPORT_PLAINLY = "export the experts as plain matrix products"


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """A static tensor, and the nodes that pick an expert from it for each row, if there are any."""

    anchor: ir.Value
    path: tuple[ir.Node, ...] = ()

    @property
    def selector(self) -> ir.Value | None:
        """The expert ids that it is gathered by."""
        if not self.path:
            return None
        return operand(self.path[0], 1)

    @functools.cached_property
    def vectors(self) -> tuple[Weight, ...]:
        """Read it as a bias: one [N] vector, or one for each expert."""
        shape = shape_of(self.anchor)
        if math.prod(shape[:-1]) == 1:
            return (weight_of(self.anchor).reshaped([math.prod(shape)]),)
        stack = weight_of(self.anchor).reshaped([math.prod(shape[:-1]), shape[-1]])
        return tuple(stack.taken(0, index) for index in range(stack.shape[0]))


@memoized
def operand_of(value: ir.Value) -> Operand | None:
    """The value as a static tensor, or as rows of one that are gathered at run time."""
    if is_static(value):
        return Operand(value)
    path: list[ir.Node] = []
    gather = producer_of(skip(_keeps_matrices, value, path), "Gather", "GatherND")
    if gather is None or attribute(gather, "axis") or attribute(gather, "batch_dims"):
        return None
    if not is_static(operand(gather, 0)):
        return None
    return Operand(operand(gather, 0), (gather, *reversed(path)))


@dataclasses.dataclass(frozen=True, eq=False)
class LinearOp:
    """A node that multiplies its input `data_index` by one constant matrix, or by one for each expert."""

    node: ir.Node
    data_index: int
    weights: Operand

    @property
    def data(self) -> ir.Value:
        return operand(self.node, self.data_index)

    @property
    def selector(self) -> ir.Value | None:
        """The expert ids that choose its matrix for each row."""
        return self.weights.selector

    @property
    def weights_index(self) -> int:
        return 1 - self.data_index

    @property
    def factor(self) -> ir.Value | None:
        """A third operand, which multiplies the data."""
        return None

    @property
    def stored_inputs(self) -> dict[int, Operand]:
        """The node's inputs that make up the matrices, by their place."""
        return {self.weights_index: self.weights}

    @property
    def is_stack(self) -> bool:
        return any(size != 1 for size in (dims(self.weights.anchor) or ())[:-2])

    @property
    def dtype(self) -> ir.DataType | None:
        return dtype_of(self.weights.anchor)

    @property
    def gain(self) -> float:
        """The factor that ONNX Runtime's optimizer folds into a MatMul."""
        if self.node.op_type != "FusedMatMul":
            return 1.0
        return attribute(self.node, "alpha", 1.0)

    @property
    def bias_slot(self) -> int | None:
        return _BIAS_SLOTS.get(self.node.op_type)

    @property
    def bias(self) -> ir.Value | None:
        if self.bias_slot is None:
            return None
        return optional_operand(self.node, self.bias_slot)

    @functools.cached_property
    def subscripts(self) -> tuple[str, str, str]:
        """An Einsum's letters for the data, the weights and the result."""
        inputs, result = subscripts_of(self.node)
        return inputs[self.data_index], inputs[self.weights_index], result

    @functools.cached_property
    def axes(self) -> str:
        """A letter for each axis of the anchor: e for experts, n for outputs, k for inputs, 1 for none."""
        shape = shape_of(self.weights.anchor)
        axes = self._einsum_axes(shape) if self.node.op_type == "Einsum" else self._matmul_axes(shape)
        if len(axes) != len(shape) or sorted(axes.replace("1", "")) not in (["k", "n"], ["e", "k", "n"]):
            raise Mismatch(f"{describe(self.node)} is not a product with expert matrices", _EXPORT_PLAINLY, self.node)
        return axes

    def _matmul_axes(self, shape: tuple[int, ...]) -> str:
        node = self.node
        flags = ("transA", "transB")
        data_flag, weights_flag = flags[self.data_index], flags[1 - self.data_index]
        scales_bias = attribute(node, "beta", 1.0) != 1 and self.bias is not None
        transposes = any(attribute(node, flag) for flag in (data_flag, "transBatchA", "transBatchB"))
        if attribute(node, "alpha", 1.0) != self.gain or scales_bias or transposes:
            raise Mismatch(f"{describe(node)} scales or transposes its data", _EXPORT_PLAINLY, node)
        # A wrong count here changes the shape of an operand in the reduced subgraph, so the proof fails.
        flips = self.data_index + attribute(node, weights_flag, 0)
        flips += len([step for step in self.weights.path if _swaps_last_axes(step)])
        leading = "".join("1" if size == 1 else "e" for size in shape[:-2])
        if flips % 2:
            return leading + "nk"
        return leading + "kn"

    def _einsum_axes(self, shape: tuple[int, ...]) -> str:
        data, letters, result = self.subscripts
        if any(_swaps_last_axes(step) for step in self.weights.path):
            return ""
        if self.weights.path:
            letters = letters[-2:]
        fresh = [letter for letter in letters if letter not in data]
        summed = [letter for letter in letters if letter not in result]
        axes = ["e"] * len(letters)
        if fresh:  # of two new axes, the later one in the result holds the features
            axes[letters.index(max(fresh, key=result.find))] = "n"
        if summed:  # and so does the later one in the data, of two that are summed
            axes[letters.index(max(summed, key=data.find))] = "k"
        return "e" * (len(shape) - len(axes)) + "".join(axes)

    @functools.cached_property
    def matrices(self) -> tuple[Weight, ...]:
        """The weights as [N, K] views: one, or one for each expert."""
        axes = self.axes
        if axes.startswith("e"):
            pieces, axes = slices_of(self.weights.anchor), axes[1:]
        elif "e" in axes:
            whole, axis = weight_of(self.weights.anchor), axes.index("e")
            pieces, axes = [whole.taken(axis, index) for index in range(whole.shape[axis])], axes.replace("e", "")
        else:
            pieces = [weight_of(self.weights.anchor)]
        return tuple(_as_rows_by_columns(piece, axes) for piece in pieces)


class PackedLinear(LinearOp):
    """MatMulNBits(x, codes, scales, zero points) -> x @ W.T"""

    @property
    def stored_inputs(self) -> dict[int, Operand]:
        parts = {index: optional_operand(self.node, index) for index in (2, 3, 4)}
        return {1: self.weights} | {index: Operand(part) for index, part in parts.items() if part is not None}

    @property
    def is_stack(self) -> bool:
        return False

    @property
    def dtype(self) -> ir.DataType | None:
        return dtype_of(operand(self.node, 2))

    @functools.cached_property
    def axes(self) -> str:
        return "kn"

    @functools.cached_property
    def matrices(self) -> tuple[Weight, ...]:
        return (_packed_weight(self.node),)


class GroupedLinear(LinearOp):
    """GroupedMatMul(x, W, ids) -> x @ W[ids]"""

    @property
    def selector(self) -> ir.Value | None:
        return operand(self.node, 2)


@dataclasses.dataclass(frozen=True, eq=False)
class WeightedLinear(LinearOp):
    """Einsum(D, hidden, W) -> (D * hidden) @ W"""

    factor_index: int

    @property
    def weights_index(self) -> int:
        return 3 - self.data_index - self.factor_index

    @property
    def factor(self) -> ir.Value | None:
        return operand(self.node, self.factor_index)


def _weighted_linear(einsum: ir.Node) -> LinearOp | None:
    letters, _ = subscripts_of(einsum)
    static = [index for index, value in enumerate(operands(einsum)) if is_static(value)]
    if len(letters) != 3 or len(static) != 1:
        return None
    factor, data = sorted({0, 1, 2} - {*static}, key=lambda index: len(letters[index]))
    return WeightedLinear(einsum, data, Operand(operand(einsum, static[0])), factor)


def _as_rows_by_columns(weight: Weight, axes: str) -> Weight:
    if "1" in axes:
        weight = weight.reshaped(weight.shape[-2:])
    if axes.endswith("nk"):
        return weight
    return weight.transposed((1, 0))


def _keeps_matrices(node: ir.Node) -> bool:
    return op_of(node) in ("Transpose", "Identity", "Unsqueeze", "Squeeze") or keeps_values(node)


def _swaps_last_axes(node: ir.Node) -> bool:
    if node.op_type != "Transpose":
        return False
    order = attribute(node, "perm", (1, 0))
    return len(order) > 1 and order[-1] < order[-2]


def mixes_computed_values(node: ir.Node) -> bool:
    """Whether the node multiplies matrices without weights or a bias, as when it sums rows by a router's weights."""
    if op_of(node) not in ("MatMul", "Einsum", "Gemm", "com.microsoft.FusedMatMul") or linear_of(node.outputs[0]):
        return False
    return node.op_type != "Gemm" or optional_operand(node, 2) is None


@memoized
def linear_of(value: ir.Value) -> LinearOp | None:
    """The linear operator that produces the value, if one does."""
    node = value.producer()
    if node is None or op_of(node) not in LINEAR_OPS or len(node.inputs) < 2:
        return None
    if node.op_type == "MatMulNBits":
        if not all(map(is_static, filter(None, node.inputs[1:5]))):
            return None
        return PackedLinear(node, 0, Operand(operand(node, 1)))
    if node.op_type == "GroupedMatMul":
        if not is_static(operand(node, 1)):
            return None
        return GroupedLinear(node, 0, Operand(operand(node, 1)))
    if node.op_type == "Einsum" and len(node.inputs) > 2:
        return _weighted_linear(node)
    left, right = operand_of(operand(node, 0)), operand_of(operand(node, 1))
    if right is not None and not is_static(operand(node, 0)):
        return LinearOp(node, 0, right)
    if left is not None and right is None:
        return LinearOp(node, 1, left)
    return None


def _packed_weight(node: ir.Node) -> Weight:
    """Read the codes, zero points and scales of a MatMulNBits as one [N, K] weight."""
    rows, columns, block = (attribute(node, name, 0) for name in ("N", "K", "block_size"))
    bits, zero_points = attribute(node, "bits", 4), optional_operand(node, 3)
    if optional_operand(node, 4) is not None:
        raise Mismatch(f"{describe(node)} reorders its columns by g_idx, which QMoE cannot", _FROM_FLOAT, node)
    if attribute(node, "weight_prepacked"):
        raise Mismatch(f"the codes of {describe(node)} are prepacked for one provider", _FROM_FLOAT, node)
    if bits not in _CODE_TYPES:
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
    return Unpacked(tensor, _CODE_TYPES[bits], [tensor.size * 8 // bits])
