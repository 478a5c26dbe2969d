"""Gather(x, argsort(ids) / k) -> the rows are sorted by expert, and each expert takes its run of them.

One NonZero over a mask of all experts sorts the rows too. The runs are cut by Split, Slice or Range.
"""

from __future__ import annotations

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers, scalar
from onnx_qmoe.rules.graph.nodes import data_inputs, describe, op_of, operand, operands, optional_operand, values_behind
from onnx_qmoe.rules.graph.operators import COMPARISONS, GATHERS, INDEX_OPS, MEASURES
from onnx_qmoe.rules.graph.slices import TO_THE_END
from onnx_qmoe.rules.graph.walks import memoized
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.match import Form, Match, Miss, match_by_mask, match_by_weights, routing_mask
from onnx_qmoe.rules.moe.ids import ids_among_positions
from onnx_qmoe.rules.moe.mlps import ExpertMlp
from onnx_qmoe.rules.moe.traces import frozen_rows, listing
from onnx_qmoe.rules.normalize.moves import is_no_op
from onnx_qmoe.rules.normalize.picks import cuts_along_rows, cutting_nodes, pick_of
from onnx_qmoe.rules.normalize.row_indices import index_origins, is_sort

_FORM = Form("sorted-groups")
_COMPUTE_INDICES = INDEX_OPS - MEASURES


def match(mlp: ExpertMlp) -> Match | Miss:
    found = _router(mlp.dispatch)
    if found is None:
        return Miss("their rows are not sorted by expert", near=bool(mlp.dispatch.origins))
    run = _run_behind(mlp.up.first.data)
    if run is None:
        return found
    cut = run.producer()
    assert cut is not None
    sizes = _fixed_sizes(cut)
    if sizes:
        return found._replace(flaw=frozen_rows(f"{describe(cut)} cuts the sorted rows at {listing(sizes)}", cut))
    if len(mlp.down.matrices) > 1:
        return found
    return found._replace(expert=_rank(run, cut), ranked=True)


def _router(dispatch: Dispatch) -> Match | None:
    mask = routing_mask(dispatch.selections)
    if mask is not None:
        return match_by_mask(_FORM, mask, None)
    for sort in filter(is_sort, dispatch.origins):
        ids = ids_among_positions(operand(sort, 0))
        if ids is not None and not dispatch.selections:
            return Match(_FORM, ids)
    return match_by_weights(_FORM, dispatch.selections, None)


def _run_behind(rows: ir.Value) -> ir.Value | None:
    """The value that is one expert's run of the sorted rows, or of their sorted indices."""
    for value in values_behind([rows], _rows_or_indices):
        node = value.producer()
        if node is not None and _cuts_a_run(node):
            return value
    return None


def _rows_or_indices(node: ir.Node) -> list[ir.Value]:
    if op_of(node) in GATHERS:
        return operands(node)
    if op_of(node) in _COMPUTE_INDICES and op_of(node) not in ("TopK", "NonZero"):
        return data_inputs(node)
    return []


def _cuts_a_run(node: ir.Node) -> bool:
    if op_of(node) == "Range":
        return scalar(node.inputs[0]) is None or index_origins(operand(node, 1)) is None
    return op_of(node) in ("Split", "Slice", "SequenceAt") and not is_no_op(node) and cuts_along_rows(node)


def _fixed_sizes(cut: ir.Node) -> list[int] | None:
    """The bounds or the sizes of the cut, if they are constants."""
    cut = cutting_nodes(cut)[-1]
    if cut.op_type.startswith("Split"):
        return integers(optional_operand(cut, 1))
    if cut.op_type != "Slice":
        return None
    starts, stops = integers(operand(cut, 1)), integers(operand(cut, 2))
    if not starts or not stops:
        return None
    return starts + stops


def _rank(run: ir.Value, cut: ir.Node) -> int:
    """A number that grows from one expert's run to the next: which piece it is, or which count it ends at."""
    if cut.op_type in ("Split", "SequenceAt"):
        pick = pick_of(run)
        return 0 if pick is None else pick.place
    limits = operands(cut)[1:3] if cut.op_type == "Slice" else operands(cut)[:2]
    start, stop = map(_last_pick, limits)
    if stop > start:
        return 2 * stop
    return 2 * start + 1  # it runs from that count to the end


@memoized
def _last_pick(bound: ir.Value) -> int:
    """The last expert whose count goes into the bound, or -1."""
    node, pick = bound.producer(), pick_of(bound)
    if node is None or op_of(node) not in _COMPUTE_INDICES:
        return -1
    if pick is not None and pick.among != 1:
        return pick.place % (pick.among or TO_THE_END)
    compared = scalar(node.inputs[-1])
    if op_of(node) in COMPARISONS and compared is not None:
        return int(compared)
    return max(map(_last_pick, data_inputs(node)), default=-1)
