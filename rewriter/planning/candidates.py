"""What was found in a model: the input of planning."""

from __future__ import annotations

import dataclasses
from fnmatch import fnmatchcase

import onnx_ir as ir

from onnx_qmoe.ops.qmoe.site import MoeSite
from onnx_qmoe.ops.rotary import Table
from onnx_qmoe.ops.site import Site
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.walks import Memos
from onnx_qmoe.rules.moe.layer import Finding, MoeLayer, Refusal


def is_named(pattern: str, *names: str) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


@dataclasses.dataclass
class Candidate:
    """Something that looks like an MoE layer, numbered in the order in which the model runs."""

    index: int
    finding: Finding
    excluded: bool = False
    site: MoeSite | None = None  # if it is to be rewritten

    @property
    def refusal(self) -> Refusal | None:
        if isinstance(self.finding, Refusal) and not self.excluded:
            return self.finding
        return None

    def matches(self, pattern: str) -> bool:
        """Whether a pattern names the layer: by its number, its name, or the name of one of its weights."""
        return is_named(pattern, str(self.index), self.finding.name, *self.finding.aliases)

    def refuse(self, mismatch: Mismatch) -> None:
        found, self.site = self.finding, None
        node = mismatch.node or found.node
        self.finding = Refusal(found.name, found.aliases, node, found.weight_bytes, mismatch.reason, mismatch.remedy)


@dataclasses.dataclass
class Analysis:
    layers: list[Candidate]
    others: list[Site]  # those outside the experts, if they were asked for
    tables: dict[ir.Value, Table]  # a smaller form for rotary tables, likewise
    notes: list[str]
    why_empty: str
    memos: Memos  # what the rules know of the graph, such as its shapes

    @property
    def sites(self) -> list[Site]:
        """Those that are to be rewritten: the layers, and then the others."""
        return [*(layer.site for layer in self.layers if layer.site), *self.others]

    @property
    def float_layers(self) -> list[MoeLayer]:
        """The layers that were recognised, whether or not they are to be rewritten."""
        return [layer.finding for layer in self.layers if isinstance(layer.finding, MoeLayer)]
