"""Small questions about nodes and values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnx_qmoe.rules.graph.operators import CASTS, CUTS, GATHERS, MEASURES, RESHAPES, SCATTERS, op_set
from onnx_qmoe.rules.graph.walks import memoized, walk

FLOAT_TYPES = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE})
_DATA_FIRST = (RESHAPES | GATHERS | CUTS | CASTS) | op_set(
    "Expand Tile Pad TopK CumSum OneHot ReduceSum ReduceMax ReduceMin ReduceMean ReduceProd"
)
_GRAPH_ATTRIBUTES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def op_of(node: ir.Node | None) -> str:
    """The operator, prefixed with its domain unless that is ONNX's own."""
    if node is None:
        return ""
    if node.domain:
        return f"{node.domain}.{node.op_type}"
    return node.op_type


def producer_of(value: ir.Value | None, *ops: str) -> ir.Node | None:
    """The node that produces the value, if it is one of these operators."""
    if value is None:
        return None
    node = value.producer()
    if op_of(node) not in ops:
        return None
    return node


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = optional_operand(node, index)
    if value is None:
        raise MalformedGraphError(f"{describe(node)} lacks its input {index}")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    inputs = node.inputs
    if index >= len(inputs):
        return None
    return inputs[index]


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def values_behind(
    starts: Iterable[ir.Value], follow: Callable[[ir.Node], Iterable[ir.Value | None]]
) -> Iterator[ir.Value]:
    """Walk back from the starts. `follow` gives those inputs of a node that the walk goes on to."""

    def step(value: ir.Value) -> Iterable[ir.Value | None]:
        node = value.producer()
        if node is None:
            return ()
        return follow(node)

    return walk(starts, step)


def nodes_behind(starts: Iterable[ir.Value], passes: Callable[[ir.Node], bool]) -> Iterator[ir.Node]:
    """Walk back from the starts through the nodes that pass the test. The first that fail it are yielded too."""

    def step(node: ir.Node) -> list[ir.Node | None]:
        if not passes(node):
            return []
        return [value.producer() for value in operands(node)]

    return walk((value.producer() for value in starts), step)


def both_orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of a commutative node, as they stand and swapped."""
    left, right = operand(node, 0), operand(node, 1)
    return [(left, right), (right, left)]


def contents_read(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs, less the one of which a CastLike takes only the type."""
    if node.op_type == "CastLike":
        return node.inputs[:1]
    return node.inputs


def data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose numbers reach the output, as opposed to those that give shapes, axes and indices."""
    if node.op_type in _DATA_FIRST:
        return operands(node)[:1]
    if node.op_type in SCATTERS:
        return operands(node)[::2]
    if node.op_type == "ConstantOfShape":
        return []
    return operands(node)


def skip(passes: Callable[[ir.Node], bool], value: ir.Value, seen: list[ir.Node] | None = None) -> ir.Value:
    """Go back along first inputs while the nodes pass the test, and add each of those nodes to `seen`."""
    node = value.producer()
    while node is not None and passes(node):
        if seen is not None:
            seen.append(node)
        value = operand(node, 0)
        node = value.producer()
    return value


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.data.get(name)
    if found is None or found.value is None:
        return default
    return found.value


def axis_of(node: ir.Node) -> int:
    """The attribute `axis`, with its operator's default."""
    if node.op_type in ("TopK", "Softmax", "LogSoftmax", "Hardmax", "OneHot"):
        return attribute(node, "axis", -1)
    return attribute(node, "axis", 0)


def is_choice(value: ir.Value) -> bool:
    """Whether these are the indices that a TopK or an ArgMax gives."""
    op = op_of(value.producer())
    return op == "ArgMax" or (op == "TopK" and value.index() == 1)


def subscripts_of(einsum: ir.Node) -> tuple[list[str], str]:
    """The letters of each input and of the result; an ellipsis is one full stop."""
    inputs, _, result = attribute(einsum, "equation").replace(" ", "").replace("...", ".").partition("->")
    return inputs.split(","), result


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that use a value's contents, not only its shape or type."""
    found: dict[ir.Node, None] = {}
    for node, index in value.uses():
        if node.op_type not in MEASURES and (node.op_type, index) != ("CastLike", 1):
            found[node] = None
    return list(found)


def nodes_of(graph: Iterable[ir.Node]) -> list[ir.Node]:
    """The nodes of a graph and of its subgraphs, found in a third of the time that `graph.all_nodes()` takes."""
    nodes = []
    for node in graph:
        nodes.append(node)
        if node.attributes.data:
            for inner in subgraphs_of(node):
                nodes += nodes_of(inner)
    return nodes


def subgraphs_of(node: ir.Node) -> list[ir.Graph]:
    graphs: list[ir.Graph] = []
    for found in node.attributes.data.values():
        if found.type not in _GRAPH_ATTRIBUTES or found.is_ref():
            continue
        if found.type == ir.AttributeType.GRAPH:
            graphs.append(found.value)
        else:
            graphs += found.value
    return graphs


def graphs_of(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and all that it holds."""
    inner = (each for node in graph if node.attributes.data for each in subgraphs_of(node))
    return [graph, *(found for each in inner for found in graphs_of(each))]


def describe(node: ir.Node) -> str:
    for name in (node.name, *(value.name for value in node.outputs)):
        if name:
            return f"{node.op_type} '{name}'"
    return node.op_type


def describe_source(value: ir.Value) -> str:
    """Name the node or the graph input that gives the value."""
    node = value.producer()
    if node is None:
        return f"the input '{value.name}'"
    return describe(node)


@memoized
def positions(graph: ir.Graph) -> dict[ir.Node, int]:
    return {node: position for position, node in enumerate(graph)}


class MalformedGraphError(ValueError):
    """The graph breaks the rules of ONNX itself."""
