"""Gather(x, argsort(ids) / k) -> the rows are sorted by expert, and each expert takes its run of them.

One NonZero over a mask of all experts sorts the rows too. The runs are cut by Split, Slice or Range.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers, scalar
from onnx_qmoe.rules.graph.nodes import (
    COMPARISONS,
    GATHERS,
    MEASURES,
    data_inputs,
    describe,
    op_of,
    operand,
    operands,
    optional_operand,
    producer_of,
)
from onnx_qmoe.rules.graph.plumbing import (
    INDEX_OPS,
    TO_THE_END,
    cuts_along_rows,
    index_origins,
    is_no_op,
    is_sort,
    picked_from,
    picked_index,
)
from onnx_qmoe.rules.graph.shapes import size_along
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss, claim_by_mask, claim_by_weights, routing_mask
from onnx_qmoe.rules.moe.ids import ids_among_positions
from onnx_qmoe.rules.moe.traces import frozen_rows, listing

_FORM = "sorted-groups"
_FARTHEST = 12  # nodes between a bound and the count that it is picked from


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    found = _router(dispatch)
    if found is None:
        return Miss("their rows are not sorted by expert", near=bool(dispatch.origins))
    run = next(_runs(core.up.products[0].data), None)
    if run is None:
        return found
    cut = run.producer()
    assert cut is not None
    sizes = _fixed_sizes(cut)
    if sizes:
        return found._replace(flaw=frozen_rows(f"{describe(cut)} cuts the sorted rows at {listing(sizes)}", cut))
    if len(core.down.matrices) > 1:
        return found
    return found._replace(expert=_rank(run, cut), ranked=True)


def _router(dispatch: Dispatch) -> Claim | None:
    mask = routing_mask(dispatch.selections)
    if mask is not None:
        return claim_by_mask(_FORM, mask, None)
    for sort in filter(is_sort, dispatch.origins):
        ids = ids_among_positions(operand(sort, 0))
        if ids is not None and not dispatch.selections:
            return Claim(_FORM, ids)
    return claim_by_weights(_FORM, dispatch.selections, None)


def _runs(rows: ir.Value) -> Iterator[ir.Value]:
    """What cuts one expert's run from the sorted rows, or from the sorted indices of them."""
    pending, seen = [rows], {rows}
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or op_of(node) not in INDEX_OPS or op_of(node) in MEASURES | {"TopK", "NonZero"}:
            continue
        if _cuts_a_run(node):
            yield value
        sources = node.inputs if op_of(node) in GATHERS else data_inputs(node)
        pending += [source for source in sources if source is not None and source not in seen]
        seen.update(pending)


def _cuts_a_run(node: ir.Node) -> bool:
    if op_of(node) == "Range":
        return scalar(node.inputs[0]) is None or index_origins(operand(node, 1)) is None
    return op_of(node) in ("Split", "Slice", "SequenceAt") and not is_no_op(node) and cuts_along_rows(node)


def _fixed_sizes(cut: ir.Node) -> list[int] | None:
    if cut.op_type == "Slice":
        starts, stops = integers(operand(cut, 1)), integers(operand(cut, 2))
        return starts and stops and starts + stops
    if cut.op_type == "SequenceAt":
        cut = producer_of(cut.inputs[0], "SplitToSequence") or cut
    return integers(optional_operand(cut, 1)) if cut.op_type.startswith("Split") else None


def _rank(run: ir.Value, cut: ir.Node) -> int:
    """A number that grows from one expert's run to the next: which piece it is, or which count it ends at."""
    if cut.op_type in ("Split", "SequenceAt"):
        return picked_index(run) or 0
    start, stop = (_last_pick(bound, _FARTHEST) for bound in operands(cut)[cut.op_type == "Slice" :][:2])
    return 2 * max(start, stop) + (stop <= start)


def _last_pick(bound: ir.Value, depth: int) -> int:
    node = bound.producer()
    if node is None or not depth or op_of(node) not in INDEX_OPS - MEASURES:
        return -1
    index = picked_index(bound)
    if index is not None:
        among = size_along(*picked_from(node))
        if among != 1:
            return index % (among or TO_THE_END)
    compared = scalar(node.inputs[1]) if op_of(node) in COMPARISONS else None
    if compared is not None:
        return int(compared)
    return max((_last_pick(source, depth - 1) for source in data_inputs(node) if source is not None), default=-1)
