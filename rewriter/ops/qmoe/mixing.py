"""Writes a routing's [tokens, experts] weights as nodes. numerics/mixing.py is the same formula in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.routing import Factor
from onnx_qmoe.rules.normalize.selection import Term

FLOAT, BOOL, INT64 = ir.DataType.FLOAT, ir.DataType.BOOL, ir.DataType.INT64


class MixingWriter:
    """Writes the weights in float32. `wraps` and `by_sequence` come from the layer's `Proof`."""

    def __init__(self, build: Builder, layer: MoeLayer, wraps: bool, by_sequence: bool) -> None:
        self._build, self._layer, self._wraps, self._by_sequence = build, layer, wraps, by_sequence
        routing = self._routing = layer.routing
        self._experts = range(routing.skipped_before, routing.skipped_before + len(layer.experts))
        factors = [*routing.factors, *(factor for column in routing.columns for factor in column.factors)]
        self._has_slots = routing.kind == "ids" or any(factor.slots > 1 for factor in factors)

    def matrix(self) -> ir.Value:
        routing = self._routing
        parts = []
        if routing.kind == "ids":
            parts.append(self._hits())
        parts += map(self._factor, routing.factors)
        if routing.columns:
            parts.append(self._columns())
        if self._by_sequence:
            parts = list(map(self._for_each_token, parts))
        product = self._combined("Mul", parts)
        if not self._has_slots:
            return product
        return self._build.sum(product, axis=1, keepdims=False)

    def _combined(self, op: str, values: Iterable[ir.Value]) -> ir.Value:
        return functools.reduce(functools.partial(self._build.op, op), values)

    def _hits(self) -> ir.Value:
        """Write the chosen ids as a one-hot [tokens, k, experts] tensor."""
        build, routing = self._build, self._routing
        ids = build.reshape(build.cast(routing.choice, INT64), [-1, routing.k, 1])
        if self._wraps:
            negative = build.op("Less", ids, build.constant(0))
            ids = build.op("Where", negative, build.op("Add", ids, build.constant(len(self._experts))), ids)
        return build.cast(build.op("Equal", ids, build.constant(self._experts), dtype=BOOL), FLOAT)

    def _term(self, term: Term) -> ir.Value:
        build, value = self._build, term.value
        if term.test is not None:
            value = build.cast(value, BOOL)
        if term.test == "zero":
            value = build.op("Not", value)
        return build.cast(value, FLOAT)

    def _factor(self, factor: Factor) -> ir.Value:
        build = self._build
        value = self._combined("Mul", map(self._term, factor.terms))
        if factor.by_capacity_slot:
            value = build.sum(value, keepdims=False)
        if self._has_slots:
            value = build.reshape(value, [-1, factor.slots, factor.classes])
        else:
            value = build.reshape(value, [-1, factor.classes])
        if factor.classes <= len(self._experts):
            return value
        return build.op("Slice", value, *map(build.constant, ([self._experts.start], [self._experts.stop], [-1])))

    def _columns(self) -> ir.Value:
        terms: dict[int, list[ir.Value]] = {expert: [] for expert in self._experts}
        for expert, factors in self._routing.columns:
            terms[expert].append(self._combined("Mul", map(self._factor, factors)))
        return self._build.op("Concat", *(self._combined("Add", each) for each in terms.values()), axis=-1)

    def _for_each_token(self, part: ir.Value) -> ir.Value:
        """Repeat each row for the tokens of its sequence."""
        build, zero = self._build, self._build.constant(0)
        size = build.op("Size", self._layer.x, dtype=INT64)
        tokens = build.op("Div", size, build.constant(self._layer.hidden))
        rows = build.op("Gather", build.op("Shape", part, dtype=INT64), zero)
        places = build.op("Range", zero, tokens, build.constant(1))
        return build.op("Gather", part, build.op("Div", places, build.op("Div", tokens, rows)))
