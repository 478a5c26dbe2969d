"""The checks that run nothing: what stands for what, and whether the rest is as it was."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.checks.validation.kept import check_kept
from onnx_qmoe.checks.validation.namesakes import TrustedNamesakes
from onnx_qmoe.checks.validation.pairing import Opaque, Pair, pair_layers, pair_others
from onnx_qmoe.checks.validation.providers import declared_providers
from onnx_qmoe.ops.qmoe.node import QmoeNode, qmoe_nodes, read_qmoe
from onnx_qmoe.ops.qmoe.site import MoeSite
from onnx_qmoe.planning.candidates import Analysis
from onnx_qmoe.report.records import Failure, Validation
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import describe
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.targets.target import Provider


@dataclasses.dataclass
class Matching:
    """How the quantized model corresponds to the original."""

    pairs: list[Pair]  # those whose node is of the right kind and size
    layers: list[Pair[QmoeNode]]  # those of them that have experts
    opaque: list[Opaque]
    is_complete: bool  # whether every quantized node is among those
    providers: Sequence[Provider]  # that the model is meant for
    leeway: float  # how far known differences outside the sites may move a result


def match_models(
    before: ir.Model, analysis: Analysis, after: ir.Model, provider: str | None, result: Validation
) -> Matching:
    """Pairs the quantized nodes with the original's sites, and records every fault that the graphs show."""
    with remembering(analysis.memos):
        layers = _pair_layers(before, analysis, after, result)
        in_before = TrustedNamesakes(after, before)
        others, opaque = pair_others(before, after, in_before)
        leeway = check_kept(before, after, in_before, [*layers, *others], opaque, result)
    providers = declared_providers(after, layers, provider)
    pairs = []
    for pair in (*layers, *others):
        differences = list(pair.found.differences(pair.site))
        faults = [*pair.found.silent_faults(providers), *differences]
        result.failures += [pair.failure("node", fault) for fault in faults]
        if not differences:
            pairs.append(pair)
    fitting = [pair for pair in layers if pair in pairs]
    return Matching(pairs, fitting, opaque, len(pairs) == result.qmoe_nodes + len(others), providers, leeway)


def _original_layers(before: ir.Model, analysis: Analysis, result: Validation) -> list[MoeSite]:
    """Lists the original's float layers, and its QMoE nodes from an earlier, partial rewrite or before a repack."""
    sites = [layer.site for layer in analysis.layers if layer.site]
    for index, node in enumerate(qmoe_nodes(before), len(analysis.layers)):
        try:
            sites.append(read_qmoe(node).as_site(index))
        except Mismatch as mismatch:
            result.failures.append(Failure("node", f"the original's {describe(node)}: {mismatch.reason}"))
    return sites


def _pair_layers(before: ir.Model, analysis: Analysis, after: ir.Model, result: Validation) -> list[Pair[QmoeNode]]:
    sites, nodes, found = _original_layers(before, analysis, result), qmoe_nodes(after), []
    result.qmoe_nodes = len(nodes)
    for index, node in enumerate(nodes):
        try:
            found.append(read_qmoe(node))
        except Mismatch as mismatch:
            result.failures.append(Failure("node", f"{describe(node)}: {mismatch.reason}", index))
    pairs = pair_layers(sites, found, TrustedNamesakes(before, after))
    if len(found) < len(nodes):  # pairing by order cannot have worked
        return pairs
    refusals = [layer.refusal for layer in analysis.layers if layer.refusal]
    for each in found:
        if all(pair.found is not each for pair in pairs):
            message = f"{describe(each.node)} stands for none of the original's MoE layers"
            if refusals:
                message += f"; one of them is refused: {refusals[0].reason}"
            result.failures.append(Failure("structure", message))
    return pairs
