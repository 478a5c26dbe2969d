"""GroupQueryAttention(Rotary(Norm(x @ Q)), Rotary(Norm(x @ K)), x @ V) -> what the node can do itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.fusions.norms import is_last_axis_norm
from onnx_qmoe.rules.graph.constants import fixed_tensor
from onnx_qmoe.rules.graph.nodes import attribute, operand, operands, optional_operand, producer_of, readers
from onnx_qmoe.rules.graph.shapes import dims, width

ATTENTION = "com.microsoft.GroupQueryAttention"
TABLES, HEAD_NORMS = (7, 8), (14, 15)  # its inputs
_ROTARY_MULTIPLE = 16


class Prologue(NamedTuple):
    """The queries and keys before one step, and what the node needs to take that step."""

    sources: Sequence[ir.Value]
    inputs: dict[int, ir.Value]
    attributes: dict[str, float]


class Projection(NamedTuple):
    x: ir.Value
    matrix: ir.Value  # [K, N]
    bias: ir.TensorProtocol | None


def head_size(attention: ir.Node) -> int:
    return (width(operand(attention, 0)) or 0) // attribute(attention, "num_heads")


def match_rotary(attention: ir.Node, positions: ir.Value) -> Prologue | None:
    """`positions` must count on from the tokens in the cache, as the node's own do."""
    rotaries = [producer_of(value, "com.microsoft.RotaryEmbedding") for value in attention.inputs[:2]]
    query, key = rotaries
    if query is None or key is None or attribute(attention, "do_rotary") or query.inputs[1:] != key.inputs[1:]:
        return None
    turned, is_interleaved = attribute(query, "rotary_embedding_dim"), attribute(query, "interleaved", 0)
    if (turned, is_interleaved) != (attribute(key, "rotary_embedding_dim"), attribute(key, "interleaved", 0)):
        return None
    heads = [attribute(attention, name) for name in ("num_heads", "kv_num_heads")]
    if query.inputs[1] is not positions or [attribute(node, "num_heads") for node in (query, key)] != heads:
        return None
    if not turned or turned % _ROTARY_MULTIPLE or head_size(attention) % _ROTARY_MULTIPLE:
        return None
    tables = dict(zip(TABLES, operands(query)[2:], strict=True))
    attributes = {"do_rotary": 1, "rotary_interleaved": is_interleaved}
    return Prologue([operand(query, 0), operand(key, 0)], tables, attributes)


def match_head_norms(attention: ir.Node) -> Prologue | None:
    """The node normalizes before it rotates."""
    if optional_operand(attention, 1) is None or optional_operand(attention, HEAD_NORMS[0]) is not None:
        return None
    sources, norms = [], []
    for value in operands(attention)[:2]:
        flattened = producer_of(value, "Reshape")
        norm = flattened and operand(flattened, 0).producer()
        if norm is None or not is_last_axis_norm(norm) or width(operand(norm, 0)) != head_size(attention):
            return None
        split = producer_of(operand(norm, 0), "Reshape")
        if split is None or value.shape is None or operand(split, 0).shape != value.shape:
            return None
        sources.append(operand(split, 0))
        norms.append(norm)
    epsilons = {attribute(norm, "epsilon", 1e-5) for norm in norms}
    if len(epsilons) > 1:
        return None
    weights = {index: operand(norm, 1) for index, norm in zip(HEAD_NORMS, norms, strict=True)}
    return Prologue(sources, weights, {"qk_norm_epsilon": epsilons.pop()})


def match_projections(attention: ir.Node) -> list[Projection] | None:
    """The three linear layers of one input that give the node its queries, keys and values, and nothing else."""
    found = [_projection(value) for value in attention.inputs[:3] if value is not None]
    projections = [each for each in found if each is not None]
    if len(projections) != 3 or len({(each.x, each.bias is None) for each in projections}) > 1:
        return None
    return projections


def _projection(value: ir.Value) -> Projection | None:
    addition, bias = producer_of(value, "Add"), None
    if len(value.uses()) > 1:
        return None
    if addition is not None:
        value, bias = operand(addition, 0), fixed_tensor(operand(addition, 1))
        if bias is None or bias.shape.numpy() != (width(addition.outputs[0]),) or len(readers(value)) > 1:
            return None
    linear = producer_of(value, "MatMul")
    if linear is None or fixed_tensor(operand(linear, 1)) is None or len(dims(operand(linear, 1)) or ()) != 2:
        return None
    return Projection(operand(linear, 0), operand(linear, 1), bias)
