"""Writes what rules/fusions finds as ONNX Runtime's fused operators, in place."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import MICROSOFT, Builder, unused_prefix
from onnx_qmoe.editing.copying import live_nodes, remove_made_dead
from onnx_qmoe.io.lazy import Converted, Joined
from onnx_qmoe.ops.stored_codes import stored_grid
from onnx_qmoe.rules.fusions import attention, norms
from onnx_qmoe.rules.graph.nodes import attribute, op_of, operand, operands, optional_operand
from onnx_qmoe.rules.graph.shapes import dtype_of, width
from onnx_qmoe.rules.graph.views import View, Weight
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.targets.target import Target

Match = TypeVar("Match")
_PREFIX = "qmoe_fused"
_NORM = "SimplifiedLayerNormalization"


def _replace_all(
    model: ir.Model, find: Callable[[ir.Graph], Iterable[Match]], replace: Callable[[Builder, Match], None]
) -> None:
    were_live, build = live_nodes(model), Builder(model, unused_prefix(model, _PREFIX))
    with remembering():
        matches = list(find(model.graph))
        for match in reversed(matches):  # so that no match reads a value that has been replaced
            replace(build, match)
    remove_made_dead(model, were_live)


def is_fused(node: ir.Node) -> bool:
    """Whether this is a norm that we have written."""
    return node.op_type.endswith(_NORM) and (node.name or "").startswith(_PREFIX)


def has_norms_to_fuse(model: ir.Model) -> bool:
    with remembering():
        return any(norms.find_rms_norms(model.graph)) or any(norms.find_skip_norms(model.graph))


def fuse_norms(model: ir.Model) -> None:
    _replace_all(model, norms.find_rms_norms, _write_norm)
    _replace_all(model, norms.find_skip_norms, _write_skip_norm)


def _write_norm(build: Builder, norm: norms.RmsNorm) -> None:
    dtype, name = dtype_of(norm.x), norm.y.name
    assert dtype is not None
    weight = np.ones(width(norm.x) or 0)
    if norm.weight is not None:
        weight, name = norm.weight.numpy(), norm.weight.name
    scale = build.initializer(
        f"{name}_{len(build.model.graph.initializers)}", ir.Tensor(weight.astype(dtype.numpy()), dtype)
    )
    build.replace(norm.y, build.op(_NORM, norm.x, scale, axis=-1, epsilon=norm.epsilon, stash_type=1))


def _write_skip_norm(build: Builder, match: norms.SkipNorm) -> None:
    normalized, mean, deviation, total = build.ops(
        f"Skip{_NORM}",
        *operands(match.addition),
        operand(match.norm, 1),
        outputs=4,
        domain=MICROSOFT,
        epsilon=attribute(match.norm, "epsilon", 1e-5),
    )
    mean.name = deviation.name = ""
    build.replace(match.addition.outputs[0], total)
    build.replace(match.norm.outputs[0], normalized)


def fuse_attention(model: ir.Model, positions: ir.Value, target: Target, joins_projections: bool) -> None:
    """Moves what comes before each attention into it, as far as the target runs that."""

    def fuse(build: Builder, node: ir.Node) -> None:
        _take(node, attention.match_rotary(node, positions))
        if all(provider.normalizes_heads for provider in target.providers):
            _take(node, attention.match_head_norms(node))

    def join(build: Builder, node: ir.Node) -> None:
        projections = attention.match_projections(node)
        if projections is not None:
            _pack(build, node, projections)

    _replace_all(model, _attention_nodes, fuse)
    if joins_projections:
        _replace_all(model, _attention_nodes, join)


def _attention_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if op_of(node) == attention.ATTENTION]


def _take(node: ir.Node, prologue: attention.Prologue | None) -> None:
    if prologue is None:
        return
    node.resize_inputs(max(len(node.inputs), 1 + max(prologue.inputs)))
    for index, value in [*enumerate(prologue.sources), *prologue.inputs.items()]:
        node.replace_input_with(index, value)
    for each in ir.convenience.convert_attributes(prologue.attributes):
        node.attributes[each.name] = each


def _pack(build: Builder, node: ir.Node, projections: Sequence[attention.Projection]) -> None:
    """Gives the node its queries, keys and values as the one result of one linear layer."""
    tensors = [each.matrix.const_value for each in projections if each.matrix.const_value is not None]
    rows = [View.of(tensor).transposed((1, 0)) for tensor in tensors]
    if any(stored_grid([Weight(view)]) for view in rows):  # each keeps its codes
        return
    joined = Joined(rows, (sum(view.shape[0] for view in rows), rows[0].shape[1]))
    names = [each.matrix.name or "" for each in projections]
    scope = os.path.commonprefix(names).rpartition(".")[0]  # noqa: RUF071, since these are no paths
    name = f"{scope}.{'+'.join(name.removeprefix(f'{scope}.').removesuffix('.weight') for name in names)}"
    matrix = Converted(View.of(joined).transposed((1, 0)), tensors[0].dtype, f"{name}.weight")
    packed = build.op("MatMul", projections[0].x, ir.tape.Tape(build.model.graph).initializer(matrix))
    biases = [each.bias.numpy() for each in projections if each.bias is not None]
    if biases:
        packed = build.op("Add", packed, build.initializer(f"{name}.bias", ir.tensor(np.concatenate(biases))))
    build.model.graph.insert_before(node, build.take_nodes())
    for index, value in enumerate((packed, None, None)):
        node.replace_input_with(index, value)


def has_head_norms(node: ir.Node) -> bool:
    return op_of(node) == attention.ATTENTION and optional_operand(node, attention.HEAD_NORMS[0]) is not None


def unfuse_head_norms(build: Builder, node: ir.Node) -> None:
    """Puts an attention's norms of queries and keys in front of it, for a provider that lacks them."""
    weights = [operand(node, index) for index in attention.HEAD_NORMS]
    size, sources = width(weights[0]) or 0, list(node.inputs[:3])
    if sources[1] is None:
        heads = [attribute(node, name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
        sources = [*build.ops("Split", sources[0], build.constant(np.multiply(heads, size)), outputs=3, axis=-1)]
    for index, (weight, role) in enumerate(zip(weights, "qk", strict=True)):
        epsilon = attribute(node, f"{role}_norm_epsilon", attribute(node, "qk_norm_epsilon", 1e-6))
        by_head = build.op("Reshape", sources[index], build.constant([0, 0, -1, size]))
        normalized = build.op(_NORM, by_head, weight, axis=-1, epsilon=epsilon, stash_type=1)
        sources[index] = build.op("Reshape", normalized, build.constant([0, 0, -1]))
    assert node.graph is not None
    node.graph.insert_before(node, build.take_nodes())
    for index, value in [*enumerate(sources), *dict.fromkeys(attention.HEAD_NORMS).items()]:
        node.replace_input_with(index, value)
