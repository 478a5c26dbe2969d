"""Products of a computed value with constant weights: MatMul from either side, Gemm and Einsum."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, describe, maker, memoized, op_of, operand, optional_operand
from onnx_qmoe.rules.graph.shapes import keeps_values
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.graph.weights import is_static, shape_of, slices_of, weight_of

GEMMS = ("Gemm", "com.microsoft.FusedGemm")
PRODUCTS = frozenset({"MatMul", "Einsum", "com.microsoft.FusedMatMul", *GEMMS})
_PLAIN_PRODUCT = "export the experts as plain matrix products"


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """A static tensor, and the nodes that pick an expert from it for each row, if there are any."""

    anchor: ir.Value
    path: tuple[ir.Node, ...] = ()

    @property
    def selector(self) -> ir.Value | None:
        """The expert ids that it is gathered by."""
        return operand(self.path[0], 1) if self.path else None

    @functools.cached_property
    def vectors(self) -> tuple[Weight, ...]:
        """As a bias: one [N] vector, or one an expert."""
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
    while (node := value.producer()) is not None:
        path.insert(0, node)
        value = node.inputs[0] if node.inputs and node.inputs[0] is not None else value
        if op_of(node) in ("Gather", "GatherND"):
            by_first_axis = not attribute(node, "axis") and not attribute(node, "batch_dims")
            return Operand(value, tuple(path)) if by_first_axis and is_static(value) else None
        if op_of(node) not in ("Transpose", "Identity", "Unsqueeze") and not keeps_values(node):
            break
    return None


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    node: ir.Node
    data_index: int
    weights: Operand

    @property
    def data(self) -> ir.Value:
        return operand(self.node, self.data_index)

    @property
    def bias(self) -> ir.Value | None:
        return optional_operand(self.node, 2) if op_of(self.node) in GEMMS else None

    @functools.cached_property
    def subscripts(self) -> tuple[str, str, str]:
        """An Einsum's letters for the data, the weights and the result."""
        inputs, _, result = attribute(self.node, "equation").replace(" ", "").replace("...", ".").partition("->")
        return inputs.split(",")[self.data_index], inputs.split(",")[1 - self.data_index], result

    @functools.cached_property
    def axes(self) -> str:
        """A letter for each axis of the anchor: e for experts, n for outputs, k for inputs, 1 for none."""
        shape = shape_of(self.weights.anchor)
        axes = self._einsum_axes(shape) if self.node.op_type == "Einsum" else self._matmul_axes(shape)
        if len(axes) != len(shape) or sorted(axes.replace("1", "")) not in (["k", "n"], ["e", "k", "n"]):
            raise Mismatch(f"{describe(self.node)} is not a product with expert matrices", _PLAIN_PRODUCT, self.node)
        return axes

    def _matmul_axes(self, shape: tuple[int, ...]) -> str:
        node = self.node
        weights_flag, data_flag = ("transA", "transB") if self.data_index else ("transB", "transA")
        scaled = attribute(node, "alpha", 1.0) != 1 or (self.bias is not None and attribute(node, "beta", 1.0) != 1)
        if scaled or any(attribute(node, flag) for flag in (data_flag, "transBatchA", "transBatchB")):
            raise Mismatch(f"{describe(node)} scales or transposes its data", _PLAIN_PRODUCT, node)
        # A wrong count here changes the shape of the miniature's operand, so the proof fails.
        flips = self.data_index + attribute(node, weights_flag, 0)
        flips += sum(_swaps_last_axes(step) for step in self.weights.path)
        return "".join("1" if size == 1 else "e" for size in shape[:-2]) + ("nk" if flips % 2 else "kn")

    def _einsum_axes(self, shape: tuple[int, ...]) -> str:
        data, weights, result = self.subscripts
        if any(_swaps_last_axes(step) for step in self.weights.path):
            return ""
        letters = weights[-2:] if self.weights.path else weights
        fresh = [letter for letter in letters if letter not in data]
        axes = ["k" if letter not in result else "e" for letter in letters]
        if fresh:  # of two new axes, the later one in the result holds the features
            axes[letters.index(max(fresh, key=result.find))] = "n"
        return "e" * (len(shape) - len(axes)) + "".join(axes)

    @functools.cached_property
    def matrices(self) -> tuple[Weight, ...]:
        """[N, K] views: one, or one an expert."""
        axes = self.axes
        if axes.startswith("e"):
            pieces, axes = slices_of(self.weights.anchor), axes[1:]
        elif "e" in axes:
            whole, axis = weight_of(self.weights.anchor), axes.index("e")
            pieces, axes = [whole.taken(axis, index) for index in range(whole.shape[axis])], axes.replace("e", "")
        else:
            pieces = [weight_of(self.weights.anchor)]
        return tuple(map(_as_rows_by_columns(axes), pieces))


def _as_rows_by_columns(axes: str) -> Callable[[Weight], Weight]:
    def arrange(weight: Weight) -> Weight:
        if "1" in axes:
            weight = weight.reshaped(weight.shape[-2:])
        return weight if axes.endswith("nk") else weight.transposed((1, 0))

    return arrange


def _swaps_last_axes(node: ir.Node) -> bool:
    order = attribute(node, "perm", (1, 0)) if node.op_type == "Transpose" else (0, 1)
    return len(order) > 1 and order[-1] < order[-2]


@memoized
def product_of(value: ir.Value) -> Product | None:
    node = maker(value, *PRODUCTS)
    if node is None or len(node.inputs) < 2 or (node.op_type == "Einsum" and len(node.inputs) > 2):
        return None
    left, right = operand_of(operand(node, 0)), operand_of(operand(node, 1))
    if right is not None and not is_static(operand(node, 0)):
        return Product(node, 0, right)
    return Product(node, 1, left) if left is not None and right is None else None
