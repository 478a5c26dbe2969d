"""Finds the providers that a quantized model is meant for."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.checks.validation.pairing import Pair
from onnx_qmoe.checks.validation.weights import first_rows, likeness
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.ops.qmoe.fallbacks import host_has_kernel
from onnx_qmoe.ops.qmoe.node import QmoeNode
from onnx_qmoe.ops.site import Site
from onnx_qmoe.targets import PROVIDERS, TARGETS, default_target, plain_target, prepacking_target
from onnx_qmoe.targets.target import Provider, Target


def declared_providers(after: ir.Model, layers: Sequence[Pair[QmoeNode]], asked: str | None) -> Sequence[Provider]:
    """Finds the providers that the user, the metadata or the nodes name, and marks layouts as those read them."""
    declared: Sequence[Provider]
    if asked:
        declared = [PROVIDERS[asked]]
    else:
        declared = (recorded_target(after) or _suggested_target(layers)).providers
    if any(provider.prepacks for provider in declared):
        for pair in layers:
            if pair.found.layout_is_unmarked:
                pair.found = pair.found.marked(prepacked=True)
    return declared


def recorded_target(model: ir.Model) -> Target | None:
    return TARGETS.get(str(recorded_options(model).get("target")))


def _suggested_target(layers: Sequence[Pair[QmoeNode]]) -> Target:
    """Guesses the target of another tool's file from its nodes."""
    for pair in layers:
        found = pair.found
        is_raw = found.layout == "raw" and not looks_prepacked(pair.site, found)
        if not is_raw or found.dtype == ir.DataType.BFLOAT16 or not host_has_kernel(found):
            return prepacking_target()
    usual = default_target([])
    if all(_fits(usual, pair.found) and not pair.found.layout_is_unmarked for pair in layers):
        return usual
    return plain_target()


def _fits(target: Target, found: QmoeNode) -> bool:
    is_aligned = all(size % each.multiple == 0 for size in found.projections[1].shape for each in target.providers)
    return is_aligned and target.runs(found.precision) and found.dtype != ir.DataType.FLOAT


def looks_prepacked(site: Site, found: QmoeNode) -> bool:
    """Whether a node has no layout mark, and its bytes match the original's weights better when read as prepacked."""
    if not found.layout_is_unmarked or not _fits(prepacking_target(), found) or any(found.differences(site)):
        return False
    original = read_weight(found.originals(site)[1][0][0].matrix)
    readings = (each.projections[1] for each in (found, found.with_layout("sm80")))
    raw, packed = (likeness(first_rows(each, 0, 1)[0], original) for each in readings)
    return packed > raw
