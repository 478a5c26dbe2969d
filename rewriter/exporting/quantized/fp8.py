"""A byte a weight, with a scale for each block, channel or tensor: FP8 from any library, and int8."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnx_qmoe.exporting.quantized.parts import Tensors, along_rows, over_blocks, scale_numbers
from onnx_qmoe.io.codes import coding_for
from onnx_qmoe.rules.graph.views import View, Weight

TYPES = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2)


def scale_names(name: str) -> list[str]:
    """The `_inv` of the first is the inverse of what the weights were multiplied by, so it multiplies too."""
    module = name.removesuffix(".weight")
    return [f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", f"{module}.scale", f"{module}.qscale_weight"]


def read(name: str, tensors: Tensors, blocks: Collection[int]) -> Weight:
    stored = tensors.need(name)
    codes, zero = along_rows(stored, coding_for(stored.dtype)), tensors.take(f"{name}_zero_point")
    scales = over_blocks(scale_numbers(tensors.need(*scale_names(name))), codes.shape, blocks)
    if zero is None:
        return Weight(codes, None, (scales,))
    return Weight(codes, over_blocks(View.of(zero), codes.shape, blocks), (scales,))
