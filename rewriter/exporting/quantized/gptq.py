"""GPTQ: [K, N] integers packed along K, and for each group a scale and a zero point, packed along N."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection

import numpy as np

from onnx_qmoe.exporting.quantized.parts import Tensors, along_columns, along_rows, integers, over_blocks, swapped
from onnx_qmoe.io.codes import Coding
from onnx_qmoe.rules.graph.views import View, Weight


@functools.cache
def _zero_points(bits: int, are_lowered: bool) -> Coding:
    """The first convention stores each zero point less one, and so 0 as the highest code."""
    plain = integers(bits)
    return dataclasses.replace(plain, values=np.roll(plain.values, -int(are_lowered)))


def read(module: str, tensors: Tensors, blocks: Collection[int], are_lowered: bool) -> Weight:
    packed, zeros, scales = (tensors.need(f"{module}.{part}") for part in ("qweight", "qzeros", "scales"))
    bits = 32 * zeros.shape.numpy()[-1] // scales.shape.numpy()[-1]
    codes, groups = along_columns(packed, integers(bits)), tensors.take(f"{module}.g_idx")
    factors = [swapped(along_rows(zeros, _zero_points(bits, are_lowered))), swapped(View.of(scales))]
    zero, scale = (over_blocks(each, codes.shape, blocks) for each in factors)
    if groups is not None:
        order = groups.numpy()
        if not np.array_equal(order * codes.shape[-2], scale.axes[-1]):  # with desc_act
            zero, scale = (each.taken(len(each.shape) - 1, order) for each in factors)
    return Weight(codes, zero, (scale,))
