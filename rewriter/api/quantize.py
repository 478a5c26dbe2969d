"""`onnx_qmoe.quantize`: bare weights in, codes and scales out."""

from __future__ import annotations

import dataclasses
import math
import sys
from typing import Any, Literal

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import BFLOAT16, FLOAT32, GROUP, SOURCE_TYPES, Array, Packed, Shape, to_host
from onnx_qmoe.cupy_kernels.layout import decode, sm80_multiples
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.ops.qmoe.emit import format_attributes
from onnx_qmoe.ops.qmoe.site import declared_shape
from onnx_qmoe.planning.settings import parse_block, require
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.quantization.jobs import Job, declare
from onnx_qmoe.quantization.stream import stream
from onnx_qmoe.rules.graph.views import View, Weight
from onnx_qmoe.targets import LAYOUT_NAMES, LayoutName, target_for_layout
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
        """Return the float32 weights that the operator computes with, in the input's shape, on the host."""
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
    block = chosen.default_block
    if block_size is not None:
        block = parse_block(block_size)
    target = target_for_layout(chosen, layout)
    require(target, Precision(chosen, block, zero_points))
    on_gpu = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _CUDA_DLPACK_DEVICES
    array, dtype = _import(array, on_gpu)
    stored_as = target.layout(chosen) or "raw"
    scheme = Scheme(chosen.grid, chosen.bits, block, zero_points, method == "search", dtype, stored_as)
    padded = _padded_shape(array.shape, scheme, operator)
    stack = array.reshape(-1, *array.shape[-2:])
    packed = _on_gpu(stack, padded, scheme) if on_gpu else _on_host(stack, padded, scheme, device)
    if operator == "QMoE":
        packed, attributes = _for_qmoe(packed, array.shape, padded, scheme), format_attributes(chosen, scheme)
    else:
        packed, attributes = _for_matmul_nbits(packed, array.shape, padded, scheme)
    return Quantized(**vars(packed), attributes=attributes, _scheme=scheme, _padded=padded, _shape=tuple(array.shape))


def _import(array: Any, on_gpu: bool) -> tuple[Array, np.dtype]:
    """Return the array as NumPy's or CuPy's, and its float type. On a GPU, bfloat16 comes as its bits."""
    is_bfloat16 = str(getattr(array, "dtype", "")).endswith("bfloat16")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        array = array.detach()
        if is_bfloat16:  # NumPy's DLPack has no bfloat16
            array = array.view(torch.int16)
    array = _as_cupy(array) if on_gpu else _as_numpy(array)
    if not is_bfloat16 and array.dtype.kind != "f":
        raise InputError(f"the array must hold floats, not {array.dtype}")
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(f"the array must be [N, K] or [E, N, K] and not empty, not {list(array.shape)}")
    if is_bfloat16 and on_gpu:
        return array.view(np.uint16), BFLOAT16
    if is_bfloat16:
        return array.view(BFLOAT16), BFLOAT16
    if array.dtype in SOURCE_TYPES:
        return array, array.dtype
    return array.astype(FLOAT32), FLOAT32


def _as_cupy(array: Any) -> Array:
    choose_device(f"cuda:{array.__dlpack_device__()[1]}")  # says what to install
    import cupy

    if isinstance(array, cupy.ndarray):
        return array
    return cupy.from_dlpack(array)


def _as_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        return np.from_dlpack(array)
    return np.asarray(array)


def _padded_shape(shape: tuple[int, ...], scheme: Scheme, operator: str) -> Shape:
    """Check that the operator takes such an array, and return the shape that the kernels pad it to."""
    if operator not in ("QMoE", "MatMulNBits"):
        raise UsageError(f"operator must be QMoE or MatMulNBits, not '{operator}'")
    fits_matmul_nbits = len(shape) == 2 and scheme.codec.is_integer and scheme.bits != 3 and scheme.block
    if operator == "MatMulNBits" and not fits_matmul_nbits:
        raise UsageError("MatMulNBits takes one [N, K] matrix as int2, int4 or int8, in blocks")
    rows, columns = shape[-2:]
    row_multiple, column_multiple = _required_multiples(scheme, operator)
    if rows % row_multiple or columns % column_multiple:
        raise InputError(
            f"N and K must be multiples of {row_multiple} and {column_multiple}, not {rows} and {columns}; "
            "pad with zeros"
        )
    return rows, columns + -columns % math.lcm(GROUP, scheme.codec.column_multiple)


def _required_multiples(scheme: Scheme, operator: str) -> Shape:
    """Return what N and K must be multiples of."""
    block = scheme.codec.column_multiple
    if scheme.layout == "sm80":
        rows, columns = sm80_multiples(scheme.bits)
        return rows, math.lcm(block, columns)
    if operator == "MatMulNBits":  # it pads the last block itself
        return 1, 1
    codes_in_whole_bytes = 8 // math.gcd(8, scheme.bits)
    columns = math.lcm(block, codes_in_whole_bytes)
    if scheme.codec.packed_layout == "n-packed":  # the codes are declared so even if they are raw
        return codes_in_whole_bytes, columns
    return 1, columns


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


def _without_padding(packed: Packed, columns: int, padded: Shape, scheme: Scheme) -> dict[str, Array]:
    """Cut off the columns that only the kernels needed."""
    arrays = packed.arrays()
    if columns == padded[1]:
        return arrays
    for name, (dims, _) in scheme.arrays(len(packed.codes), (padded[0], columns)).items():
        arrays[name] = arrays[name][..., : dims[-1]].copy()
    return arrays


def _for_qmoe(packed: Packed, shape: tuple[int, ...], padded: Shape, scheme: Scheme) -> Packed:
    rows, columns = shape[-2:]
    arrays = _without_padding(packed, columns, padded, scheme)
    for name, array in arrays.items():
        arrays[name] = array.reshape(declared_shape(name, array.shape, (rows, columns), scheme))
        if len(shape) == 2 and name != "global_scales":  # a single matrix has no axis of experts
            arrays[name] = arrays[name][0]
    return Packed(**arrays)


def _for_matmul_nbits(
    packed: Packed, shape: tuple[int, ...], padded: Shape, scheme: Scheme
) -> tuple[Packed, dict[str, Any]]:
    (rows, columns), block = shape, scheme.codec.column_multiple
    blocks = -(-columns // block)
    arrays = {name: array[0] for name, array in _without_padding(packed, blocks * block, padded, scheme).items()}
    arrays["codes"] = arrays["codes"].reshape(rows, blocks, -1)
    attributes = {"N": rows, "K": columns, "bits": scheme.bits, "block_size": block}
    if scheme.layout == "sm80":
        attributes["weight_prepacked"] = 1
    return Packed(**arrays), attributes
