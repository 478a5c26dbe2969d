"""What the NVIDIA driver reports, asked without CuPy so that we can say what to install."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import sys

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # the driver's numbers for these attributes
_TURING = (7, 5)


@dataclasses.dataclass(frozen=True)
class Driver:
    cuda_major: int
    gpus: tuple[str, ...]
    old_gpus: frozenset[int] = frozenset()  # those before Turing, for which CUDA 13 compiles nothing


def _library() -> ctypes.CDLL:
    if sys.platform == "win32":
        return ctypes.CDLL("nvcuda.dll")
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def find_driver() -> Driver | None:
    """Return the driver and its visible GPUs, or None where there is none."""
    try:
        cuda = _library()
    except OSError:
        return None
    count, version = ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    cuda.cuDriverGetVersion(ctypes.byref(version))
    names, old = [], set()
    for index in range(count.value):
        handle, name = ctypes.c_int(), ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(handle), index)
        cuda.cuDeviceGetName(name, len(name), handle)
        names.append(name.value.decode(errors="replace"))
        major, minor = ctypes.c_int(), ctypes.c_int()
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, handle)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, handle)
        if (major.value, minor.value) < _TURING:
            old.add(index)
    return Driver(version.value // 1000, tuple(names), frozenset(old))


def start_context(index: int) -> None:
    """Make the card's primary context, which CuPy then finds ready. CuPy also reports any failure."""
    cuda, handle = _library(), ctypes.c_int()
    if not cuda.cuDeviceGet(ctypes.byref(handle), index):
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), handle)


def free_gpu_memory() -> int:
    """Return the free bytes of the first GPU, which ONNX Runtime takes, or 0 if not even a context fits."""
    cuda, context, free = _library(), ctypes.c_void_p(), ctypes.c_size_t()
    if not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        cuda.cuCtxPushCurrent_v2(context)
        cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(ctypes.c_size_t()))
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    return free.value
