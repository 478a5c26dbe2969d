"""A routing's [tokens, experts] weights, in NumPy. ops/qmoe/mixing.py writes the same formula as nodes."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_qmoe.numerics.reference import top_k_softmax
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.routing import Factor, Routing
from onnx_qmoe.rules.normalize.selection import Term

Arrays = Mapping[ir.Value, np.ndarray]


def mixing_matrix(routing: Routing, arrays: Arrays, tokens: int, experts: int, wraps: bool = False) -> np.ndarray:
    """Compute the [tokens, experts] weights from the routing's values in `arrays`.

    Ids that name no expert reach none, unless they are negative and wrap.
    Raises ValueError if the values do not have the shapes that the routing says.
    """
    if routing.kind == "logits":
        logits = arrays[routing.choice].reshape(-1, experts).astype(np.float32)
        return top_k_softmax(logits, routing.k, routing.normalized)
    parts = [_for_each_token(part, tokens) for part in _parts(routing, arrays, experts, wraps)]
    product = functools.reduce(np.multiply, parts, np.ones((tokens, 1, experts), np.float32))
    return product.sum(axis=1)


def routes_sequences(routing: Routing, arrays: Arrays, tokens: int, experts: int) -> bool:
    """Whether one row of some factor stands for several tokens, in a way that broadcasting does not cover."""
    rows = {len(part) for part in _parts(routing, arrays, experts, False)}
    return tokens not in rows or not rows <= {1, tokens}


def _parts(routing: Routing, arrays: Arrays, experts: int, wraps: bool) -> list[np.ndarray]:
    """List the arrays whose product is the weights. Each is [rows, slots or 1, experts or 1]."""
    first = routing.skipped_before
    parts = []
    for factor in routing.factors:
        part = _factor(factor, arrays)
        if factor.classes > 1:
            part = part[..., first : first + experts]
        parts.append(part)
    if routing.kind == "ids":
        ids = arrays[routing.choice].reshape(-1, routing.k, 1)
        if wraps:
            ids = np.where(ids < 0, ids + experts, ids)
        parts.append(ids == np.arange(first, first + experts))
    if routing.columns:
        columns: list[np.ndarray | float] = [0.0] * experts
        for expert, factors in routing.columns:
            product = functools.reduce(np.multiply, (_factor(factor, arrays) for factor in factors))
            columns[expert - first] = columns[expert - first] + product
        parts.append(np.concatenate(columns, axis=-1))
    return parts


def _term(term: Term, arrays: Arrays) -> np.ndarray:
    array = arrays[term.value].astype(np.float32)
    if term.test is None:
        return array
    return ((array != 0) == (term.test == "nonzero")).astype(np.float32)


def _factor(factor: Factor, arrays: Arrays) -> np.ndarray:
    product = functools.reduce(np.multiply, (_term(term, arrays) for term in factor.terms))
    if factor.by_capacity_slot:
        product = product.sum(axis=-1)
    return product.reshape(-1, factor.slots, factor.classes)


def _for_each_token(part: np.ndarray, tokens: int) -> np.ndarray:
    if len(part) in (1, tokens):
        return part
    if not len(part) or tokens % len(part):
        raise ValueError(f"{len(part)} rows of weights do not fit {tokens} tokens")
    return np.repeat(part, tokens // len(part), axis=0)


def from_elsewhere(layer: MoeLayer, arrays: Arrays, mixing: np.ndarray) -> np.ndarray:
    """Compute the part of y that no expert gives, a row a token."""
    y = arrays[layer.y]
    total = np.broadcast_to(sum((arrays[value] for value in layer.addends), np.zeros_like(y)), y.shape)
    total = total.reshape(-1, layer.hidden)
    if layer.fallback is None:
        return total
    return total + arrays[layer.fallback].reshape(total.shape) * ~mixing.any(axis=1, keepdims=True)
