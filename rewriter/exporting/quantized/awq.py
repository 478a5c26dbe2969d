"""AWQ's GEMM layout: [K, N] integers and their groups' zero points, both packed along N."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from onnx_qmoe.exporting.quantized.parts import Tensors, along_rows, integers, over_blocks, swapped
from onnx_qmoe.rules.graph.views import View, Weight

_CODING = dataclasses.replace(integers(4), order=(0, 4, 1, 5, 2, 6, 3, 7))  # a word has its even columns first


def read(module: str, tensors: Tensors, blocks: Collection[int]) -> Weight:
    codes, zero = (swapped(along_rows(tensors.need(f"{module}.{part}"), _CODING)) for part in ("qweight", "qzeros"))
    scales = swapped(View.of(tensors.need(f"{module}.scales")))
    if not codes.shape[:-1] == zero.shape[:-1] == scales.shape[:-1]:
        raise ValueError("its shapes are not those of 4 bits in the GEMM layout")
    return Weight(codes, over_blocks(zero, codes.shape, blocks), (over_blocks(scales, codes.shape, blocks),))
