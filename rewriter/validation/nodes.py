"""What a QMoE node's attributes alone show to be wrong. In each case the session would load and run."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import onnx_ir as ir

from onnx_qmoe.qmoe import activations
from onnx_qmoe.qmoe.node import QmoeNode
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, optional_operand
from onnx_qmoe.rules.moe.layer import Activation, MoeLayer

_ROUTER_WEIGHTS = 14
_SAME_ACTIVATION = 1e-3  # constants rounded to 16 bits stay below this


def silent_faults(found: QmoeNode, providers: Collection[str]) -> Iterator[str]:
    node, scheme = found.node, found.fc1.scheme
    if attribute(node, "use_sparse_mixer"):
        yield "use_sparse_mixer=1 is ignored by both providers, which take a plain top-k softmax"
    if optional_operand(node, _ROUTER_WEIGHTS) is not None:
        yield "its router_weights input is ignored on CUDA, and the CPU drops small weights from it"
    if "cpu" in providers:
        if not attribute(node, "normalize_routing_weights"):
            yield "normalize_routing_weights=0 is ignored on the CPU, which renormalises anyway"
        if found.layout == "n-packed" or (found.layout == "sm80" and (scheme.bits, found.mark) != (4, 1)):
            yield "the CPU misreads weights that are packed for CUDA; `onnx-qmoe repack --target cpu` converts them"
    if "cuda" in providers:
        if found.dtype == ir.DataType.FLOAT:
            yield "CUDA has no float32 QMoE, so the node moves to the CPU"
        for each in (found.fc1, found.fc2) if scheme.zero_points and scheme.block else ():
            blocks = each.shape[1] // (scheme.block or 1)
            if (blocks == 1 and found.layout == "raw") or (blocks % 2 and each.scheme.bits == 4):
                yield f"CUDA misreads zero points when a row has an odd number of blocks, as its {blocks}"
                break


def differences(found: QmoeNode, layer: MoeLayer) -> Iterator[str]:
    """How the node's sizes and activation depart from the original layer's."""
    if found.experts != len(layer.experts):
        yield f"it has {found.experts} experts, and the original {len(layer.experts)}"
    if found.k != layer.routing.k:
        yield f"its k is {found.k}, and the original takes {layer.routing.k} experts a token"
    hidden, inner = found.fc2.shape
    if hidden < layer.hidden or inner < layer.intermediate:
        yield f"its H and I are {hidden} and {inner}, and the original's {layer.hidden} and {layer.intermediate}"
    if not any(_is_same(allowed, found.activation) for allowed in _allowed(layer.activation)):
        yield f"its activation is {_spelt(found.activation)}, and the original's is {_spelt(layer.activation)}"


def _allowed(activation: Activation) -> list[Activation]:
    try:
        return [activation, *(activations.for_target(activation, target) for target in ("cuda", "cpu"))]
    except Mismatch:
        return [activation]


def _is_same(one: Activation, other: Activation) -> bool:
    spreads = (1.0, 4 * min(one.limit, other.limit, 1e4))  # the second reaches the clamps
    return one.gated == other.gated and all(activations.difference(one, other, s) < _SAME_ACTIVATION for s in spreads)


def _spelt(activation: Activation) -> str:
    return f"{activation} (alpha {activation.alpha:g}, beta {activation.beta:g}, limit {activation.limit:g})"
