"""Finds a model's sites, proves each layer, and sets aside what the user excluded."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.ops.qmoe.site import MoeSite
from onnx_qmoe.planning.candidates import Analysis, Candidate, is_named
from onnx_qmoe.proof.outside import find_outside
from onnx_qmoe.proof.prover import Prover
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import MalformedGraphError, nodes_of, op_of
from onnx_qmoe.rules.graph.walks import Memos, remembering
from onnx_qmoe.rules.moe.finder import cause_behind, find
from onnx_qmoe.rules.moe.layer import MoeLayer, RoutedAttention
from onnx_qmoe.rules.moe.traces import listing
from onnx_qmoe.text import first_line, plural, size


def analyse(model: ir.Model, prover: Prover, exclude: Sequence[str] = (), dense: str | None = None) -> Analysis:
    memos: Memos = {}
    try:
        findings = find(model, memos)
        experts = [found for found in findings if not isinstance(found, RoutedAttention)]
        with remembering(memos):
            outside = find_outside(model, experts, exclude, dense)
    except (MalformedGraphError, IndexError, TypeError, ValueError, AttributeError) as error:
        # The rules take a node's inputs and attributes to be as ONNX defines them.
        raise InputError(f"the model breaks the rules of ONNX ({first_line(error, 160)}); export it again") from error

    layers = [Candidate(index, found) for index, found in enumerate(experts)]
    for layer in layers:
        layer.excluded = any(map(layer.matches, exclude))
        if isinstance(layer.finding, MoeLayer) and not layer.excluded:
            try:
                layer.site = MoeSite(layer.index, layer.finding, prover.prove(layer.finding, model, memos))
            except Mismatch as mismatch:
                with remembering(memos):
                    layer.refuse(cause_behind(layer.finding) or mismatch)

    notes = [
        f"{found.name}: {size(found.weight_bytes)} of routed attention are no MoE MLP, and stay in float"
        for found in findings
        if isinstance(found, RoutedAttention)
    ]
    notes += [*_notes_on(layers), *outside.notes]
    for pattern in exclude:
        if not is_named(pattern, *outside.excluded) and not any(layer.matches(pattern) for layer in layers):
            notes.append(f"--exclude '{pattern}' matches no layer; `onnx-qmoe inspect` lists their names")
    why_empty = "" if layers else _why_empty(model)
    return Analysis(layers, outside.sites, outside.tables, notes, why_empty, memos)


def _notes_on(layers: Sequence[Candidate]) -> list[str]:
    """List each of the layers' notes once, with the layers that it holds for."""
    indices: dict[str, list[int]] = {}
    for layer in layers:
        if layer.site is None:
            continue
        for note in layer.site.match.notes:
            indices.setdefault(note, []).append(layer.index)
    return [f"layer {listing(each)}: {note}" for note, each in indices.items()]


def _why_empty(model: ir.Model) -> str:
    ops = [op_of(node) for node in nodes_of(model.graph)]
    if "com.microsoft.QMoE" in ops:
        nodes = plural(ops.count("com.microsoft.QMoE"), "QMoE node")
        return f"the model is already quantized: it has {nodes}; `onnx-qmoe repack` changes their layout"
    return "no MoE layer found: this looks like a dense model"
