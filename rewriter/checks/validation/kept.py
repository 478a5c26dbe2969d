"""Compares what a rewrite should leave alone: every node and tensor outside the replaced sites.

Values of one name are paired, and then so are their producers' inputs, whatever those are called. Identities, merged
duplicates and the way a constant is stored therefore make no difference. Only the result is walked.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnx_qmoe.checks.validation import namesakes
from onnx_qmoe.checks.validation.namesakes import TrustedNamesakes, is_glue
from onnx_qmoe.checks.validation.pairing import Opaque, Pair
from onnx_qmoe.checks.validation.tensors import Difference, TensorPair, lost_biases, tensor_differences
from onnx_qmoe.cupy_kernels.cpu.encoder import rounding_cost
from onnx_qmoe.editing.copying import live_nodes
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.ops.qmoe.guards import is_guard
from onnx_qmoe.ops.rotary import read_table, stands_for
from onnx_qmoe.ops.site import ROUNDING
from onnx_qmoe.report.records import Failure, Validation
from onnx_qmoe.rules.graph.constants import splat_value, stored
from onnx_qmoe.rules.graph.nodes import FLOAT_TYPES, describe, graphs_of, nodes_of, op_of, operand, operands
from onnx_qmoe.rules.graph.operators import CASTS, GATHERS, RESHAPES, op_set
from onnx_qmoe.text import first_line

_MAY_DO_NOTHING = RESHAPES | CASTS | op_set("Expand Dropout")
_NEUTRAL = {"Mul": 1, "Div": 1, "Add": 0, "Sub": 0}
_QUANTIZERS = op_set("QuantizeLinear DequantizeLinear DynamicQuantizeLinear")
_READ_SOME_ROWS = GATHERS | op_set("Slice RotaryEmbedding GroupQueryAttention EmbedLayerNormalization")
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_LISTED = 3


def check_kept(
    before: ir.Model,
    after: ir.Model,
    in_before: TrustedNamesakes,
    pairs: Sequence[Pair],
    opaque: Sequence[Opaque],
    result: Validation,
) -> float:
    """Records failures and advice. Returns how far the differences that it lets pass may move the outputs."""
    walk = _Walk(before, after, in_before, pairs, opaque)
    # A repack of another tool's file records its target alone, and is exact only beside that file.
    options = recorded_options(after)
    was_quantized = any(op_of(pair.site.y.producer()) == op_of(pair.found.node) for pair in pairs)
    is_ours = "format" in options or (bool(options) and was_quantized)
    walk.run(is_ours)
    differences = [*tensor_differences(walk.tensors), *walk.differences]
    if not differences:
        return 0.0
    cost = _format_cost(pairs)
    replaced = {node for pair in pairs for node in pair.site.replaced_nodes}
    result.failures += [
        Failure("model", f"the bias '{name}' is gone") for name in list(lost_biases(before, after, replaced))[:_LISTED]
    ]
    tolerated = []
    for each in differences:
        is_unexplained = not each.is_in_glue and (each.is_a_changed_weight or not walk.is_restructured)
        if (is_ours and is_unexplained) or each.unread_row_error > cost:
            result.failures.append(Failure("model", f"something else changed, outside the experts: {each.message}"))
        else:
            tolerated.append(each.message)
    if tolerated:
        listed = "; ".join(tolerated[:_LISTED])
        if len(tolerated) > _LISTED:
            listed += f"; and {len(tolerated) - _LISTED} more"
        result.advice.append(f"the models also differ outside the experts, which only the run judges: {listed}")
    if is_ours:
        return 0.0
    # Only weights that another tool has quantized, or a narrower type, may move a result by more than rounding.
    if walk.has_quantizers or any(each.is_a_rounded_matrix for each in differences):
        return cost
    return 3 * max((ROUNDING.get(pair.new.dtype, 0) for pair in walk.tensors), default=0.0)


def _format_cost(pairs: Sequence[Pair]) -> float:
    """Measures what plain rounding to the coarsest of the formats costs."""
    sample = np.random.default_rng(0).standard_normal((128, 256), np.float32)
    schemes = {pair.found.projections[0].scheme for pair in pairs}
    return max((rounding_cost(sample, scheme) for scheme in schemes), default=0.0)


def _is_table(value: ir.Value) -> bool:
    """Whether a run reads only some of its rows."""
    for node, _ in value.uses():
        if node.op_type in _READ_SOME_ROWS or (node.op_type in _MAY_DO_NOTHING and _is_table(node.outputs[0])):
            return True
    return False


class _Walk:
    """Walks both graphs back from the values of one name, and collects what differs and the tensors to compare.

    `is_restructured` says that a later pass has fused, folded or converted something.
    """

    def __init__(
        self,
        before: ir.Model,
        after: ir.Model,
        in_before: TrustedNamesakes,
        pairs: Sequence[Pair],
        opaque: Sequence[Opaque],
    ) -> None:
        self.before, self.after, self._in_before = before, after, in_before
        self.differences: list[Difference] = []
        self.tensors: list[TensorPair] = []
        self.is_restructured = before.opset_imports.get("") != after.opset_imports.get("")
        self.is_restructured |= bool(in_before.renumbered) or any(pair.is_by_weights for pair in pairs)
        self._replaced = {pair.site.y: pair.output for pair in pairs}
        self._replaced |= {each.original: each.output for each in opaque if each.original}
        self._replacing = {*self._replaced.values(), *(each.output for each in opaque)}
        self._unpaired = {each.output for each in opaque if each.original is None}
        self._quantized = {*(pair.found.node for pair in pairs), *(each.node for each in opaque)}
        self._accounted = self._quantized | {
            pair.output.producer() for pair in pairs if pair.output and pair.layer is None
        }
        self._accounted |= {each.output.producer() for each in opaque}
        self._nodes = nodes_of(after.graph)
        self.has_quantizers = bool(self._unpaired) or any(node.op_type in _QUANTIZERS for node in self._nodes)
        self._inputs = [
            (pair.site.x, operand(pair.found.node, 0))
            for pair in pairs
            if in_before.renumbered and pair.layer is None and not pair.site.looks_up
        ]
        self._names = {value.name for node in self._nodes for value in node.outputs}
        self._seen: set[tuple[ir.Value, ir.Value]] = set()
        self._pending: list[tuple[ir.Value, ir.Value, ir.Node | None]] = []

    def run(self, is_ours: bool) -> None:
        for old, new in self._namesakes():
            if old not in self._replaced:
                self._pending.append((old, new, None))
            while self._pending:
                self._compare(*self._pending.pop())
        if is_ours and not self._in_before.renumbered:
            self._find_added_nodes()

    def _find_added_nodes(self) -> None:
        live = live_nodes(self.after)
        for node in self._nodes:
            if node in live and node not in self._accounted and not is_glue(node):
                self.is_restructured |= node.op_type in _QUANTIZERS
                if node.op_type not in ("Constant", "Identity"):
                    self.differences.append(Difference(f"the original has no {describe(node)}"))

    def _namesakes(self) -> Iterator[tuple[ir.Value, ir.Value]]:
        yield from self._inputs
        weights = self.before.graph.initializers
        for graph in graphs_of(self.after.graph):
            for name, new in graph.initializers.items():
                is_renumbered = self._in_before.is_renumbered(name)
                if name in weights and not is_renumbered and self._quantized.isdisjoint(new.consumers()):
                    yield weights[name], new
        for node in self._nodes:
            if node in self._quantized:
                continue
            for new in node.outputs:
                old = self._in_before.get(new)
                if new.name and old is not None:
                    yield old, new
        outputs = {value.name: value for value in self.after.graph.outputs}
        for old in self.before.graph.outputs:
            if old.name in outputs:
                yield old, outputs[old.name]
            else:
                self.differences.append(Difference(f"the output '{old.name}' is gone"))
        for key in sorted(self.before.functions.keys() & self.after.functions.keys()):
            yield from zip(self.before.functions[key].outputs, self.after.functions[key].outputs, strict=False)

    def _behind_identities(self, value: ir.Value) -> ir.Value:
        while value not in self._replaced and value not in self._replacing:
            node = value.producer()
            if node is None or not operands(node) or not (op_of(node) == "Identity" or is_guard(node)):
                break
            value = operands(node)[0]
        return value

    def _compare(self, old: ir.Value, new: ir.Value, reader: ir.Node | None) -> None:
        """Compares where two values come from. `reader` is the node of the result that led here."""
        old, new = self._behind_identities(old), self._behind_identities(new)
        if (old, new) in self._seen or new in self._unpaired:
            return
        self._seen.add((old, new))
        source, node = old.producer(), new.producer()
        tensor, new_tensor = stored(old), stored(new)
        if old in self._replaced:
            expected = self._replaced[old]
            is_alike = expected is None or expected is new
        elif tensor is not None and new_tensor is not None:
            self.is_restructured |= tensor.dtype != new_tensor.dtype and tensor.dtype in FLOAT_TYPES
            glue = namesakes.is_ours(new.name)
            is_table = len(tensor.shape) > 1 and _is_table(new)
            self.tensors.append(
                TensorPair(f"tensor '{new.name}'", tensor, new_tensor, glue, old.name == new.name, is_table)
            )
            return
        elif tensor is not None and self._compare_rotary_table(old, tensor, new):
            return
        elif source is None or node is None:
            is_alike = source is node and tensor is new_tensor and self._is_the_same_input(old, new)
        else:
            self._accounted.add(node)
            is_alike = (source.op_identifier(), old.index()) == (node.op_identifier(), new.index())
            if is_alike:
                self._compare_nodes(source, node)
        if not is_alike:
            self._record_other_origin(old, new, reader)

    def _compare_rotary_table(self, old: ir.Value, tensor: ir.TensorProtocol, new: ir.Value) -> bool:
        """Compares `new` with the tensor if it is a rotary table that we stored smaller, and says whether it is."""
        node = new.producer()
        if node is None or not is_glue(node):
            return False
        table = read_table(new)
        if table is None:
            return False
        if not stands_for(table, tensor):
            message = f"the rotary table '{old.name}' differs"
            self.differences.append(Difference(message, is_a_changed_weight=True, unread_row_error=math.inf))
        return True

    def _record_other_origin(self, old: ir.Value, new: ir.Value, reader: ir.Node | None) -> None:
        self.is_restructured |= self._shows_a_pass(old, new)
        where = f"'{new.name}' comes from"
        if reader is not None and old.name != new.name:
            where = f"{describe(reader)} reads"
        at = reader or new.producer()
        message = f"{where} {_origin(new)} instead of {_origin(old)}"
        self.differences.append(Difference(message, at is not None and is_glue(at)))

    def _is_the_same_input(self, old: ir.Value, new: ir.Value) -> bool:
        if old.graph is None or new.graph is None or old.graph is self.before.graph:
            return old.name == new.name
        if not old.is_graph_input() or not new.is_graph_input():
            return False
        return old.graph.inputs.index(old) == new.graph.inputs.index(new)  # of a subgraph or a function

    def _shows_a_pass(self, old: ir.Value, new: ir.Value) -> bool:
        """Whether a graph optimization, and not a fault, explains why the two values have different origins."""
        source, node = old.producer(), new.producer()
        if stored(old) is not None:  # converted
            return node is not None and (node.op_type in _QUANTIZERS or node.op_type in CASTS)
        if source is None:
            return False
        if stored(new) is not None:  # folded
            return old.name == new.name or old.name not in self._names
        if source.op_identifier() in self.before.functions:  # inlined
            return True
        is_neutral = source.op_type in _NEUTRAL and _NEUTRAL[source.op_type] in map(splat_value, source.inputs)
        if is_neutral or source.op_type in _MAY_DO_NOTHING:  # dropped, or merged with the one before it
            return node is None or old.name not in self._names or _is_one_of(node, source.predecessors())
        if node is None or _is_one_of(node, source.predecessors()):  # nodes were left out
            return False
        if new.name != old.name and self._in_before.get(new):  # the wrong value is read
            return False
        computed = [value for value in operands(source) if value.producer() and stored(value) is None]
        return any(value.name not in self._names for value in computed)  # fused

    def _compare_nodes(self, old: ir.Node, new: ir.Node) -> None:
        problems = []
        for name in sorted(old.attributes.keys() | new.attributes.keys()):
            one, other = (self._attribute(node, name) for node in (old, new))
            if one is None or other is None or one.type != other.type:
                # ONNX Runtime saves its own operators with their defaults, which we do not know.
                self.is_restructured |= one is None and bool(new.domain)
                problems.append(f"another {name}")
            elif one.type == ir.AttributeType.TENSOR and not one.is_ref() and not other.is_ref():
                subject = f"the {name} of {describe(new)}"
                self.tensors.append(TensorPair(subject, one.value, other.value, is_glue(new)))
            elif one.type not in _GRAPH_TYPES and _stored_as(one) != _stored_as(other):
                problems.append(f"{name}={other.value!r} instead of {one.value!r}")
        sources = list(itertools.zip_longest(old.inputs, new.inputs))
        for name in sorted(old.attributes.keys() & new.attributes.keys()):
            graphs = [_graphs_in(node.attributes[name]) for node in (old, new)]
            for old_graph, new_graph in zip(*graphs, strict=False):
                sources += itertools.zip_longest(old_graph.outputs, new_graph.outputs)
        for one_source, other_source in sources:
            if one_source is not None and other_source is not None:
                self._pending.append((one_source, other_source, new))
            elif one_source is not other_source:
                problems.append("other inputs")
        if problems:
            self.differences.append(Difference(f"{describe(new)} has {first_line(problems[0], 120)}", is_glue(new)))

    def _attribute(self, node: ir.Node, name: str) -> ir.Attr | None:
        """Returns the node's attribute or else its operator's default, which some passes spell out."""
        if name in node.attributes:
            return node.attributes[name]
        return _defaults(node.op_type, self.before.opset_imports.get(node.domain, 1), node.domain).get(name)


def _is_one_of(node: ir.Node, originals: Sequence[ir.Node]) -> bool:
    def reads(each: ir.Node) -> list[str | None]:
        return [op_of(each), *(value.name for value in operands(each))]

    return reads(node) in map(reads, originals)


def _origin(value: ir.Value) -> str:
    node = value.producer()
    if node is None:
        return f"'{value.name}'"
    return describe(node)


def _graphs_in(attribute: ir.Attr) -> Sequence[ir.Graph]:
    if attribute.is_ref() or attribute.type not in _GRAPH_TYPES:
        return ()
    if attribute.type == ir.AttributeType.GRAPH:
        return [attribute.value]
    return attribute.value


def _stored_as(attribute: ir.Attr) -> object:
    """Returns the attribute as a file holds it, with floats in 32 bits. A model in memory may hold more."""
    if attribute.is_ref() or attribute.type == ir.AttributeType.INT:
        return attribute.ref_attr_name, attribute.value
    return ir.serde.serialize_attribute(ir.Attr(attribute.name, attribute.type, attribute.value)).SerializeToString()


@functools.cache
def _defaults(op_type: str, version: int, domain: str) -> dict[str, ir.Attr]:
    if not onnx.defs.has(op_type, version, domain):
        return {}
    defaults = (each.default_value for each in onnx.defs.get_schema(op_type, version, domain).attributes.values())
    return {proto.name: ir.serde.deserialize_attribute(proto) for proto in defaults if proto.name}
