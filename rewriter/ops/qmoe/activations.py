"""A layer's activation as one that the target's QMoE has."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import Array
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.numerics.reference import activate
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.moe.layer import Activation
from onnx_qmoe.targets import PROVIDERS, use_target_that
from onnx_qmoe.targets.formats import Format
from onnx_qmoe.targets.target import Target

_GELU_AS_SILU = 1.702
_RELU_AS_SILU = 1e6  # g * sigmoid(alpha * g) is then within 3e-7 of relu(g)
_EXACT = 1e-5
_SAME = 1e-3  # constants rounded to 16 bits stay below this


def for_target(activation: Activation, target: Target, chosen: Format) -> Activation:
    """Choose the activation that the target runs in place of this one, or raise Mismatch.

    If a plain activation comes back gated, the one projection serves as both gate and up.
    """
    extras: Collection[str] = ()
    if chosen.codec.is_integer and not chosen.gated_only:
        extras = frozenset.intersection(*(provider.extra_activations for provider in target.providers))
    used = _substitute(activation, extras)
    if used.gated:
        return used
    if chosen.gated_only:
        raise Mismatch(f"{chosen.name} runs only gated activations, not {activation}", "use --format int4 or int2")
    for provider in target.providers:
        if not provider.plain_activations:
            reason = f"QMoE on {provider.label} runs only gated activations, not {activation}"
            raise Mismatch(reason, use_target_that(lambda other: all(p.plain_activations for p in other.providers)))
    return used


def _substitute(activation: Activation, extras: Collection[str]) -> Activation:
    match activation.function, activation.gated:
        case ("gelu" | "gelu_tanh", True):
            if "geglu" in extras and not activation.beta and activation.limit == math.inf:
                return Activation("gelu_tanh", True)
            return dataclasses.replace(activation, function="silu", alpha=_GELU_AS_SILU)
        case ("relu", True):
            return dataclasses.replace(activation, function="silu", alpha=_RELU_AS_SILU)
        case ("relu2", False) if "relu2" not in extras:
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


def activate_fused(activation: Activation, scheme: Scheme, projected: Array) -> Array:
    """Apply the activation to the [T, N] result of fc1, which holds gate and up together."""
    if not activation.gated:
        return activate(activation, None, projected)
    return activate(activation, *(projected[:, scheme.rows_of_part(part, 2, projected.shape[1])] for part in (0, 1)))


def attributes(activation: Activation, interleaved: bool) -> dict[str, Any]:
    """Spell an activation as QMoE's attributes."""
    if not activation.gated:
        return {"activation_type": activation.function.removesuffix("_tanh")}
    fusion = {"swiglu_fusion": 1 if interleaved else 2}
    if activation.function != "silu":
        return {"activation_type": "geglu"} | fusion
    limit = {"swiglu_limit": float(activation.limit)}  # even if infinite: not every provider takes a missing one so
    numbers = {"activation_alpha": float(activation.alpha), "activation_beta": float(activation.beta)}
    return {"activation_type": "swiglu"} | fusion | numbers | limit


@functools.cache
def difference(original: Activation, used: Activation, spread: float = 1.0) -> float:
    """Measure the relative error of `used` on normally distributed inputs."""
    gate, up = np.random.default_rng(0).standard_normal((2, 1 << 14)) * spread
    if not original.gated:
        gate = up
    expected, got = _apply(original, gate, up), _apply(used, gate, up)
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def _apply(activation: Activation, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    if activation.gated:
        return activate(activation, gate, up)
    return activate(activation, None, up)


def substitute_error(original: Activation, used: Activation) -> float | None:
    """Return the error of running `used` in place of the original, or None if that is exact."""
    if original == used or difference(original, used) <= _EXACT:
        return None
    return difference(original, used)


def can_stand_for(used: Activation, original: Activation) -> bool:
    """Whether it is the original, or what a target would put in its place."""
    allowed = [original]
    with contextlib.suppress(Mismatch):
        allowed += [_substitute(original, provider.extra_activations) for provider in PROVIDERS.values()]
    return any(_is_same(each, used) for each in allowed)


def _is_same(one: Activation, other: Activation) -> bool:
    spreads = (1.0, 4 * min(one.limit, other.limit, 1e4))  # the second reaches the clamps
    return one.gated == other.gated and all(difference(one, other, spread) < _SAME for spread in spreads)


def spelt(activation: Activation) -> str:
    return f"{activation} (alpha {activation.alpha:g}, beta {activation.beta:g}, limit {activation.limit:g})"
