"""What is known so far of each value in a region: how its contents grow, and how its lengths do."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import constant, stored
from onnx_qmoe.rules.graph.nodes import contents_read, operands
from onnx_qmoe.rules.moe.accounting import COUNT, EXTENT, SIZE, Accounts
from onnx_qmoe.rules.moe.region import Region
from onnx_qmoe.rules.moe.steps.growth import Growth, Steps, merged, of_literal

_FARTHEST = 128  # rows that the probes can afford to pass, unless the experts need more anyway


class Lengths(NamedTuple):
    span: float = 1  # how many of its elements are there on any input, as a stored table's are
    steps: Steps = Steps()


class Ledger:
    def __init__(self, region: Region, accounts: Accounts, k: int) -> None:
        self.accounts, self.depends_on, self.classes, self.k = accounts, accounts.of, accounts.classes, k
        self.outside = region.dims.keys()
        self.growths: dict[ir.Value, Growth] = {}
        self.shapes: dict[ir.Value, Lengths] = {}
        self.reach: float = max(_FARTHEST, 2 * (self.classes + 1))
        x_dims = next(iter(region.dims.values()))
        if x_dims and None not in x_dims[:-1]:  # the probes have the one size that there is
            self.reach = math.inf

    def contents(self, value: ir.Value) -> Growth:
        if value not in self.growths:
            literal = constant(value)
            self.growths[value] = Growth() if literal is None else of_literal(literal)
        return self.growths[value]

    def inputs(self, node: ir.Node) -> list[Growth]:
        return [self.contents(value) for value in operands(node)]

    def lengths(self, value: ir.Value) -> Lengths:
        if value in self.shapes:
            return self.shapes[value]
        for table in (constant(value), stored(value)):
            if table is not None:
                return Lengths(max(table.size, 1))
        return Lengths()

    def limit_in(self, node: ir.Node) -> Steps:
        """The limit that any of the node's inputs holds, without their other steps."""
        held = (self.growths[value].steps for value in filter(None, contents_read(node)) if value in self.growths)
        return merged(*held).only_limit

    def are_counts(self, total: ir.Value, part: ir.Value) -> bool:
        """Whether their difference is the length of a run of rows."""
        return self.depends_on(part) & EXTENT == COUNT and self.depends_on(total) & EXTENT in (SIZE, COUNT)
