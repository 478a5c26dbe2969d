"""Finds what in the quantized model stands for what in the original."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import onnx_ir as ir

from onnx_qmoe.checks.validation.by_weights import UnpairedLinears
from onnx_qmoe.checks.validation.namesakes import QUANTIZED, Namesakes, is_glue, is_ours
from onnx_qmoe.ops.embedding import EmbeddingSite, read_gather
from onnx_qmoe.ops.matmul_nbits import MatMulSite, read_matmul_nbits
from onnx_qmoe.ops.qmoe.node import QmoeNode
from onnx_qmoe.ops.qmoe.site import MoeSite
from onnx_qmoe.ops.site import QuantizedNode, Site
from onnx_qmoe.report.records import Failure
from onnx_qmoe.rules.embeddings import match_embedding
from onnx_qmoe.rules.graph.constants import integers
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, describe, nodes_of, op_of, operands, optional_operand
from onnx_qmoe.rules.graph.operators import LINEAR_OPS as PRODUCTS
from onnx_qmoe.rules.graph.operators import MEASURES
from onnx_qmoe.rules.matmuls import match_matmul

_LONGEST_GLUE = 12
_LOOKUP = "com.microsoft.GatherBlockQuantized"


Found = TypeVar("Found", bound=QuantizedNode)


@dataclasses.dataclass(eq=False)
class Pair(Generic[Found]):
    """A site of the original, and the quantized node that stands for it."""

    site: Site
    found: Found
    output: ir.Value | None  # what stands for the site's y, if that can be told
    is_by_weights: bool = False  # whether only they showed the site

    @property
    def layer(self) -> int | None:
        """Its number in the report, which lists only the sites with experts."""
        if not self.site.has_experts:
            return None
        return self.site.index

    def failure(self, check: Any, message: str, expert: int | None = None) -> Failure:
        if self.layer is not None:
            return Failure(check, message, self.layer, expert)
        if check == "quantization":
            return Failure(check, f"the weights of {describe(self.found.node)}: {message}")
        return Failure(check, f"{describe(self.found.node)}: {message}")


@dataclasses.dataclass(eq=False)
class Opaque:
    """A quantized operator whose weights we do not read, and the value that it replaces, if that is known."""

    node: ir.Node
    original: ir.Value | None
    output: ir.Value


def _qmoe_behind(value: ir.Value) -> ir.Node | None:
    """Follows first operands back from a layer's output to its QMoE node."""
    frontier = [value]
    for _ in range(_LONGEST_GLUE):
        nodes = list(dict.fromkeys(filter(None, (each.producer() for each in frontier))))
        for node in nodes:
            if node.op_type == "QMoE":
                return node
        frontier = [operands(node)[0] for node in nodes if node.inputs and op_of(node) not in PRODUCTS | MEASURES]
    return None


def pair_layers(sites: Sequence[MoeSite], nodes: Sequence[QmoeNode], in_after: Namesakes) -> list[Pair[QmoeNode]]:
    """Pairs layers by the names of their outputs, which we keep, and the rest by order, for tools that do not."""
    unpaired, pairs, left = {found.node: found for found in nodes}, [], []
    for site in sites:
        output = in_after.get(site.y)
        if output is None:
            left.append(site)
            continue
        node = _qmoe_behind(output)
        if node in unpaired:
            pairs.append(Pair(site, unpaired.pop(node), output))
    if len(left) == len(unpaired):
        for site, found in zip(left, unpaired.values(), strict=True):
            pairs.append(Pair(site, found, _result_of(site, found.node)))
    return sorted(pairs, key=lambda pair: pair.site.index)


def _result_of(site: MoeSite, node: ir.Node) -> ir.Value | None:
    """Finds what stands for the layer's output without its name: the end of our glue, or a fused node's result."""
    if is_glue(node):
        return _end_of_glue(node.outputs[0])
    if site.match.region is None:
        return node.outputs[0]
    return None


def _end_of_glue(value: ir.Value) -> ir.Value:
    """Follows our glue to its last value, the only one that has the name of what it replaced and not one of ours."""
    while is_ours(value.name):
        users = [node for node in value.consumers() if is_glue(node) and op_of(node) not in MEASURES]
        if not users:
            break
        value = users[0].outputs[0]
    return value


def _producer(value: ir.Value | None) -> ir.Node | None:
    if value is None:
        return None
    return value.producer()


