"""A checkpoint's tensors by their names, all still on the disk."""

from __future__ import annotations

import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.exporting.quantized.parts import Announced
from onnx_qmoe.io.codes import Codes
from onnx_qmoe.io.lazy import Dequantized
from onnx_qmoe.io.load import other_format
from onnx_qmoe.io.tensors import Computed, FileTensor, file_tensor
from onnx_qmoe.rules.graph.views import View, Weight, filled

_TYPES = {
    **{"F64": "DOUBLE", "F32": "FLOAT", "F16": "FLOAT16", "BF16": "BFLOAT16", "BOOL": "BOOL"},
    **{"F8_E4M3": "FLOAT8E4M3FN", "F8_E5M2": "FLOAT8E5M2", "F8_E8M0": "FLOAT8E8M0"},
    **{f"I{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
}
_LARGEST_HEADER = 100 << 20
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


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
    if entry["dtype"] == "F4":  # its shape counts codes, of which a byte has two
        entry = entry | {"dtype": "U8", "shape": [*entry["shape"][:-1], entry["shape"][-1] // 2]}
    tensor = file_tensor(file, base + start, ir.DataType[_TYPES[entry["dtype"]]], entry["shape"], name)
    if start < 0 or stop - start != tensor.nbytes:
        raise ValueError
    return tensor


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


def blank_codes(name: str, shape: Sequence[int], grid: Announced) -> View:
    """Stands for quantized matrices. Their tiles are square, since either side may turn out to be K."""
    blocks = [1] * (len(shape) - 2) + [grid.block or size for size in shape[-2:]]
    counts = [-(-size // block) for size, block in zip(shape, blocks, strict=True)]
    codes = Codes(Blank(ir.DataType.UINT8, [math.prod(shape)], name), grid.coding, shape)
    scales = View.of(Blank(ir.DataType.FLOAT, counts, name)).spread(shape, blocks)
    zero = None
    if grid.has_zero_points:
        zero = filled(1, "int8", tuple(shape))
    return View.of(Dequantized(Weight(View.of(codes), zero, (scales,)), name))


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
