"""bitsandbytes' 4 bits: a table of 16 values, and a scale for each block of the flattened weight."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.exporting.quantized.parts import Tensors, over_blocks
from onnx_qmoe.io.codes import Codes, Coding
from onnx_qmoe.io.tensors import Computed, read_bytes
from onnx_qmoe.rules.graph.views import View, Weight

STATE = ".quant_state.bitsandbytes__"


def read(name: str, kind: str, tensors: Tensors) -> Weight:
    state = json.loads(tensors.need(f"{name}{STATE}{kind}").tobytes())
    shape, block = state["shape"], state["blocksize"]
    coding = Coding(f"bitsandbytes {kind}", tensors.need(f"{name}.quant_map").numpy(), order=(1, 0))
    codes, scales = Codes(tensors.need(name), coding, shape), tensors.need(f"{name}.absmax")
    if scales.size != -(-codes.size // block):
        raise ValueError("its scales do not fit its shape")
    nested = None
    if "nested_blocksize" in state:
        outer, table = (tensors.need(f"{name}.nested_{part}") for part in ("absmax", "quant_map"))
        nested = outer, table, state["nested_blocksize"], state["nested_offset"]
    step = math.gcd(block, shape[-1])  # a block may run on into the next row
    factors = _Scales((*shape[:-1], shape[-1] // step), scales, block // step, nested)
    return Weight(View.of(codes), None, (over_blocks(View.of(factors), shape),))


class _Scales(Computed):
    """Each stored scale, `repeats` times over. Nested ones are codes themselves, with scales and an offset."""

    def __init__(self, shape: Sequence[int], stored: ir.TensorProtocol, repeats: int, nested: Any) -> None:
        super().__init__(ir.DataType.FLOAT, shape, stored.name)
        self._stored, self._repeats, self._nested = stored, repeats, nested

    def __reduce__(self) -> tuple[Any, ...]:
        return _Scales, (self.shape.numpy(), self._stored, self._repeats, self._nested)

    def read_into(self, out: np.ndarray, first: int) -> None:
        blocks, dtype = np.arange(first, first + len(out)) // self._repeats, self._stored.dtype.numpy()
        data = read_bytes(self._stored, int(blocks[0]) * dtype.itemsize, int(np.ptp(blocks) + 1) * dtype.itemsize)
        scales = data.view(dtype)[blocks - blocks[0]]
        if self._nested is not None:
            outer, table, block, offset = self._nested
            scales = table.numpy()[scales] * outer.numpy()[blocks // block] + np.float32(offset)
        out[:] = scales
