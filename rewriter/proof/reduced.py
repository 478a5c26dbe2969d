"""A region with the same wiring and constants, and drawn weights that cost next to nothing.

Sizes such as H and I also sit in constants all over a region, so they stay. Instead each matrix is
drawn as `lift @ small @ project`, and each linear operator runs on the small factor between the other two.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnx_qmoe.numerics.reference import Mlp
from onnx_qmoe.rules.graph.constants import constant, fill_of, stored
from onnx_qmoe.rules.graph.linears import LinearOp, Operand, WeightedLinear
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES, attribute, contents_read, op_of, operand, operands
from onnx_qmoe.rules.graph.operators import GEMMS, MEASURES
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.graph.weights import shape_of
from onnx_qmoe.rules.moe.layer import Expert, Linear, MoeLayer
from onnx_qmoe.rules.moe.region import Region, is_literal

# Unequal, so that a matrix taken the wrong way round does not fit.
_SMALL_ROWS, _SMALL_COLUMNS = 12, 8
_NEWEST_OPSET = 24  # later ones only add types to the operators of a region, and the runtime may not load them


def widened(dtype: ir.DataType | None) -> ir.DataType:
    """The type that the reduced subgraph uses: float32 for every float, so that rounding hides nothing."""
    if dtype is None or dtype in FLOAT_TYPES:
        return ir.DataType.FLOAT
    return dtype


def literal_of(value: ir.Value) -> np.ndarray:
    tensor = stored(value)
    array = constant(value) if tensor is None else tensor.numpy()
    assert array is not None
    return _widened_array(array)


def _widened_array(array: np.ndarray) -> np.ndarray:
    return array.astype(widened(ir.DataType.from_numpy(array.dtype)).numpy())


class DrawnWeights:
    """Random weights, drawn once for each stored matrix or bias."""

    def __init__(self, copies: Mapping[Hashable, Hashable]) -> None:
        self._copies = copies
        self._random = np.random.default_rng(0)
        self._drawn: dict[Any, np.ndarray] = {}

    def _draw(self, key: Any, shape: tuple[int, ...], spread: float) -> np.ndarray:
        key = self._copies.get(key, key)
        if key not in self._drawn:
            self._drawn[key] = self._random.standard_normal(shape, np.float32) * np.float32(spread)
        return self._drawn[key]

    def project(self, columns: int) -> np.ndarray:
        return self._draw(("project", columns), (_SMALL_COLUMNS, columns), columns**-0.5)

    def lift(self, rows: int) -> np.ndarray:
        return self._draw(("lift", rows), (rows, _SMALL_ROWS), _SMALL_ROWS**-0.5)

    def small(self, matrix: Weight) -> np.ndarray:
        return self._draw(matrix.key, (_SMALL_ROWS, _SMALL_COLUMNS), _SMALL_COLUMNS**-0.5)

    def bias(self, vector: Weight) -> np.ndarray:
        return self._draw(vector.key, vector.shape, 0.5)

    def apply(self, linear: Linear, x: np.ndarray) -> np.ndarray:
        rows, columns = linear.operand.shape
        project = self.project(columns)[:, linear.columns or slice(None)]
        result = x @ project.T @ self.small(linear.operand).T @ self.lift(rows)[linear.rows].T * linear.gain
        if linear.operand_bias is None:
            return result
        return result + self.bias(linear.operand_bias)[linear.rows] * linear.bias_gain

    def mlp(self, layer: MoeLayer, expert: Expert) -> Mlp:
        gate, up, down = (
            linear and functools.partial(self.apply, linear) for linear in (expert.gate, expert.up, expert.down)
        )
        return Mlp(gate, up, down, layer.activation)  # type: ignore[arg-type]


class ReducedSubgraph:
    """A model of the region. Its inputs are `input{i}`, and `shape{i}` for the values that are only measured."""

    def __init__(self, layer: MoeLayer, region: Region, opsets: dict[str, int]) -> None:
        self.weights = DrawnWeights(region.copies)
        self._region, self._opset = region, min(opsets[""], _NEWEST_OPSET)
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[Any, onnx.TensorProto] = {}
        self._fresh = (f"v{number}" for number in itertools.count())
        self._names = {value: f"input{index}" for index, value in enumerate(region.inputs)}
        inputs = [helper.make_tensor_value_info(n, widened(region.dtypes[v]), None) for v, n in self._names.items()]
        inputs += [
            helper.make_tensor_value_info(f"shape{index}", onnx.TensorProto.INT64, [None])
            for index in range(len(region.measured))
        ]
        for node in region.nodes:
            self._translate(node)
        wanted = dict.fromkeys((layer.y, *layer.others, *layer.routing.values))
        self.outputs = [value for value in wanted if value not in region.inputs]
        results = [self._add("Identity", [self._name(value)]) for value in self.outputs]
        outputs = list(map(helper.make_empty_tensor_value_info, results))
        graph = helper.make_graph(self._nodes, "reduced", inputs, outputs, list(self._initializers.values()))
        imports = [helper.make_opsetid("", self._opset), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()

    def _constant(self, array: np.ndarray, key: Any = None) -> str:
        key = key or object()
        if key not in self._initializers:
            self._initializers[key] = numpy_helper.from_array(np.asarray(array, order="C"), next(self._fresh))
        return self._initializers[key].name

    def _name(self, value: ir.Value | None) -> str:
        if value is None:
            return ""
        if value not in self._names and is_literal(value):
            self._names[value] = self._constant(literal_of(value))
        elif value not in self._names:
            self._names[value] = next(self._fresh)
        return self._names[value]

    def _add(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        self._nodes.append(helper.make_node(op, inputs, [next(self._fresh)], **attributes))
        return self._nodes[-1].output[0]

    def _clone(self, node: ir.Node, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        if node.op_type in ("Cast", "CastLike"):
            clone = helper.make_node("Cast", inputs[:1], outputs, to=widened(dtype_of(node.outputs[0])))
        elif node.op_type == "ConstantOfShape":
            value = numpy_helper.from_array(_widened_array(fill_of(node)))
            clone = helper.make_node(node.op_type, inputs, outputs, value=value)
        else:
            clone = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
            clone.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
        self._nodes.append(clone)

    def _apply(self, node: ir.Node, inputs: Sequence[str]) -> str:
        result = next(self._fresh)
        self._clone(node, inputs, [result])
        return result

    def _translate(self, node: ir.Node) -> None:
        if node in self._region.linear_ops:
            self._names[node.outputs[0]] = self._linear(self._region.linear_ops[node])
        elif node.op_type in MEASURES and node.inputs[0] in self._region.measured:
            self._names[node.outputs[0]] = self._measure(node)
        elif op_of(node) in ("SwiGLU", "GeGLU"):
            self._names[node.outputs[0]] = self._gated(node)
        elif op_of(node) == "com.microsoft.SwiGLU":
            self._names[node.outputs[0]] = self._clamped_swiglu(node)
        else:
            inputs = [self._input(node, index) for index in range(len(contents_read(node)))]
            self._clone(node, inputs, [self._name(value) for value in node.outputs])

    def _input(self, node: ir.Node, index: int) -> str:
        bias = self._region.operands.get((node, index))
        if bias is None:
            return self._name(node.inputs[index])
        drawn = np.stack([self.weights.bias(vector) for vector in bias.vectors])
        return self._operand(bias, drawn.reshape(shape_of(bias.anchor)))

    def _operand(self, fed: Operand, drawn: np.ndarray) -> str:
        name = self._constant(drawn)
        for step in fed.path:
            name = self._apply(step, [name, *map(self._name, contents_read(step)[1:])])
        return name

    def _measure(self, node: ir.Node) -> str:
        shape = f"shape{self._region.measured.index(operand(node, 0))}"
        if node.op_type == "Size":
            return self._add("ReduceProd", [shape], keepdims=0)
        bounds = [np.array([attribute(node, "start", 0)]), np.array([attribute(node, "end", 1 << 30)])]
        return self._add("Slice", [shape, *map(self._constant, bounds)])

    def _gated(self, node: ir.Node) -> str:
        """Spell out SwiGLU or GeGLU as its schema does, since the runtime may be older than the operator."""
        gate, up = self._input(node, 0), self._input(node, 1)
        if node.op_type == "GeGLU":
            gate = self._add("Gelu", [gate], approximate=attribute(node, "approximate", "none"))
        else:
            gate = self._add("QuickGelu", [gate], domain="com.microsoft", alpha=attribute(node, "alpha", 1.0))
        return self._add("Mul", [gate, up])

    def _clamped_swiglu(self, node: ir.Node) -> str:
        """Spell out com.microsoft.SwiGLU as its schema does, since the CPU has no kernel."""
        halves = [self._name(value) for value in operands(node)]
        if len(halves) == 1:
            whole, halves = halves[0], [next(self._fresh), next(self._fresh)]
            self._nodes.append(helper.make_node("Split", [whole], halves, axis=-1))
            if self._opset >= 18:
                self._nodes[-1].attribute.append(helper.make_attribute("num_outputs", 2))
        (gate, up), limit = halves, attribute(node, "limit", 0.0)
        if limit > 0:
            low, high = (self._constant(np.array(bound, np.float32)) for bound in (-limit, limit))
            gate, up = self._add("Min", [gate, high]), self._add("Clip", [up, low, high])
        gate = self._add("QuickGelu", [gate], domain="com.microsoft", alpha=attribute(node, "activation_alpha", 1.0))
        beta = self._constant(np.array(attribute(node, "activation_beta", 0.0), np.float32))
        return self._add("Mul", [gate, self._add("Add", [up, beta])])

    def _linear(self, linear: LinearOp) -> str:
        node, (rows, columns) = linear.node, linear.matrices[0].shape
        small = np.stack([self.weights.small(matrix) for matrix in linear.matrices])
        axes = linear.axes.replace("1", "")
        small = np.einsum(f"enk->{axes}", small)
        small = np.expand_dims(small, [axis for axis, letter in enumerate(linear.axes) if letter == "1"])
        data = self._resize(linear, self._name(linear.data), self.weights.project(columns), axis="k")
        names = {linear.data_index: data, linear.weights_index: self._operand(linear.weights, small)}
        if isinstance(linear, WeightedLinear):
            names[linear.factor_index] = self._name(linear.factor)
        inputs = [names[index] for index in sorted(names)]
        if op_of(node) in GEMMS:
            name = self._add("Gemm", inputs, **{flag: attribute(node, flag, 0) for flag in ("transA", "transB")})
        elif node.op_type == "MatMulNBits":
            name = self._add("MatMul", inputs)
        elif node.op_type == "GroupedMatMul":
            inputs[1] = self._add("Gather", [inputs[1], self._name(linear.selector)])
            name = self._add("Einsum", inputs, equation=f"mk,ms{axes[1:]}->msn")
        else:
            name = self._apply(node, inputs)
        name = self._resize(linear, name, self.weights.lift(rows), axis="n")
        if linear.bias is not None:
            bias = self._input(node, linear.bias_slot or 0)
            if node.op_type == "GroupedMatMul":
                bias = self._add("Gather", [bias, self._name(linear.selector)])
            name = self._add("Add", [name, bias])
        if node.op_type == "FusedGemm":
            return self._add(attribute(node, "activation"), [name])
        return name

    def _resize(self, linear: LinearOp, name: str, matrix: np.ndarray, axis: str) -> str:
        """Apply a [to, from] matrix along the features of the operator's data (axis "k") or result (axis "n")."""
        if linear.node.op_type == "Einsum":
            data, weights, result = linear.subscripts
            letter = weights[linear.axes.index(axis) - len(linear.axes)]
            letters = data if axis == "k" else result
            equation = f"{letters},Z{letter}->{letters.replace(letter, 'Z')}".replace(".", "...")
            return self._add("Einsum", [name, self._constant(matrix, id(matrix))], equation=equation)
        if linear.data_index:
            return self._add("MatMul", [self._constant(matrix, id(matrix)), name])
        return self._add("MatMul", [name, self._constant(matrix.T, -id(matrix))])
