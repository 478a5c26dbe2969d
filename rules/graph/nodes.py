"""Small questions about nodes and values, and a memo that lasts for one search."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import onnx_ir as ir

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")
Memos: TypeAlias = dict[Any, dict[Any, Any]]


def op_set(names: str) -> frozenset[str]:
    return frozenset(names.split())


FLOAT_TYPES = frozenset({ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE})
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
GATHERS = frozenset({"Gather", "GatherND", "GatherElements", "Compress"})
SCATTERS = frozenset({"ScatterND", "ScatterElements"})
CUTS = frozenset({"Split", "Slice", "SplitToSequence", "SequenceAt"})
CASTS = frozenset({"Cast", "CastLike"})
COMPARISONS = op_set("Equal Less Greater LessOrEqual GreaterOrEqual")
MEASURES = frozenset({"Shape", "Size"})
_DATA_FIRST = (RESHAPES | GATHERS | CUTS) | op_set(
    "CastLike Expand Tile Pad TopK CumSum OneHot ReduceSum ReduceMax ReduceMin ReduceMean ReduceProd"
)
_GRAPH_ATTRIBUTES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)

_memos: contextvars.ContextVar[Memos | None] = contextvars.ContextVar("memos", default=None)


@contextlib.contextmanager
def remembering(memos: Memos | None = None) -> Iterator[None]:
    """Within this block the graph does not change, so `memoized` functions may keep their answers.

    `memos` carries them from one block to a later one on the same graph.
    """
    token = _memos.set({} if memos is None else memos)
    try:
        yield
    finally:
        _memos.reset(token)


def memoized(function: Callable[[Key], Result]) -> Callable[[Key], Result]:
    @functools.wraps(function)
    def remembered(key: Key) -> Result:
        memos = _memos.get()
        if memos is None:
            with remembering():
                return remembered(key)
        memo = memos.get(function)
        if memo is None:
            memo = memos[function] = {}
        if key not in memo:
            memo[key] = function(key)
        return memo[key]

    return remembered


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
    return node if op_of(node) in ops else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator requires."""
    value = optional_operand(node, index)
    if value is None:
        raise MalformedGraphError(f"{describe(node)} lacks its input {index}")
    return value


def optional_operand(node: ir.Node, index: int) -> ir.Value | None:
    inputs = node.inputs
    return inputs[index] if index < len(inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def contents_read(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs, less the one of which a CastLike takes only the type."""
    if node.op_type == "CastLike":
        return node.inputs[:1]
    return node.inputs


def data_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs whose numbers reach the output, as opposed to those that give shapes, axes and indices."""
    if node.op_type in _DATA_FIRST:
        return node.inputs[:1]
    if node.op_type in SCATTERS:
        return node.inputs[::2]
    if node.op_type == "ConstantOfShape":
        return ()
    return node.inputs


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
    """As `graph.all_nodes()`, in a third of the time."""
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
        if found.type in _GRAPH_ATTRIBUTES and not found.is_ref():
            graphs += [found.value] if found.type == ir.AttributeType.GRAPH else found.value
    return graphs


def graphs_of(graph: ir.Graph) -> list[ir.Graph]:
    """The graph and all that it holds."""
    inner = (each for node in graph if node.attributes.data for each in subgraphs_of(node))
    return [graph, *(found for each in inner for found in graphs_of(each))]


def describe(node: ir.Node) -> str:
    name = node.name or next((value.name for value in node.outputs if value.name), None)
    return f"{node.op_type} '{name}'" if name else node.op_type


@memoized
def positions(graph: ir.Graph) -> dict[ir.Node, int]:
    return {node: position for position, node in enumerate(graph)}


class MalformedGraphError(ValueError):
    """The graph breaks the rules of ONNX itself."""
