"""Where another tool's model is meant to run, which its file does not say."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.qmoe.formats import CUDA_MULTIPLE
from onnx_qmoe.qmoe.node import QmoeNode
from onnx_qmoe.runtime.standins import cpu_has_kernel
from onnx_qmoe.validation import nodes
from onnx_qmoe.validation.pairing import Pair
from onnx_qmoe.validation.weights import fit_of


def providers_for(pairs: Sequence[Pair]) -> tuple[str, ...]:
    found = [pair.found.with_layout("sm80") if _looks_prepacked(pair) else pair.found for pair in pairs]
    if any(each.layout != "raw" or each.dtype == ir.DataType.BFLOAT16 or not cpu_has_kernel(each) for each in found):
        return ("cuda",)
    fits_cuda = all(
        each.dtype != ir.DataType.FLOAT
        and not each.layout_is_unmarked
        and each.precision.runs_on("portable")
        and _is_aligned(each)
        for each in found
    )
    return ("cuda", "cpu") if fits_cuda else ("cpu",)


def _is_aligned(found: QmoeNode) -> bool:
    return not any(size % CUDA_MULTIPLE for size in found.fc2.shape)


def _looks_prepacked(pair: Pair) -> bool:
    """For a node with no layout mark: whether its bytes match the original's weights when read as CUDA does."""
    found = pair.found
    if not found.layout_is_unmarked or not _is_aligned(found) or any(nodes.differences(found, pair.layer)):
        return False
    original = read_weight(pair.layer.experts[0].down.matrix)
    readings = (found.fc2, found.with_layout("sm80").fc2)
    raw, packed = (fit_of(each.affine(0).matrix, original, each.scheme) for each in readings)
    return packed.error < raw.error
