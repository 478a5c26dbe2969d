"""Two e2m1 codes a byte. MXFP4 has a power of two for 32 weights; NVFP4 an e4m3 scale for 16, and one for all."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnx_qmoe.exporting.quantized.fp8 import scale_names
from onnx_qmoe.exporting.quantized.parts import (
    MXFP4,
    NVFP4,
    Tensors,
    along_columns,
    along_rows,
    over_blocks,
    scale_numbers,
    swapped,
)
from onnx_qmoe.io.codes import Codes
from onnx_qmoe.rules.graph.views import View, Weight


def read_blocks(name: str, tensors: Tensors) -> Weight:
    """GPT-OSS's [experts, N, blocks, 16] bytes. The model takes them transposed."""
    packed, scales = tensors.need(f"{name}_blocks"), tensors.need(f"{name}_scales")
    *outer, blocks = scales.shape.numpy()
    if packed.shape.numpy() != (*outer, blocks, 16):
        raise ValueError("its blocks and scales do not fit each other as MXFP4")
    codes = View.of(Codes(packed, MXFP4, (*outer, 32 * blocks)))
    return Weight(codes, None, (over_blocks(scale_numbers(scales), codes.shape),))


def read(name: str, tensors: Tensors) -> Weight:
    """As ModelOpt, compressed-tensors and DeepSeek store them."""
    packed, scales = tensors.need(f"{name}_packed", name), scale_numbers(tensors.need(*scale_names(name)))
    overall = _global_scale(name, tensors)
    coding, block = (MXFP4, 32) if overall is None else (NVFP4, 16)
    *outer, rows, columns = packed.shape.numpy()
    if scales.shape == (*outer, 2 * rows // block, columns):  # a stack of [K, N] matrices
        codes = swapped(along_columns(packed, coding))
    elif scales.shape == (*outer, rows, 2 * columns // block):
        codes = along_rows(packed, coding)
    else:
        raise ValueError(f"its scales do not fit its codes as {coding.name}")
    return Weight(codes, None, tuple(over_blocks(each, codes.shape) for each in (scales, overall) if each))


def _global_scale(name: str, tensors: Tensors) -> View | None:
    factor = tensors.take(f"{name}_scale_2", f"{name}_weight_scale_2")
    if factor is not None:
        return View.of(factor)
    divisor = tensors.take(f"{name}_global_scale")
    if divisor is None:
        return None
    with np.errstate(divide="ignore"):
        return View.of(ir.Tensor(1 / divisor.numpy().astype(np.float32).ravel(), name=divisor.name))
