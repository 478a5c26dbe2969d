"""How long an input must be to pass every step in a region's index arithmetic.

A step can sit in a value's contents, as after a Div, or in its lengths, as after a Slice, and Shape and Range turn
one into the other. So both are followed through the region. A step counts once it reaches a node that moves or
weights the tokens' numbers. If it is near, the probes go past it; otherwise the layer is refused, naming the node.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import contents_read, describe_source, operands
from onnx_qmoe.rules.graph.operators import CASTS, CUTS, MEASURES, SCATTERS
from onnx_qmoe.rules.graph.shapes import dtype_of, has_fixed_shape
from onnx_qmoe.rules.moe.accounting import EXTENT, REACHED, REAL, REMOVE_LIMIT, Accounts, decides
from onnx_qmoe.rules.moe.region import Horizon, Region, is_literal
from onnx_qmoe.rules.moe.steps.contents import check_fixed_index, chosen, growth_of
from onnx_qmoe.rules.moe.steps.growth import LONGEST_SWEEP, TRUTH, Follows, Growth, Limit, Steps, fits, merged
from onnx_qmoe.rules.moe.steps.ledger import Ledger, Lengths
from onnx_qmoe.rules.moe.steps.lengths import TAKE_A_SHAPE, length_steps, span_of
from onnx_qmoe.rules.moe.steps.token_axes import has_the_tokens_of

_STEP_BY_THEMSELVES = CUTS | SCATTERS | {"Pad", "ReduceProd"}
_ANY_SIZE = Growth(0, 1, 1, Follows.SIZE)


def horizon_of(region: Region, accounts: Accounts, k: int, indices: Iterable[ir.Value]) -> Horizon | None:
    """How far the probes must go, or None if each passes every step. Raises Mismatch for a limit, even in `indices`."""
    if not any(node.op_type in _STEP_BY_THEMSELVES or accounts.of(*node.outputs) & EXTENT for node in region.nodes):
        return None
    tracker = _Tracker(region, Ledger(region, accounts, k))
    for node in region.nodes:
        if not is_literal(node.outputs[0]):
            tracker.follow(node)
    for value in indices:
        tracker.count(tracker.ledger.contents(value).steps)
    farthest = tracker.farthest
    if farthest.node is None or (farthest.period == tracker.sweep == 1 and farthest.horizon <= REACHED):
        return None
    return Horizon(math.ceil(farthest.horizon), tracker.sweep, farthest.node)


class _Tracker:
    def __init__(self, region: Region, ledger: Ledger) -> None:
        self._kept, self.ledger = region.kept, ledger
        self.farthest, self.sweep = Steps(), 1
        for value in ledger.accounts.given:
            ledger.growths[value] = chosen(ledger, value)
        for value in region.measured:
            ledger.shapes[value] = Lengths(steps=_of_outside(value, next(iter(region.inputs))))

    def follow(self, node: ir.Node) -> None:
        """Enter the node's results in the ledger."""
        ledger = self.ledger
        before = self._input_lengths(node)
        lengths = self._lengths(node, before)
        if ledger.depends_on(node.outputs[0]) & REAL and node not in self._kept:
            self._count_inputs(node)
            self.count(lengths.steps, as_shape=True)
        for value in node.outputs:
            ledger.shapes[value] = lengths
            if value in ledger.accounts.given:  # whatever limits it holds become part of the weights
                continue
            if not ledger.depends_on(value) & REAL:
                ledger.growths[value] = self._contents(node, value, before)
            elif node in self._kept:
                ledger.growths[value] = chosen(ledger, value).also(ledger.limit_in(node))

    def count(self, steps: Steps, as_shape: bool = False) -> None:
        """Count steps that reach the tokens. A capacity that stays in the graph may still shape their buffers."""
        if steps.limit is not None and not (as_shape and steps.limit.stays):
            raise steps.limit.mismatch
        self.sweep = max(self.sweep, steps.sweep)
        if steps.node is not None and steps.horizon > self.farthest.horizon:
            self.farthest = steps

    def _count_inputs(self, node: ir.Node) -> None:
        for value in filter(None, contents_read(node)):
            if value in self.ledger.growths:
                as_shape = node.op_type in TAKE_A_SHAPE and value is not node.inputs[0]
                self.count(self.ledger.growths[value].steps, as_shape)
        if node.op_type in SCATTERS:
            check_fixed_index(self.ledger, node)

    def _contents(self, node: ir.Node, value: ir.Value, input_lengths: Steps) -> Growth:
        """The value's growth. A limit is only noted here: it may stay in the graph, or never reach the tokens."""
        dtype = dtype_of(value)
        try:
            growth = growth_of(self.ledger, node, value)
            if not growth.follows and fits(growth, dtype):
                return growth
            if not growth.follows:
                return growth.within(-math.inf, math.inf)
            before = merged(*(each.steps for each in self.ledger.inputs(node)), input_lengths)
            steps = self._within_reach(node, growth.steps, before)
            if not fits(growth, dtype):
                raise decides(node, "can overflow or round")
        except Mismatch as mismatch:
            unknown = TRUTH._replace(follows=Follows.SIZE) if dtype == ir.DataType.BOOL else _ANY_SIZE
            return unknown.also(self.ledger.limit_in(node), self._as_limit(mismatch))
        return growth._replace(steps=steps)

    def _lengths(self, node: ir.Node, before: Steps) -> Lengths:
        ledger = self.ledger
        if node.op_type in MEASURES:
            return Lengths()
        try:
            steps = self._within_reach(node, length_steps(ledger, node, before), before)
            if has_fixed_shape(node.outputs[0]):
                steps = steps.only_limit
            if ledger.depends_on(node.outputs[0]) & REAL:
                return Lengths(steps=steps)
            return Lengths(span_of(ledger, node), steps)
        except Mismatch as mismatch:
            return Lengths(steps=merged(before.only_limit, ledger.limit_in(node), self._as_limit(mismatch)))

    def _input_lengths(self, node: ir.Node) -> Steps:
        sources = operands(node)
        if node.op_type in SCATTERS or node.op_type in CASTS:
            sources = sources[:1]
        return merged(*(self.ledger.shapes[value].steps for value in sources if value in self.ledger.shapes))

    def _within_reach(self, node: ir.Node, steps: Steps, before: Steps) -> Steps:
        """Check that the probes can pass these steps, and note the node if it has moved the horizon."""
        if not math.isfinite(steps.horizon):
            raise decides(node, "can put a step anywhere in")
        if steps.horizon > self.ledger.reach:
            raise decides(node, f"can put a step as late as {steps.horizon:,.0f} in")
        if steps.sweep > LONGEST_SWEEP:
            raise decides(node, "can single out")
        if steps.horizon > before.horizon:
            return steps._replace(node=node)
        return steps._replace(node=steps.node or before.node)

    def _as_limit(self, mismatch: Mismatch) -> Steps:
        return Steps(limit=Limit(mismatch, stays=mismatch.node in self._kept))


def _of_outside(value: ir.Value, x: ir.Value) -> Steps:
    """The steps of a value that is only measured. The probes give it the tokens' axes, which it may not have."""
    if has_fixed_shape(value) or has_the_tokens_of(value, x):
        return Steps()
    what = describe_source(value)
    reason = f"{what} gives a size that need not be the number of tokens, so it may decide which tokens count"
    return Steps(limit=Limit(Mismatch(reason, REMOVE_LIMIT, value.producer()), stays=True))
