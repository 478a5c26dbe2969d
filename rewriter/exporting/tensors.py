"""A checkpoint's tensors by their names, all still on the disk."""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.io.load import other_format
from onnx_qmoe.io.tensors import Computed, FileTensor, file_tensor, read_bytes
from onnx_qmoe.rules.graph.views import View

_TYPES = {
    **{"F64": "DOUBLE", "F32": "FLOAT", "F16": "FLOAT16", "BF16": "BFLOAT16", "BOOL": "BOOL"},
    **{"F8_E4M3": "FLOAT8E4M3FN", "F8_E5M2": "FLOAT8E5M2", "F8_E8M0": "FLOAT8E8M0"},
    **{f"I{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}
_LARGEST_HEADER = 100 << 20
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_BLOCK = 32  # MXFP4's numbers under one scale


def tensors_in(file: Path) -> dict[str, FileTensor]:
    """Reads the header of a safetensors file. Raises unless the file is whole."""
    try:
        with file.open("rb") as data:
            head = data.read(64)
            if head.startswith(b"version https://git-lfs"):
                raise InputError(f"{file} {other_format(head)}")
            length = int.from_bytes(head[:8], "little")
            data.seek(8)
            header = json.loads(data.read(min(length, _LARGEST_HEADER)))
        header.pop("__metadata__", None)
        real = file.resolve()
        tensors = {name: _tensor(real, 8 + length, name, entry) for name, entry in header.items()}
        end = max((tensor.offset or 0) + tensor.nbytes for tensor in tensors.values())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, TypeError, LookupError, AttributeError):
        raise InputError(f"{file} is cut off or no safetensors file; download it again") from None
    if file.stat().st_size < end:
        raise InputError(f"{file} is cut off; download it again")
    return tensors


def _tensor(file: Path, base: int, name: str, entry: dict[str, Any]) -> FileTensor:
    start, stop = entry["data_offsets"]
    tensor = file_tensor(file, base + start, ir.DataType[_TYPES[entry["dtype"]]], entry["shape"], name)
    if start < 0 or stop - start != tensor.nbytes:
        raise ValueError
    return tensor


def checkpoint_views(files: Iterable[Path]) -> dict[str, View]:
    """Returns each tensor of a checkpoint as transformers' models take it, so with MXFP4 decoded."""
    tensors = {name: tensor for file in files for name, tensor in tensors_in(file).items()}
    views = {name: View.of(tensor) for name, tensor in tensors.items()}
    for name, codes in tensors.items():
        stem = name.removesuffix("_blocks")
        if stem != name and f"{stem}_scales" in tensors:
            del views[name], views[f"{stem}_scales"]
            views[stem] = View.of(_Mxfp4(codes, tensors[f"{stem}_scales"])).transposed((0, 2, 1))
    return views


class _Mxfp4(Computed):
    """[experts, rows, blocks, 16] bytes of codes and their scales, as the bfloat16 numbers that they are exactly."""

    def __init__(self, codes: FileTensor, scales: FileTensor) -> None:
        if len(codes.shape) != 4 or codes.shape.numpy() != (*scales.shape.numpy(), _BLOCK // 2):
            raise InputError(f"the tensors '{codes.name}' and '{scales.name}' do not fit each other as MXFP4")
        experts, rows, blocks = scales.shape.numpy()
        super().__init__(ir.DataType.BFLOAT16, (experts, rows, blocks * _BLOCK), codes.name)
        self._codes, self._scales = codes, scales

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mxfp4, (self._codes, self._scales)

    def read_into(self, out: np.ndarray, first: int) -> None:
        start, stop = first // _BLOCK, math.ceil((first + len(out)) / _BLOCK)
        codes = read_bytes(self._codes, start * _BLOCK // 2, (stop - start) * _BLOCK // 2)
        scales = read_bytes(self._scales, start, stop - start)
        pairs = _mxfp4_pairs()[scales[:, None], codes.reshape(len(scales), -1)]
        out[:] = pairs.view(out.dtype).ravel()[first % _BLOCK :][: len(out)]


@functools.cache
def _mxfp4_pairs() -> np.ndarray:
    """Returns the two bfloat16 numbers of each byte of codes under each scale, as one 32-bit word."""
    byte = np.arange(256, dtype=np.uint8)
    numbers = np.stack([byte & 15, byte >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(numbers, byte[:, None, None].astype(np.int32) - 127)
    return scaled.astype(ml_dtypes.bfloat16).view(np.uint32)[..., 0]


class Blank(Computed):
    """Stands for a tensor that is not downloaded yet. Its numbers are drawn, and depend on its name and their place."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Blank, (self.dtype, self.shape.numpy(), self.name)

    def read_into(self, out: np.ndarray, first: int) -> None:
        if not self.dtype.is_floating_point():
            out[:] = 1
            return
        # Philox jumps to any place, and gives four numbers a step.
        bits = np.random.Philox(zlib.crc32((self.name or "").encode())).advance(first // 4)
        out[:] = (np.random.Generator(bits).random(first % 4 + len(out))[first % 4 :] - 0.5) / 16


def blank_view(name: str, dtype: ir.DataType, shape: Sequence[int]) -> View:
    return View.of(Blank(dtype, shape, name))


def patterns_for(names: Iterable[str], others: Iterable[str]) -> list[str]:
    """Sums names up in a few globs that match none of the others. Layers that differ only in number share one."""

    def scopes(name: str) -> list[str]:
        return list(itertools.accumulate(name.split("."), "{}.{}".format))

    taken = {scope for name in others for scope in scopes(name)}
    taken |= {_NUMBER.sub("*", scope) for scope in taken}
    patterns = []
    for name in names:
        scope = next(each for each in scopes(name) if each not in taken)
        if _NUMBER.sub("*", scope) not in taken:
            scope = _NUMBER.sub("*", scope)
        patterns.append(scope if scope.count(".") == name.count(".") else f"{scope}.*")
    return list(dict.fromkeys(patterns))
