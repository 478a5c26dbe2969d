"""Finds a model's layers, proves each one, and sets aside those that the user excluded."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.garbage import paused_gc
from onnx_qmoe.proof.prover import Proof, Prover
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import MalformedGraphError, Memos, nodes_of, op_of
from onnx_qmoe.rules.moe.finder import find
from onnx_qmoe.rules.moe.layer import Finding, MoeLayer, Refusal, RoutedAttention
from onnx_qmoe.text import first_line, plural

OLDEST_OPSET = 13


@dataclasses.dataclass
class Entry:
    """One finding, numbered in the order in which the model runs."""

    index: int
    finding: Finding
    excluded: bool = False
    proof: Proof = dataclasses.field(default_factory=Proof)

    @property
    def layer(self) -> MoeLayer | None:
        """The layer, if it is to be rewritten."""
        return self.finding if isinstance(self.finding, MoeLayer) and not self.excluded else None

    @property
    def is_refused(self) -> bool:
        return isinstance(self.finding, Refusal) and not self.excluded

    def matches(self, pattern: str) -> bool:
        """A pattern names a layer by its number, its name, or the name of one of its weights."""
        names = (str(self.index), self.finding.name, *self.finding.aliases)
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)

    def refuse(self, mismatch: Mismatch) -> None:
        found = self.finding
        node = mismatch.node or found.node
        self.finding = Refusal(found.name, found.aliases, node, found.weight_bytes, mismatch.reason, mismatch.remedy)


@dataclasses.dataclass
class Survey:
    entries: list[Entry]
    attention: list[RoutedAttention]
    why_empty: str
    memos: Memos  # what the rules know of the graph, such as its shapes

    @property
    def accepted(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.layer is not None]


def survey(model: ir.Model, prover: Prover, exclude: Sequence[str] = ()) -> Survey:
    memos: Memos = {}
    with paused_gc():
        try:
            findings = find(model, memos)
        except (MalformedGraphError, IndexError, TypeError, ValueError, AttributeError) as error:
            # The rules take a node's inputs and attributes to be as ONNX defines them.
            raise InputError(
                f"the model breaks the rules of ONNX ({first_line(error, 160)}); export it again"
            ) from error
        attention = [finding for finding in findings if isinstance(finding, RoutedAttention)]
        entries = [Entry(index, found) for index, found in enumerate(f for f in findings if f not in attention)]
        for entry in entries:
            entry.excluded = any(map(entry.matches, exclude))
            if (layer := entry.layer) is not None:
                try:
                    _check_opset(model)
                    entry.proof = prover.prove(layer, model, memos)
                except Mismatch as mismatch:
                    entry.refuse(mismatch)
        return Survey(entries, attention, "" if entries else _why_empty(model), memos)


def _check_opset(model: ir.Model) -> None:
    if (opset := model.opset_imports.get("", 0)) < OLDEST_OPSET:
        remedy = f"export with opset {OLDEST_OPSET} or later, or convert the model with onnx.version_converter"
        raise Mismatch(f"the model uses opset {opset}", remedy)


def _why_empty(model: ir.Model) -> str:
    ops = [op_of(node) for node in nodes_of(model.graph)]
    if count := ops.count("com.microsoft.QMoE"):
        nodes = plural(count, "QMoE node")
        return f"the model is already quantized: it has {nodes}; `onnx-qmoe repack` changes their layout"
    if "com.microsoft.MatMulNBits" in ops and "TopK" in ops:
        return "no float experts found, and the model has MatMulNBits nodes; start from the float export"
    return "no MoE layer found: this looks like a dense model"