def _counterpart(value: ir.Value, in_before: Namesakes) -> ir.Value | None:
    """Finds the original's value by its name or, where a tool renamed it, by a node that reads it in both models."""
    namesake = in_before.get(value)
    if namesake is not None:
        return namesake
    for reader, position in value.uses():
        same = _producer(in_before.get(reader.outputs[0]))
        if same is not None and op_of(same) == op_of(reader) and len(same.inputs) == len(reader.inputs):
            return same.inputs[position]
    return None


def pair_others(before: ir.Model, after: ir.Model, in_before: Namesakes) -> tuple[list[Pair], list[Opaque]]:
    """Pairs the newly quantized operators outside the experts, and lists those whose weights cannot be read."""
    pairs: list[Pair] = []
    opaque, unread = [], []
    for node in (node for node in nodes_of(after.graph) if node.op_type in QUANTIZED):
        for part, rows in _parts(node, in_before):
            output = _behind_glue(part, in_before)
            original = _counterpart(output, in_before)
            source = _producer(original)
            if op_of(source) == op_of(output.producer()):
                continue
            try:
                pairs.append(Pair(*_read(node, rows, source, len(pairs)), output))
            except Mismatch:
                opaque.append(Opaque(node, original, output))
                unread.append((opaque[-1], part, rows))
    if not unread:
        return pairs, opaque
    linears = UnpairedLinears(before, after, {pair.site.match.node for pair in pairs})
    for each, part, rows in unread:
        with contextlib.suppress(Mismatch):
            found = _by_weights(each, part, rows, linears, len(pairs))
            pairs += found
            if found:
                opaque.remove(each)
    return pairs, opaque


def _by_weights(
    unpaired: Opaque, part: ir.Value, rows: range | None, linears: UnpairedLinears, index: int
) -> list[Pair]:
    """Pairs an operator that no name has paired with the linears or the embedding that its weights resemble."""
    node = unpaired.node
    if op_of(node) == _LOOKUP:
        found, output = read_gather(node), _end_of_glue(part)
        return [Pair(EmbeddingSite(index, each), found, output, True) for each in linears.table_of(found)]
    if node.op_type != "MatMulNBits" or optional_operand(node, 5) is not None:
        return []
    parts = linears.parts_of(node, part, rows or range(attribute(node, "N", 0)))
    return [
        Pair(MatMulSite(index + number, each.original), read_matmul_nbits(node, each.rows), each.output, True)
        for number, each in enumerate(parts)
    ]


def _parts(node: ir.Node, in_before: Namesakes) -> Sequence[tuple[ir.Value, range | None]]:
    """Lists the node's result or, if it holds merged siblings, each one's result and rows."""
    whole, users = node.outputs[0], node.outputs[0].consumers()
    if len(users) != 1 or op_of(users[0]) != "Split" or _counterpart(whole, in_before) is not None:
        return [(whole, None)]
    widths = integers(optional_operand(users[0], 1))
    if not widths or len(widths) != len(users[0].outputs) or attribute(users[0], "axis") != -1:
        return [(whole, None)]
    edges = list(itertools.accumulate(widths, initial=0))
    return list(zip(users[0].outputs, itertools.starmap(range, itertools.pairwise(edges)), strict=True))


def _behind_glue(value: ir.Value, in_before: Namesakes) -> ir.Value:
    """Steps past a Gemm's bias, or past what brings an embedding's rows into shape."""
    glue = ["Add"]
    if op_of(value.producer()) == _LOOKUP:
        glue = ["Reshape", "Slice"]
    for operator in glue:
        users = value.consumers()
        if _counterpart(value, in_before) is None and len(users) == 1 and users[0].op_type == operator:
            value = users[0].outputs[0]
    return value


def _read(node: ir.Node, rows: range | None, source: ir.Node | None, index: int) -> tuple[Site, QuantizedNode]:
    """Reads the source as a site and the node as its replacement, or raises Mismatch."""
    if source is not None and op_of(node) == _LOOKUP:
        return EmbeddingSite(index, match_embedding(source)), read_gather(node)
    if source is not None and node.op_type == "MatMulNBits":
        return MatMulSite(index, match_matmul(source)), read_matmul_nbits(node, rows)
    raise Mismatch("its weights are not read", "its output alone is judged", node)
