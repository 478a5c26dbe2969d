"""Where a model is meant to run."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.checks.validation.diagnosis import first_rows, likeness
from onnx_qmoe.checks.validation.pairing import Pair
from onnx_qmoe.execution.client import Runtime
from onnx_qmoe.execution.models import why_unusable
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.ops.qmoe.fallbacks import host_has_kernel
from onnx_qmoe.ops.qmoe.node import QmoeNode
from onnx_qmoe.ops.site import Site
from onnx_qmoe.targets import HOST, PORTABLE, PREPACKING, PROVIDERS, TARGETS
from onnx_qmoe.targets.target import Provider, Target


def declared_providers(after: ir.Model, pairs: Sequence[Pair], asked: str | None) -> Sequence[Provider]:
    """As the user says, as the metadata says, or as the nodes suggest. Marks layouts as those providers read them."""
    nodes = {pair: pair.found for pair in pairs if isinstance(pair.found, QmoeNode)}
    if asked:
        claimed: Sequence[Provider] = [PROVIDERS[asked]]
    elif recorded := TARGETS.get(str(recorded_options(after).get("target"))):
        claimed = recorded.providers
    else:
        claimed = _suggested_target({pair.site: found for pair, found in nodes.items()}).providers
    for pair, found in nodes.items():
        if found.layout_is_unmarked and PREPACKING.providers[0] in claimed:
            pair.found = found.marked(prepacked=True)
    return claimed


def usable_providers(runtime: Runtime, claimed: Sequence[Provider]) -> tuple[list[Provider], list[str]]:
    """Those that run here, or else the host; and why the others do not."""
    obstacles = {each: None if each in HOST.providers else why_unusable(runtime, each) for each in claimed}
    usable = [provider for provider, obstacle in obstacles.items() if obstacle is None]
    return usable or list(HOST.providers), [f"nothing ran on {p.label}: {why}" for p, why in obstacles.items() if why]


def _suggested_target(nodes: dict[Site, QmoeNode]) -> Target:
    for site, found in nodes.items():
        is_raw = found.layout == "raw" and not looks_prepacked(site, found)
        if not is_raw or found.dtype == ir.DataType.BFLOAT16 or not host_has_kernel(found):
            return PREPACKING
    return (
        PORTABLE if all(_fits(PORTABLE, found) and not found.layout_is_unmarked for found in nodes.values()) else HOST
    )


def _fits(target: Target, found: QmoeNode) -> bool:
    is_aligned = all(size % each.multiple == 0 for size in found.projections[1].shape for each in target.providers)
    return is_aligned and target.runs(found.precision) and found.dtype != ir.DataType.FLOAT


def looks_prepacked(site: Site, found: QmoeNode) -> bool:
    """For a node with no layout mark: whether its bytes match the original's weights better when read so."""
    if not found.layout_is_unmarked or not _fits(PREPACKING, found) or any(found.differences(site)):
        return False
    original = read_weight(found.originals(site)[1][0][0].matrix)
    readings = (each.projections[1] for each in (found, found.with_layout("sm80")))
    raw, packed = (likeness(first_rows(each, 0, 1)[0], original) for each in readings)
    return packed > raw
