"""compressed-tensors' integers, packed along K into int32."""

from __future__ import annotations

from collections.abc import Collection

from onnx_qmoe.exporting.quantized.parts import Tensors, along_columns, along_rows, integers, over_blocks, swapped
from onnx_qmoe.rules.graph.views import View, Weight


def read(name: str, tensors: Tensors, blocks: Collection[int]) -> Weight:
    packed, scales = tensors.need(f"{name}_packed"), View.of(tensors.need(f"{name}_scale"))
    rows, columns = tensors.need(f"{name}_shape").numpy().tolist()[-2:]
    coding = integers(packed.shape.numpy()[-1] * 32 // columns, is_centred=True)
    codes, stored_zero = along_rows(packed, coding, columns), tensors.take(f"{name}_zero_point")
    zero = None
    if stored_zero is not None and stored_zero.dtype == packed.dtype:  # packed along N
        zero = swapped(along_columns(stored_zero, coding, rows))
    elif stored_zero is not None:
        zero = View.of(stored_zero)
    groups = tensors.take(f"{name}_g_idx")

    def spread(factors: View) -> View:
        if groups is None or (groups.numpy() < 0).any():  # -1 stands for columns in their order
            return over_blocks(factors, codes.shape, blocks)
        return factors.taken(1, groups.numpy())

    return Weight(codes, zero and spread(zero), (spread(scales),))
