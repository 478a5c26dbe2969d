"""`onnx_qmoe.quantize`: bare weights in, codes and scales out."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.grids import to_host
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.scheme import BFLOAT16, FLOAT32, GROUP, SOURCE_TYPES, Array, Packed, Scheme, Shape
from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.ops.qmoe.emit import format_attributes
from onnx_qmoe.ops.qmoe.site import declared_shape
from onnx_qmoe.planning.settings import parse_block, require
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.quantization.jobs import Job, declare
from onnx_qmoe.quantization.stream import stream
from onnx_qmoe.rules.graph.views import View, Weight
from onnx_qmoe.targets import HOST, LAYOUT_NAMES, PREPACKING, LayoutName
from onnx_qmoe.targets.formats import FORMATS, FormatName, Precision

_CUDA_DLPACK_DEVICES = (2, 13)  # device and managed memory
_NOT_FINITE = "the array holds NaN or infinite values, or values too large for the scales' type"


@dataclasses.dataclass(frozen=True)
class Quantized:
    """Arrays in the shapes that the operator takes, and the node attributes that describe them.

    They are CuPy arrays if the input was on a GPU. There, types that CuPy lacks come as their bits.
    """

    codes: Array
    scales: Array | None
    zero_points: Array | None
    global_scales: Array | None
    attributes: dict[str, Any]
    _scheme: Scheme = dataclasses.field(repr=False)
    _padded: Shape = dataclasses.field(repr=False)
    _shape: tuple[int, ...] = dataclasses.field(repr=False)

    def dequantize(self) -> np.ndarray:
        """The float32 weights that the operator computes with, in the input's shape, on the host."""
        (rows, columns), arrays = self._shape[-2:], {}
        for name, (dims, dtype) in self._scheme.arrays(math.prod(self._shape[:-2]), self._padded).items():
            array = np.ascontiguousarray(to_host(getattr(self, name)))
            array = array.reshape(-1).view(dtype).reshape(*dims[:-1], -1)
            arrays[name] = np.zeros(dims, dtype)
            arrays[name][..., : array.shape[-1]] = array  # with the kernels' own padding again
        return decode(Packed(**arrays), self._padded, self._scheme)[:, :rows, :columns].reshape(self._shape)


def quantize(
    array: Array,
    *,
    format: FormatName = "int4",
    block_size: int | str | None = None,
    zero_points: bool = False,
    method: Literal["rtn", "search"] = "search",
    layout: LayoutName = "raw",
    operator: Literal["QMoE", "MatMulNBits"] = "QMoE",
    device: str = "auto",
) -> Quantized:
    """Quantize an [N, K] or [E, N, K] array along K: NumPy, CuPy, or anything that speaks DLPack.

    Integer scales take the array's float type. An array on a GPU is quantized there, whatever `device` says.
    """
    if format not in FORMATS or method not in ("rtn", "search") or layout not in LAYOUT_NAMES:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}; method rtn or search; layout raw or cuda")
    chosen = FORMATS[format]
    precision = Precision(chosen, chosen.default_block if block_size is None else parse_block(block_size), zero_points)
    target = HOST if layout == "raw" and HOST.layout(chosen) else PREPACKING
    require(target, precision)
    on_gpu = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _CUDA_DLPACK_DEVICES
    array, dtype = _import(array, on_gpu)
    stored_as = target.layout(chosen) or "raw"
    scheme = Scheme(chosen.grid, chosen.bits, precision.block, zero_points, method == "search", dtype, stored_as)
    padded = _padded_shape(array.shape, scheme, operator)
    stack = array.reshape(-1, *array.shape[-2:])
    packed = _on_gpu(stack, padded, scheme) if on_gpu else _on_host(stack, padded, scheme, device)
    arrays = dict.fromkeys(("scales", "zero_points", "global_scales")) | _for_operator(
        packed, array.shape, padded, scheme, operator
    )
    attributes = format_attributes(chosen, scheme)
    if operator == "MatMulNBits":
        attributes = {"N": padded[0], "K": array.shape[-1], "bits": scheme.bits, "block_size": scheme.block}
        attributes |= {"weight_prepacked": 1} if scheme.layout == "sm80" else {}
    return Quantized(**arrays, attributes=attributes, _scheme=scheme, _padded=padded, _shape=tuple(array.shape))


