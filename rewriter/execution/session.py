"""The calls into ONNX Runtime. Only a `Runtime`'s child process imports this."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import psutil

from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.spilled import Held, Spilled, borrowed
from onnx_qmoe.text import first_line

try:
    import onnxruntime
except ImportError as error:
    raise UsageError(
        f"ONNX Runtime does not import ({first_line(error)}); install onnxruntime-gpu>=1.32 again"
    ) from None

_SPILLED_FROM = 64 << 10  # bytes
_RUNS_AT_ONCE = 4  # half of a short run on a GPU is reading and writing its files
_BFLOAT16 = 16  # ONNX's number for the type, which NumPy lacks
_HOST = "cpu"  # ONNX Runtime's name for main memory


class _PathAsBytes:
    """ONNX Runtime refuses a text path that is not UTF-8, and takes plain bytes for the model itself."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __fspath__(self) -> bytes:
        return os.fsencode(self._path)


class _Session:
    """`in_place` and `carry` both go from outputs to inputs: those share a buffer, and these stay for the next run."""

    def __init__(self) -> None:
        self._session: Any = None
        self._device = _HOST
        self._carried: dict[str, Any] = {}

    def open(
        self,
        model: bytes | Path,
        provider: str,
        plugin: str | None,
        provider_options: dict[str, str],
        device: str,
        optimize: bool,
        memory_pattern: bool,
        threads: int,
        config: Mapping[str, str | bytes],
    ) -> tuple[list[str], list[str]]:
        """Loads a model, and returns the operators that the provider took and those that it left."""
        self.close()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.enable_mem_pattern = memory_pattern
        options.intra_op_num_threads = threads
        for name, value in {"session.record_ep_graph_assignment_info": "1", **config}.items():
            options.add_session_config_entry(name, value)
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if device != _HOST:
            _load_gpu_libraries()
        built_in = [(provider, provider_options)]
        if plugin:
            options.add_provider_for_devices([_plugin_device(plugin, provider)], provider_options)
            built_in = []
        source = model if isinstance(model, bytes) else _PathAsBytes(model)
        session = onnxruntime.InferenceSession(source, options, built_in, enable_fallback=False)
        if provider not in session.get_providers():
            raise RuntimeError(f"{provider} did not load")
        self._session, self._device = session, device
        parts = session.get_provider_graph_assignment_info()
        taken = [node.op_type for part in parts if part.ep_name == provider for node in part.get_nodes()]
        fallen = [node.op_type for part in parts if part.ep_name != provider for node in part.get_nodes()]
        return taken, fallen

    def close(self) -> None:
        self._session, self._carried = None, {}

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        in_place: Mapping[str, str],
        wanted: Sequence[str],
        carry: Mapping[str, str],
    ) -> dict[str, np.ndarray]:
        wanted = wanted or self._tensor_outputs()
        results, _ = self._execute(feeds, dict.fromkeys(wanted, _HOST), in_place, carry)
        return {name: np.array(_view(results[name])) for name in wanted}

    def run_spilling(
        self,
        wave: Sequence[Mapping[str, Held]],
        types: Mapping[str, np.dtype],
        in_place: Mapping[str, str],
        folder: Path,
    ) -> list[dict[str, Held]]:
        outputs, turn = dict.fromkeys(self._tensor_outputs(), _HOST), threading.Lock()

        def run(feeds: Mapping[str, Held]) -> dict[str, Held]:
            arrays = {name: borrowed(array).astype(types[name], copy=False) for name, array in feeds.items()}
            with turn:  # on CUDA, runs that overlap take twice as long
                results, _ = self._execute(arrays, outputs, in_place, {})
            return {name: _held(_view(value), folder) for name, value in results.items()}

        if len(wave) == 1:
            return [run(wave[0])]
        with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
            return list(pool.map(run, wave))

    def timed(
        self, steps: Sequence[Mapping[str, np.ndarray]], in_place: Mapping[str, str], carry: Mapping[str, str]
    ) -> list[float]:
        outputs = dict.fromkeys(self._tensor_outputs(), self._device)
        seconds = [self._execute(feeds, outputs, in_place, carry)[1] for feeds in steps]
        self._carried = {}
        return seconds

    def peak_memory(self) -> int:
        if sys.platform == "linux":  # its ru_maxrss starts from the parent's
            return 1024 * int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0])
        memory = psutil.Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)

    def _tensor_outputs(self) -> list[str]:
        return [output.name for output in self._session.get_outputs() if output.type.startswith("tensor")]

    def _execute(
        self,
        feeds: Mapping[str, np.ndarray],
        outputs: Mapping[str, str],
        in_place: Mapping[str, str],
        carry: Mapping[str, str],
    ) -> tuple[dict[str, Any], float]:
        """Returns the `outputs`, each on the device that is named for it, and the seconds that they took."""
        inputs = {name: value for name, value in self._carried.items() if name in carry.values()}
        for name, array in feeds.items():
            if name in in_place.values():  # it is written to, and another input may be the same array
                inputs[name] = _to_ort_value(np.array(array, order="C"), self._device)
            else:
                inputs[name] = _to_ort_value(np.require(array, requirements=["C", "ALIGNED", "WRITEABLE"]), _HOST)
        binding = self._session.io_binding()
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        devices = {**outputs, **dict.fromkeys(carry, self._device)}
        shared = {}
        for name, device in devices.items():
            if name in in_place and inputs[in_place[name]].device_name() == self._device:
                shared[name] = inputs[in_place[name]]
                binding.bind_ortvalue_output(name, shared[name])
            else:
                binding.bind_output(name, device)
        started = time.perf_counter()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        seconds = time.perf_counter() - started
        results = dict(zip(devices, binding.get_outputs(), strict=True))
        results |= shared  # only these values keep the borrowed arrays alive
        self._carried = {past: results[present] for present, past in carry.items()}
        return results, seconds


_session = _Session()


def call(method: str, *arguments: Any) -> Any:
    return getattr(_session, method)(*arguments)


def _held(array: np.ndarray, folder: Path) -> Held:
    if array.nbytes < _SPILLED_FROM or array.dtype.hasobject:
        return np.array(array)
    return Spilled(array, folder)


@functools.cache
def _load_gpu_libraries() -> None:
    if hasattr(onnxruntime, "preload_dlls"):
        onnxruntime.preload_dlls()


@functools.cache
def _register(plugin: str) -> None:
    onnxruntime.register_execution_provider_library(plugin, importlib.import_module(plugin).get_library_path())


def _plugin_device(plugin: str, provider: str) -> Any:
    _register(plugin)
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == provider:
            return device
    raise RuntimeError("it finds no device")


def _to_ort_value(array: np.ndarray, device: str) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array, device, 0)


def _view(value: Any) -> np.ndarray:
    """Returns an array that is valid only while the value lives."""
    if value.element_type() != _BFLOAT16:
        return value.numpy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())
