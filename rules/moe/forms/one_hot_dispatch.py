"""Einsum(C, experts(Einsum(M, x))) -> one-hot [T, E, capacity] tensors move the tokens to buffers and back."""

from __future__ import annotations

from onnx_qmoe.rules.graph.plumbing import picked_index, through_moves
from onnx_qmoe.rules.graph.shapes import size_along
from onnx_qmoe.rules.moe.combine import first_steps
from onnx_qmoe.rules.moe.cores import Core
from onnx_qmoe.rules.moe.dispatch import Dispatch
from onnx_qmoe.rules.moe.forms.claim import Claim, Miss


def claim(core: Core, dispatch: Dispatch) -> Claim | Miss:
    if dispatch.places is None:
        return Miss("no one-hot tensor dispatches their rows")
    place = first_steps(core.output).place
    if place is None and len(core.down.products) == 1:
        place = picked_index(through_moves(core.up.products[0].data, []))
    return Claim("one-hot-dispatch", dispatch.places, "mask", place, size_along(dispatch.places, -2), places=True)
