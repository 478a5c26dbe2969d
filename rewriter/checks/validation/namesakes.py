"""Looks a value up in another model by its name, where the names mean the same in both."""

from __future__ import annotations

import functools
import re
import string
from collections import Counter

import onnx_ir as ir

from onnx_qmoe.io.tensors import read_bytes
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import graphs_of, op_of

_OUR_NAME = re.compile(r"qmoe\d*/")
QUANTIZED = ("MatMulNBits", "GatherBlockQuantized", "MatMulBnb4", "MatMulInteger", "DynamicQuantizeMatMul")
_COMPARED_BYTES = 64


def is_ours(name: str | None) -> bool:
    return _OUR_NAME.match(name or "") is not None


def is_glue(node: ir.Node) -> bool:
    return is_ours(node.name) or is_ours(node.outputs[0].name)


def _named(graph: ir.Graph) -> dict[str | None, ir.Value]:
    values = [*(value for node in graph for value in node.outputs), *graph.inputs, *graph.initializers.values()]
    return {value.name: value for value in values}


def _series(name: str | None) -> str | None:
    """Returns what an exporter's counted names share, such as `val_` for val_12, or None for any other name."""
    if not name or name[-1] not in string.digits:
        return None
    return name.rstrip(string.digits)


class Namesakes:
    """Finds a value of `source` in `other`, by its name and its place among the subgraphs."""

    def __init__(self, source: ir.Model, other: ir.Model) -> None:
        self._values = {
            graph: _named(counterpart)
            for graph, counterpart in zip(graphs_of(source.graph), graphs_of(other.graph), strict=False)
        }

    def get(self, value: ir.Value) -> ir.Value | None:
        return self._values.get(value.graph, {}).get(value.name)  # type: ignore[arg-type]


class TrustedNamesakes(Namesakes):
    """Ignores the series of counted names that the two models number differently, as two exports do."""

    @functools.cached_property
    def renumbered(self) -> set[str]:
        shared, differing = Counter[str](), Counter[str]()
        for graph, others in self._values.items():
            for name, value in _named(graph).items():
                series = _series(name)
                if series is not None and name in others and not value.index():  # a node counts once
                    shared[series] += 1
                    if _are_unlike(value, others[name]):
                        differing[series] += 1
        # One that differs alone is a fault, or a node that a tool has replaced.
        return {series for series, count in differing.items() if count > max(1, shared[series] // 4)}

    def is_renumbered(self, name: str | None) -> bool:
        return _series(name) in self.renumbered

    def get(self, value: ir.Value) -> ir.Value | None:
        if self.is_renumbered(value.name):
            return None
        return super().get(value)


def _are_unlike(one: ir.Value, other: ir.Value) -> bool:
    """Whether two values of one name come from other operators or other numbers, and not through quantizing."""
    node, other_node = one.producer(), other.producer()
    if any(each is not None and (is_glue(each) or each.op_type in (*QUANTIZED, "QMoE")) for each in (node, other_node)):
        return False
    if stored(one) is not None or stored(other) is not None or node is None or other_node is None:
        return _beginning(one) != _beginning(other)
    if (op_of(node), one.index()) != (op_of(other_node), other.index()):
        return True
    sources = zip(node.inputs, other_node.inputs, strict=False)
    return any(_are_other_sources(one, other) for one, other in sources if one and other)


def _are_other_sources(one: ir.Value, other: ir.Value) -> bool:
    if one.name == other.name or is_ours(one.name) or is_ours(other.name):
        return False
    if one.is_initializer() and other.is_initializer():
        return _beginning(one) != _beginning(other)
    return _series(one.name) is None or _series(one.name) != _series(other.name)


def _beginning(value: ir.Value) -> bytes | None:
    tensor = stored(value)
    if tensor is None or tensor.dtype == ir.DataType.STRING:
        return None
    return read_bytes(tensor, 0, min(tensor.nbytes, _COMPARED_BYTES)).tobytes()