def _import(array: Any, on_gpu: bool) -> tuple[Array, np.dtype]:
    """The array without a copy, as integers if it is bfloat16 on a GPU, and its float type."""
    is_bfloat16 = str(getattr(array, "dtype", "")).endswith("bfloat16")
    if (torch := sys.modules.get("torch")) is not None and isinstance(array, torch.Tensor):
        array = array.detach().view(torch.int16) if is_bfloat16 else array.detach()  # NumPy's DLPack has no bfloat16
    if on_gpu:
        choose_device(f"cuda:{array.__dlpack_device__()[1]}")  # says what to install
        import cupy

        array = array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)
    else:
        array = (
            np.asarray(array)
            if hasattr(array, "__array__") or not hasattr(array, "__dlpack__")
            else np.from_dlpack(array)
        )
    array = array.view(np.uint16 if on_gpu else BFLOAT16) if is_bfloat16 else array
    if not is_bfloat16 and array.dtype.kind != "f":
        raise InputError(f"the array must hold floats, not {array.dtype}")
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"the array must be [N, K] or [E, N, K] and not empty, not {list(array.shape)}")
    if is_bfloat16 or array.dtype in SOURCE_TYPES:
        return array, BFLOAT16 if is_bfloat16 else array.dtype
    return array.astype(FLOAT32), FLOAT32


def _padded_shape(shape: tuple[int, ...], scheme: Scheme, operator: str) -> Shape:
    rows, columns = shape[-2:]
    if operator not in ("QMoE", "MatMulNBits"):
        raise UsageError(f"operator must be QMoE or MatMulNBits, not '{operator}'")
    if operator == "MatMulNBits" and (len(shape) != 2 or scheme.grid != "int" or scheme.bits == 3 or not scheme.block):
        raise UsageError("MatMulNBits takes one [N, K] matrix as int2, int4 or int8, in blocks")
    block = 1 if scheme.grid == "fp8" else scheme.block or 1
    needed = 1 if operator == "MatMulNBits" else math.lcm(block, 8 // math.gcd(8, scheme.bits))
    needed = math.lcm(block, PREPACKING.providers[0].multiple) if scheme.layout == "sm80" else needed
    row_multiple = {"sm80": 16 // scheme.bits}.get(scheme.layout, 2 if scheme.grid.endswith("fp4") else 1)
    if columns % needed or rows % row_multiple:
        raise InputError(
            f"N and K must be multiples of {row_multiple} and {needed}, not {rows} and {columns}; pad with zeros"
        )
    multiple = math.lcm(GROUP, block)
    return rows, -(-columns // multiple) * multiple


def _on_host(stack: np.ndarray, padded: Shape, scheme: Scheme, device: str) -> Packed:
    whole = Weight(View.of(ir.Tensor(np.ascontiguousarray(stack), name="array")))
    job = Job([[whole.taken(0, index)] for index in range(len(stack))], padded, scheme)
    arrays = {}
    for name, (dims, dtype) in scheme.arrays(len(stack), padded).items():
        pending = declare([job], name, dims, dtype, lambda _: None)
        arrays[name] = pending.place = np.empty(dims, pending.dtype.numpy())
    stream([job], [], choose_device(device), None)
    if not np.isfinite(job.largest_scales).all():
        raise InputError(_NOT_FINITE)
    return Packed(**arrays)


def _on_gpu(stack: Array, padded: Shape, scheme: Scheme) -> Packed:
    from onnx_qmoe.cupy_kernels.cuda.launch import quantize_resident

    packed = quantize_resident(stack, scheme.scale_type, padded, scheme)
    if packed is None:
        raise InputError(_NOT_FINITE)
    return packed


def _for_operator(
    packed: Packed, shape: tuple[int, ...], padded: Shape, scheme: Scheme, operator: str
) -> dict[str, Array]:
    """Cuts off the kernels' own padding, and the expert axis of a single matrix."""
    arrays, (rows, columns) = packed.arrays(), shape[-2:]
    blocks = -(-columns // (scheme.block or columns))
    kept = columns if operator == "QMoE" else blocks * (scheme.block or 1)
    if kept != padded[1]:
        widths = {"codes": kept * scheme.bits // 8, "zero_points": -(-blocks * scheme.bits // 8)}
        widths |= {"scales": blocks} if scheme.grid != "fp8" else {}
        arrays = {
            name: array[..., : widths[name]].copy() if name in widths else array for name, array in arrays.items()
        }
    if operator == "MatMulNBits":
        return {
            name: array[0].reshape(rows, blocks, -1) if name == "codes" else array[0] for name, array in arrays.items()
        }
    arrays = {
        name: array.reshape(declared_shape(name, array.shape, (rows, columns), scheme))
        for name, array in arrays.items()
    }
    return {name: array[0] if len(shape) == 2 and name != "global_scales" else array for name, array in arrays.items()}
