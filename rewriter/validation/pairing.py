"""Finds what in the quantized model stands for what in the original."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.qmoe.node import QmoeNode
from onnx_qmoe.rules.graph.nodes import MEASURES, graphs_of, nodes_of, op_of, operands
from onnx_qmoe.rules.graph.products import PRODUCTS
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.survey import Entry

_LONGEST_GLUE = 12
_QUANTIZED = ("MatMulNBits", "GatherBlockQuantized", "MatMulBnb4", "MatMulInteger", "DynamicQuantizeMatMul")


@dataclasses.dataclass
class Pair:
    entry: Entry
    layer: MoeLayer
    found: QmoeNode
    output: ir.Value | None  # what stands for the layer's y, if that can be told


@dataclasses.dataclass
class DensePair:
    """Another quantized operator, and the value that it replaces."""

    node: ir.Node
    original: ir.Value
    output: ir.Value


class Namesakes:
    """Looks a value up in the other model, by its name and its place among the subgraphs."""

    def __init__(self, source: ir.Model, other: ir.Model) -> None:
        self._values = {
            graph: {value.name: value for node in counterpart for value in node.outputs}
            for graph, counterpart in zip(graphs_of(source.graph), graphs_of(other.graph), strict=False)
        }

    def get(self, value: ir.Value) -> ir.Value | None:
        return self._values.get(value.graph, {}).get(value.name)  # type: ignore[arg-type]


def _qmoe_behind(value: ir.Value | None) -> ir.Node | None:
    frontier = [value] if value is not None else []
    for _ in range(_LONGEST_GLUE):
        nodes = list(dict.fromkeys(filter(None, (each.producer() for each in frontier))))
        if found := next((node for node in nodes if node.op_type == "QMoE"), None):
            return found
        frontier = [operands(node)[0] for node in nodes if node.inputs and op_of(node) not in PRODUCTS | MEASURES]
    return None


def pair_layers(entries: Sequence[Entry], nodes: Sequence[QmoeNode], in_after: Namesakes) -> list[Pair]:
    """By the name of each layer's output, which we keep; then by order, for tools that do not."""
    unpaired, pairs, left = {found.node: found for found in nodes}, [], []
    for entry in entries:
        if not isinstance(layer := entry.finding, MoeLayer):
            continue
        output = in_after.get(layer.y)
        if (node := _qmoe_behind(output)) in unpaired:
            pairs.append(Pair(entry, layer, unpaired.pop(node), output))
        elif output is None:
            left.append((entry, layer))
    if len(left) == len(unpaired):
        for (entry, layer), found in zip(left, unpaired.values(), strict=True):
            pairs.append(Pair(entry, layer, found, found.node.outputs[0] if layer.region is None else None))
    return sorted(pairs, key=lambda pair: pair.entry.index)


def pair_dense(after: ir.Model, in_before: Namesakes) -> tuple[list[DensePair], list[ir.Node]]:
    """The other newly quantized operators: those whose original is known, and the rest."""
    paired, unknown = [], []
    for node in nodes_of(after.graph):
        if node.op_type not in _QUANTIZED:
            continue
        output, users = node.outputs[0], node.outputs[0].consumers()
        if in_before.get(output) is None and len(users) == 1 and users[0].op_type == "Add":  # a Gemm's bias
            output = users[0].outputs[0]
        if (original := in_before.get(output)) is None:
            unknown.append(node)
        elif op_of(original.producer()) != op_of(output.producer()):
            paired.append(DensePair(node, original, output))
    return paired, unknown
