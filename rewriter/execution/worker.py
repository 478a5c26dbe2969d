"""The child process. Run as a script, so that it imports nothing of ours."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnxruntime

_SPILLED_FROM = 64 << 10  # bytes
_BFLOAT16 = 16  # ONNX's number for the type, which NumPy lacks


class _PathAsBytes:
    """ONNX Runtime refuses a text path that is not UTF-8, and takes plain bytes for the model itself."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __fspath__(self) -> bytes:
        return os.fsencode(self._path)


class Worker:
    def __init__(self) -> None:
        self._session: Any = None
        self._device = "cpu"
        self._carried: dict[str, Any] = {}
        self._has_gpu_libraries = False

    def open(
        self,
        model: bytes | str,
        provider: str,
        plugin: str | None,
        settings: dict[str, str],
        device: str,
        data_folder: str,
        optimize: bool,
        prepack: bool,
        entries: dict[str, str],
    ) -> tuple[list[str], list[str]]:
        """Load a model, and say which operators the provider took and which it left."""
        self.close()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        for name, value in ({"session.intra_op.allow_spinning": "0"} | entries).items():
            options.add_session_config_entry(name, value)
        if data_folder:
            folder = os.fsencode(data_folder)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        if not prepack:
            options.add_session_config_entry("session.disable_prepacking", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if device != "cpu" and not self._has_gpu_libraries and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()
            self._has_gpu_libraries = True
        source = model if isinstance(model, bytes) else _PathAsBytes(model)
        built_in = [(provider, settings)]
        if plugin:
            options.add_provider_for_devices([_plugin_device(plugin, provider)], settings)
            built_in = []
        session = onnxruntime.InferenceSession(source, options, built_in, enable_fallback=False)
        if provider not in session.get_providers():
            raise RuntimeError(f"{provider} did not load")
        self._session, self._device = session, device
        placed: tuple[list[str], list[str]] = [], []
        for part in session.get_provider_graph_assignment_info():
            placed[part.ep_name != provider].extend(node.op_type for node in part.get_nodes())
        return placed

    def run(
        self,
        feeds: Mapping[str, np.ndarray],
        in_place: Mapping[str, str],
        wanted: list[str] | None,
        carry: Mapping[str, str],
    ) -> dict[str, np.ndarray]:
        """Both mappings go from outputs to inputs: `in_place` share a buffer, `carry` stay for the next run."""
        return self._execute(feeds, in_place, wanted or self._tensor_outputs(), carry)[0]

    def timed(
        self, steps: list[Mapping[str, np.ndarray]], in_place: Mapping[str, str], carry: Mapping[str, str]
    ) -> list[float]:
        left = [name for name in self._tensor_outputs() if name not in carry]
        seconds = [self._execute(feeds, in_place, left, carry, fetch=False)[1] for feeds in steps]
        self._carried = {}
        return seconds

    def peak_memory(self) -> int:
        if sys.platform == "linux":  # its ru_maxrss starts from the parent's
            return 1024 * int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0])
        memory = importlib.import_module("psutil").Process().memory_info()
        return getattr(memory, "peak_wset", memory.rss)

    def _tensor_outputs(self) -> list[str]:
        return [output.name for output in self._session.get_outputs() if output.type.startswith("tensor")]

    def _execute(
        self,
        feeds: Mapping[str, np.ndarray],
        in_place: Mapping[str, str],
        wanted: list[str],
        carry: Mapping[str, str],
        fetch: bool = True,
    ) -> tuple[dict[str, np.ndarray], float]:
        """The outputs if they are to be fetched, and the seconds that they took."""
        binding, arrays = self._session.io_binding(), [np.array(array, order="C") for array in feeds.values()]
        values = {name: value for name, value in self._carried.items() if name in carry.values()}
        for name, array in zip(feeds, arrays, strict=True):
            if array.dtype == ml_dtypes.bfloat16:
                values[name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
            else:
                device = self._device if name in in_place.values() else "cpu"
                values[name] = onnxruntime.OrtValue.ortvalue_from_numpy(array, device, 0)
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for name in (names := [*wanted, *carry]):
            if name in in_place and values[in_place[name]].device_name() == self._device:
                binding.bind_ortvalue_output(name, values[in_place[name]])
            else:
                binding.bind_output(name, "cpu" if fetch and name not in carry else self._device)
        started = time.perf_counter()
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        seconds = time.perf_counter() - started
        results = dict(zip(names, binding.get_outputs(), strict=True))
        self._carried = {past: values[past] if name in in_place else results[name] for name, past in carry.items()}
        return {name: _to_numpy(results[name]) for name in wanted if fetch}, seconds

    def run_spilling(
        self, feeds: Mapping[str, Any], types: Mapping[str, np.dtype], in_place: Mapping[str, str], folder: str
    ) -> dict[str, Any]:
        """An array in a file is given as its path, type and shape."""
        arrays = {name: np.fromfile(*x[:2]).reshape(x[2]) if isinstance(x, tuple) else x for name, x in feeds.items()}
        cast = {name: np.asarray(array).astype(types[name], copy=False) for name, array in arrays.items()}
        return {name: _spilled(array, folder) for name, array in self.run(cast, in_place, None, {}).items()}

    def close(self) -> None:
        self._session, self._carried = None, {}


def _spilled(array: np.ndarray, folder: str) -> Any:
    if array.nbytes < _SPILLED_FROM or array.dtype.hasobject:
        return array
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        file.write(array.reshape(-1).view(np.uint8).data)
    return file.name, array.dtype, array.shape


def _plugin_device(plugin: str, provider: str) -> Any:
    _register(plugin)
    for device in onnxruntime.get_ep_devices():
        if device.ep_name == provider:
            return device
    raise RuntimeError("it finds no device")


@functools.cache
def _register(plugin: str) -> None:
    onnxruntime.register_execution_provider_library(plugin, importlib.import_module(plugin).get_library_path())


def _to_numpy(value: Any) -> np.ndarray:
    if value.element_type() != _BFLOAT16:
        return np.array(value.numpy())
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent stops us
    if sys.platform != "win32":
        signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # or Ctrl-\ would leave a core file with the model in it
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    worker = Worker()
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply: tuple[bool, Any] = True, getattr(worker, method)(*arguments)
            except OSError as error:  # of our own files, such as a full disk
                reply = False, error
            except Exception as error:
                reply = False, str(error)
            pickle.dump(reply, replies, protocol=5)
            replies.flush()


if __name__ == "__main__":
    main()
