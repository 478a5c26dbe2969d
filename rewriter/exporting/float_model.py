"""From a traced graph to the float model that gets rewritten."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnx_qmoe.editing.copying import live_nodes, remove_made_dead
from onnx_qmoe.exporting.folder import DECODER
from onnx_qmoe.exporting.graph import TracedDecoder
from onnx_qmoe.exporting.multimodal import FILES, split_off_embedding
from onnx_qmoe.ops.fusing import fuse_attention, fuse_norms
from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.targets.target import Target


def boundary_nodes(model: ir.Model, traced: TracedDecoder) -> list[ir.Node]:
    """Returns the Identity node of each boundary."""
    nodes = {node.outputs[0].name: node for node in model.graph if node.op_type == "Identity"}
    return [nodes[boundary.value] for boundary in traced.boundaries]


def fused(model: ir.Model, boundaries: Iterable[ir.Node], target: Target, joins_projections: bool = True) -> ir.Model:
    """Takes the boundaries out of a traced model, and fuses what the target runs fused."""
    were_live = live_nodes(model)
    for node in boundaries:
        node.outputs[0].replace_all_uses_with(operand(node, 0))
    remove_made_dead(model, were_live)
    fuse_norms(model)
    [positions] = (value for value in model.graph.inputs if value.name == "position_ids")
    # One node less counts where each is a kernel's launch. On the host, a format for each matrix counts more.
    fuse_attention(model, positions, target, joins_projections and target.needs_device)
    if not positions.uses():
        model.graph.inputs.remove(positions)
    return model


def models_of(traced: TracedDecoder, target: Target, joins_projections: bool) -> dict[str, ir.Model]:
    """Returns the models of a folder by their files' names, the decoder first."""
    decoder = traced.graph.model()
    boundaries = boundary_nodes(decoder, traced)
    if traced.vision is None:
        return {DECODER: fused(decoder, boundaries, target, joins_projections)}
    image_token, pad = traced.vision.special_tokens["image_token_id"], traced.special_tokens.get("pad_token_id")
    embedding = split_off_embedding(decoder, boundaries[0], image_token, pad)
    parts = fused(decoder, boundaries, target, joins_projections), embedding, traced.vision.graph.model()
    return dict(zip(FILES.values(), parts, strict=True))
