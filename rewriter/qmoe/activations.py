"""A layer's activation as one that the target's QMoE has."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from onnx_qmoe.qmoe.formats import PROVIDERS
from onnx_qmoe.reference import activate
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.moe.layer import Activation

_GELU_AS_SILU = 1.702
_RELU_AS_SILU = 1e6  # g * sigmoid(alpha * g) is then within 3e-7 of relu(g)
_EXACT = 1e-5


def for_target(activation: Activation, target: str, integer: bool = True) -> Activation:
    """If a plain activation comes back gated, the one projection serves as both gate and up."""
    only_cuda = PROVIDERS[target] == ("cuda",) and integer
    match activation.function, activation.gated:
        case ("gelu" | "gelu_tanh", True):
            if only_cuda and not activation.beta and activation.limit == math.inf:
                return Activation("gelu_tanh", True)
            return dataclasses.replace(activation, function="silu", alpha=_GELU_AS_SILU)
        case ("relu", True):
            return dataclasses.replace(activation, function="silu", alpha=_RELU_AS_SILU)
        case ("relu2", False) if not only_cuda:
            return Activation("silu", True, _RELU_AS_SILU)
        case ("gelu", False):
            return Activation("gelu_tanh", False)
        case ("silu", False) if activation.alpha != 1:
            raise Mismatch(
                "QMoE has no plain activation x * sigmoid(alpha * x) with alpha other than 1", LEAVE_IN_FLOAT
            )
        case ("relu2" | "identity", True):
            raise Mismatch(f"QMoE has no gated {activation.function}", LEAVE_IN_FLOAT)
    return activation


def attributes(activation: Activation, interleaved: bool) -> dict[str, Any]:
    if not activation.gated:
        return {"activation_type": activation.function.removesuffix("_tanh")}
    fusion = {"swiglu_fusion": 1 if interleaved else 2}
    if activation.function != "silu":
        return {"activation_type": "geglu"} | fusion
    limit = {"swiglu_limit": float(activation.limit)} if activation.limit < math.inf else {}
    numbers = {"activation_alpha": float(activation.alpha), "activation_beta": float(activation.beta)}
    return {"activation_type": "swiglu"} | fusion | numbers | limit


@functools.cache
def difference(original: Activation, used: Activation, spread: float = 1.0) -> float:
    """The relative error of `used` on normally distributed inputs."""
    gate, up = np.random.default_rng(0).standard_normal((2, 1 << 14)) * spread
    gate = gate if original.gated else up
    expected, got = (activate(each, gate if each.gated else None, up) for each in (original, used))
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def substitute_error(original: Activation, used: Activation) -> float | None:
    error = 0.0 if original == used else difference(original, used)
    return error if error > _EXACT else None
