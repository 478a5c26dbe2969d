"""com.microsoft.MoE -> the node says everything itself, so nothing is left to prove."""

from __future__ import annotations

import math
from typing import Any

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, operand, optional_operand
from onnx_qmoe.rules.graph.weights import is_static, slices_of
from onnx_qmoe.rules.moe.layer import Activation, Expert, Linear
from onnx_qmoe.rules.moe.routing import Routing

_PLAIN: dict[str, Any] = {"relu": "relu", "gelu": "gelu_tanh", "silu": "silu", "relu2": "relu2", "identity": "identity"}
_UNFUSED = "export the layer without the fused MoE operator"


def activation_of(node: ir.Node, has_fc3: bool = False) -> Activation:
    """The activation of a MoE or QMoE node."""
    name, fusion = attribute(node, "activation_type", "relu"), attribute(node, "swiglu_fusion", 0)
    if attribute(node, "swiglu_limit_after_activation"):
        raise Mismatch("it clamps after the activation, which only the CUDA provider does", _UNFUSED, node)
    limit = attribute(node, "swiglu_limit", math.inf)
    if limit >= 3e38:
        limit = math.inf
    if name == "swiglu" and (fusion or has_fc3) and limit > 0:
        alpha, beta = attribute(node, "activation_alpha", 1.0), attribute(node, "activation_beta", 0.0)
        return Activation("silu", True, alpha, beta, limit)
    if name == "geglu" and fusion:
        return Activation("gelu_tanh", True)
    if name == "silu" and has_fc3:
        return Activation("silu", True)
    if name in _PLAIN and not fusion and not has_fc3:
        return Activation(_PLAIN[name], False)
    raise Mismatch(f"the providers disagree on its {name} activation with these attributes", _UNFUSED, node)


def routing_of(node: ir.Node) -> Routing:
    if attribute(node, "use_sparse_mixer"):
        raise Mismatch("it sets use_sparse_mixer, which QMoE ignores", _UNFUSED, node)
    normalized = bool(attribute(node, "normalize_routing_weights", 0))
    return Routing("logits", operand(node, 1), attribute(node, "k", 1), normalized=normalized)


def _linears(node: ir.Node, index: int, rows: slice) -> list[Linear]:
    weights, bias = operand(node, index), optional_operand(node, index + 1)
    if not all(is_static(value) for value in (weights, bias) if value is not None):
        raise Mismatch("its weights are computed at run time", "store the weights as initializers", node)
    matrices = slices_of(weights)
    biases = [None] * len(matrices) if bias is None else slices_of(bias)
    if not matrices or len(matrices[0].shape) != 2 or len(biases) != len(matrices):
        raise Mismatch("its weights are not one matrix and one bias an expert", _UNFUSED, node)
    return [Linear(matrix, vector, rows) for matrix, vector in zip(matrices, biases, strict=True)]


def experts_of(node: ir.Node) -> tuple[list[Expert], Activation]:
    has_fc3 = optional_operand(node, 6) is not None
    activation, every = activation_of(node, has_fc3), slice(None)
    whole, downs = _linears(node, 2, every), _linears(node, 4, every)
    gates: list[Any] = [None] * len(whole)
    ups = whole
    if has_fc3:
        gates, ups = whole, _linears(node, 6, every)
    elif activation.gated:
        half = whole[0].shape[0] // 2
        halves = (slice(half), slice(half, None))
        if attribute(node, "swiglu_fusion") == 1:  # interleaved
            halves = (slice(0, None, 2), slice(1, None, 2))
        gates, ups = (_linears(node, 2, rows) for rows in halves)
    if not len(gates) == len(ups) == len(downs):
        raise Mismatch("its weights hold different numbers of experts", _UNFUSED, node)
    return [Expert(*linears) for linears in zip(gates, ups, downs, strict=True)], activation
