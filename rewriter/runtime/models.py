"""Opens an in-memory model in the runtime without copying the weights that are in files."""

from __future__ import annotations

import functools
import os
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import psutil
from onnx import helper

from onnx_qmoe.cupy_kernels.driver import find_driver
from onnx_qmoe.files.datafile import DataFile
from onnx_qmoe.files.load import serialize
from onnx_qmoe.files.tensors import FileTensor, replace_tensors, tensors_of
from onnx_qmoe.machine import clashing_runtimes
from onnx_qmoe.runtime.client import Runtime, RuntimeFailure

_NEWEST_IR_VERSION = 11  # later ones add only types; a runtime refuses versions newer than itself
_CUDA_MAJOR = 13


def open_model(runtime: Runtime, model: ir.Model, provider: str, scratch: Path) -> dict[str, list[str]]:
    """Moves the model's large in-memory tensors to a file in `scratch`. Says which provider took which operators."""
    handle, name = tempfile.mkstemp(".data", dir=scratch)
    os.close(handle)
    spill = DataFile(Path(name).resolve())
    replace_tensors(model, lambda t: t if isinstance(t, FileTensor) and t.nbytes >= 1024 else spill.place(t))
    spill.create()
    for copy in spill.copies:
        copy.run()
    # The runtime wants all data below one folder, so the files are named from the folder that they share.
    files = {tensor.file for tensor in tensors_of(model) if isinstance(tensor, FileTensor)}
    root = Path(os.path.commonpath([file.parent for file in files] or [scratch]))
    located = functools.cache(lambda file: file.relative_to(root).as_posix())
    replace_tensors(
        model, lambda t: FileTensor(t.file, t.offset or 0, t, located(t.file)) if isinstance(t, FileTensor) else t
    )
    proto = serialize(model)
    proto.ir_version = min(proto.ir_version, _NEWEST_IR_VERSION)
    return runtime.open(proto.SerializeToString(), provider, root)


def why_no_cuda(runtime: Runtime) -> str | None:
    """None if the CUDA provider runs here. It is listed as available even where it cannot."""
    driver = find_driver()
    if driver is None:
        return "this machine has no NVIDIA GPU"
    if driver.cuda_major < _CUDA_MAJOR:
        return f"ONNX Runtime needs a CUDA {_CUDA_MAJOR} driver, and this one is for CUDA {driver.cuda_major}"
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "trial", [x], [y])
    try:
        trial = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
        runtime.open(trial.SerializeToString(), "cuda")
        runtime.run({"x": np.ones(1, np.float32)})
    except RuntimeFailure as failure:
        return (
            clashing_runtimes()
            or f"the CUDA provider does not start ({failure}); the cuda13 extra brings its libraries"
        )
    return None


def free_memory() -> int:
    """What this process can still take, within its container's limit too."""
    free = psutil.virtual_memory().available
    try:
        return min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    except (OSError, ValueError):
        return free
