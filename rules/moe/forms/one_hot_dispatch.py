"""Einsum(C, experts(Einsum(M, x))) -> one-hot [T, E, capacity] tensors move the tokens to buffers and back."""

from __future__ import annotations

from onnx_qmoe.rules.graph.shapes import size_along
from onnx_qmoe.rules.moe.forms.match import Form, Match, Miss
from onnx_qmoe.rules.moe.mlps import ExpertMlp
from onnx_qmoe.rules.normalize.moves import through_moves
from onnx_qmoe.rules.normalize.picks import pick_of


def match(mlp: ExpertMlp) -> Match | Miss:
    slots, place = mlp.dispatch.capacity_slots, mlp.following.place
    if slots is None:
        return Miss("no one-hot tensor dispatches their rows")
    buffer = pick_of(through_moves(mlp.up.first.data))
    if place is None and buffer is not None and len(mlp.down.linear_ops) == 1:
        place = buffer.place
    return Match(Form("one-hot-dispatch"), slots, "mask", place, size_along(slots, -2), has_capacity_slots=True)
