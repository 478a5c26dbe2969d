"""The model with a hole where each site was. ONNX Runtime runs what is left, and the fitter fills the holes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.copying import ModelCopy
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.ops.site import Site
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.rules.graph.nodes import graphs_of, remembering, subgraphs_of
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.targets.target import Provider


def _outside_loops(graph: ir.Graph) -> set[ir.Graph]:
    branches = [branch for node in graph if node.op_type == "If" for branch in subgraphs_of(node)]
    return {graph}.union(*map(_outside_loops, branches))


class PartitionedGraph:
    """A hole's inputs are its site's. A site in the body of a loop stays as it is, and gets no calibration."""

    def __init__(self, plan: Plan, provider: Provider) -> None:
        original = plan.loaded.model
        reachable = _outside_loops(original.graph)
        sites = [each.site for each in plan.replacements if each.site.y.graph in reachable]
        copy = ModelCopy(original, {node: site.inputs for site in sites if (node := site.y.producer())})
        self.model, self.provider = copy.model, provider
        self.results = {site: copy.values[site.y] for site in sites if site.y in copy.values}
        self.holes = {node: site for site, result in self.results.items() if (node := result.producer())}
        for node in self.holes:
            node.op_type = "Hole"
            node.attributes.clear()
        adapt(self.model, provider)
        outputs = self.model.graph.outputs
        self.output = next((value for value in outputs if "logits" in (value.name or "")), outputs[0])
        with remembering(plan.analysis.memos):
            self._types = {site: dtype_of(site.y) or site.dtype for site in sites}

    def result_type(self, site: Site) -> np.dtype:
        dtype = self._types[site]
        if dtype == ir.DataType.BFLOAT16 and "bfloat16" not in self.provider.types:
            return np.dtype(np.float32)
        return dtype.numpy()

    def values(self) -> Sequence[ir.Value]:
        """In an order that every process agrees on. Names would not do: the branches of an If may share them."""
        found: list[ir.Value] = []
        for graph in graphs_of(self.model.graph):
            found += [*graph.inputs, *(value for node in graph for value in node.outputs)]
        return found
