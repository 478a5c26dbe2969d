"""Chooses where to quantize."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
import sys

from onnx_qmoe.cupy_kernels.cpu.decoder import NumpyDecoder
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.cupy_kernels.cuda.driver import Driver, find_driver, start_context
from onnx_qmoe.cupy_kernels.scheme import Decoder, Encoder
from onnx_qmoe.errors import UsageError
from onnx_qmoe.machine import thread_count
from onnx_qmoe.report.records import Report
from onnx_qmoe.text import first_line

_MOST_GPU_THREADS = 8
_OUT_OF_MEMORY = 2  # CUDA's status


@dataclasses.dataclass(frozen=True)
class Device:
    """Where weights are quantized and decoded: on one GPU, or on the CPU if `gpu` is None."""

    gpu: int | None
    description: str
    note: str | None = None  # why a GPU that is there was not taken
    memory_budget: int = sys.maxsize  # the host memory that its threads may use

    @property
    def threads(self) -> int:
        if self.gpu is None:
            return thread_count()
        return min(max(thread_count(), 2), _MOST_GPU_THREADS)

    def describe_in(self, report: Report) -> None:
        report.device = self.description
        if self.note:
            report.notes.append(self.note)

    def encoder(self) -> Encoder:
        if self.gpu is None:
            return NumpyEncoder()
        from onnx_qmoe.cupy_kernels.cuda.launch import CudaEncoder

        return CudaEncoder(self.gpu)

    def decoder(self) -> Decoder:
        if self.gpu is None:
            return NumpyDecoder()
        from onnx_qmoe.cupy_kernels.cuda.decoder import CudaDecoder

        return CudaDecoder(self.gpu)


def _cpu(note: str | None = None) -> Device:
    return Device(None, f"cpu (NumPy, {thread_count()} threads)", note)


def _gpu(index: int, driver: Driver) -> Device:
    return Device(index, f"cuda:{index} ({driver.gpus[index]}, CuPy)")


def gpu_asked_for(request: str) -> int | None:
    """Parse `--device` into a GPU's number, or None for `auto` and `cpu`."""
    found = re.fullmatch(r"auto|cpu|(cuda)(?::(\d{1,4}))?", request)
    if not found:
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, not '{request}'")
    if not found[1]:
        return None
    return int(found[2] or 0)


def start_gpu(request: str) -> None:
    """Do the slow part of `choose_device` that needs neither CuPy's import nor the interpreter's lock."""
    if request != "cpu" and importlib.util.find_spec("cupy") and find_driver():
        start_context(gpu_asked_for(request) or 0)


def choose_device(request: str) -> Device:
    """Resolve `--device`. `auto` takes the first GPU if CuPy can use it, and a named GPU must be usable."""
    index = gpu_asked_for(request)
    if request == "cpu":
        return _cpu()
    if index is None:
        return _first_gpu_or_cpu()
    driver = find_driver()
    if driver is None:
        raise UsageError(f"--device {request}: this machine has no usable NVIDIA GPU; use --device cpu")
    if index >= len(driver.gpus):
        raise UsageError(f"--device {request}: the GPUs here are cuda:0 to cuda:{len(driver.gpus) - 1}")
    problem = _cupy_problem(index, driver)
    if problem:
        raise UsageError(f"--device {request}: {problem}")
    return _gpu(index, driver)


def _first_gpu_or_cpu() -> Device:
    driver = find_driver()
    if driver is None:
        return _cpu()
    problem = _cupy_problem(0, driver)
    if problem:
        return _cpu(f"quantizing on the CPU, since {problem}")
    return _gpu(0, driver)


def _cupy_problem(index: int, driver: Driver) -> str | None:
    """Say why CuPy cannot use this GPU and what to do about it, or return None if it can."""
    major = 12 if driver.cuda_major <= 12 or index in driver.old_gpus else 13
    install = f'install onnx-qmoe\'s cuda{major} extra, or `pip install "cupy-cuda{major}x[ctk]"`'
    if importlib.util.find_spec("cupy") is None:
        return f"this machine has a GPU but no CuPy: {install}"
    try:
        import cupy

        nvrtc_major = cupy.cuda.nvrtc.getVersion()[0]
        if nvrtc_major > 12 and index in driver.old_gpus:
            return f"CUDA {nvrtc_major} cannot compile for a {driver.gpus[index]}: uninstall its CuPy, then {install}"
        with cupy.cuda.Device(index):
            cupy.cuda.runtime.free(0)  # makes the context
    except Exception as error:
        failure = f"CuPy cannot use the GPU ({first_line(error, 120)})"
        if getattr(error, "status", None) == _OUT_OF_MEMORY:
            return f"{failure}: free some of its memory"
        return f"{failure}: {install}"
    return None
