"""A checkpoint's tensors as transformers' float models take them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import onnx_ir as ir

from onnx_qmoe.errors import InputError, RefusedError
from onnx_qmoe.exporting.quantized import awq, fp4, fp8, gptq, nf4, packed
from onnx_qmoe.exporting.quantized.methods import lowers_zero_points, method_of, named_blocks
from onnx_qmoe.exporting.quantized.parts import Settings, Tensors, swapped
from onnx_qmoe.io.lazy import Dequantized
from onnx_qmoe.rules.graph.views import View, Weight

_BYTES = (ir.DataType.UINT8, ir.DataType.INT8)
# What may lie beside a quantized weight and change nothing of it: biases, and the scales of activations and caches.
_HARMLESS = re.compile(r"(.*_)?(bias|(input|output|activation|[qkv]|kv)_(global_)?(scale|zero_point|amax)\w*)")


def float_views(stored: Mapping[str, ir.TensorProtocol], settings: Settings) -> dict[str, View]:
    """Puts a lazy view of each quantized weight in place of its tensors. Raises for any that would be misread."""
    reader, views = _Reader(Tensors(dict(stored)), settings), {}
    for key in filter(reader.tensors.left.__contains__, stored):
        try:
            found = reader.read(key)
        except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
            raise InputError(f"cannot read the quantized tensor '{key}': {error}") from None
        if found is not None:
            views[found[0]] = found[1]
    _require_understood(reader.tensors.left, views)
    return {name: View.of(tensor) for name, tensor in reader.tensors.left.items()} | views


class _Reader:
    def __init__(self, tensors: Tensors, settings: Settings) -> None:
        self.tensors, self._settings, self._blocks = tensors, settings, named_blocks(settings)

    def read(self, key: str) -> tuple[str, View] | None:
        """Returns the name and the view of the weight that a tensor marks as quantized, if it does."""
        tensors, name = self.tensors, key.removesuffix("_blocks")
        if name != key and f"{name}_scales" in tensors.left:
            return name, swapped(_view(fp4.read_blocks(name, tensors), name))
        name, weight = self._weight(key)
        if weight is None:
            return None
        return name, _view(weight, name)

    def _weight(self, key: str) -> tuple[str, Weight | None]:
        tensors, blocks, tensor = self.tensors, self._blocks, self.tensors.left[key]
        if nf4.STATE in key:
            name, _, kind = key.partition(nf4.STATE)
            return name, nf4.read(name, kind, tensors)
        if key.endswith(".qweight"):
            module, method = key.removesuffix(".qweight"), method_of(self._settings)
            if method == "awq":
                return f"{module}.weight", awq.read(module, tensors, blocks)
            if method != "gptq":
                raise ValueError("the config names neither GPTQ nor AWQ, whose tensors look alike")
            return f"{module}.weight", gptq.read(module, tensors, blocks, lowers_zero_points(self._settings))
        name = key.removesuffix("_packed")
        if name != key and tensor.dtype == ir.DataType.INT32:
            return name, packed.read(name, tensors, blocks)
        if len(tensor.shape) < 2 or tensors.left.keys().isdisjoint(fp8.scale_names(name)):
            return name, None
        is_deepseeks_fp4 = tensor.dtype == ir.DataType.INT8 and "fp8" in method_of(self._settings)
        if tensor.dtype == ir.DataType.UINT8 or is_deepseeks_fp4:
            return name, fp4.read(name, tensors)
        if tensor.dtype in (*fp8.TYPES, ir.DataType.INT8):
            return name, fp8.read(name, tensors, blocks)
        return name, None


def _view(weight: Weight, name: str) -> View:
    if any(view.shape != weight.shape for view in weight.views):
        raise ValueError("its scales or groups do not fit its codes")
    return View.of(Dequantized(weight, name))


def _require_understood(left: Mapping[str, ir.TensorProtocol], decoded: Collection[str]) -> None:
    """transformers would take codes without their scales for numbers, and pass over a tensor that it does not know."""
    for name, tensor in left.items():
        module, _, part = name.rpartition(".")
        if tensor.dtype in (*fp8.TYPES, *_BYTES) and len(tensor.shape) > 1 and not _HARMLESS.fullmatch(part):
            raise RefusedError(f"the tensor '{name}' holds codes, and no scales of a format that we read go with it")
        is_beside_codes = f"{module}.weight" in decoded and not _HARMLESS.fullmatch(part)
        if is_beside_codes or part in ("weight_scale", "weight_scale_inv", "pre_quant_scale"):
            raise RefusedError(f"the tensor '{name}' belongs to a quantization that we do not read")
