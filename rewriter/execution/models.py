"""Opens an in-memory model in the runtime without copying the weights that are in files."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnx_qmoe.execution.client import Placement, Runtime, RuntimeFailure
from onnx_qmoe.execution.locations import is_mappable, out_of_reach, shared_folder
from onnx_qmoe.io.datafile import DataFile
from onnx_qmoe.io.load import serialize
from onnx_qmoe.io.tensors import FileTensor, all_nodes, replace_tensors, tensors_of
from onnx_qmoe.rules.graph.nodes import attribute, graphs_of
from onnx_qmoe.targets.target import Provider

_NEWEST_IR_VERSION = 11  # later ones add only types; a runtime refuses versions newer than itself
FLOAT, BFLOAT16 = ir.DataType.FLOAT, ir.DataType.BFLOAT16


def open_model(
    runtime: Runtime, model: ir.Model, provider: Provider, scratch: Path, entries: Mapping[str, str] | None = None
) -> Placement:
    """Moves the model's large in-memory tensors to a file in `scratch`."""
    handle, name = tempfile.mkstemp(".data", dir=scratch)
    os.close(handle)
    spill = DataFile(Path(name).resolve())
    replace_tensors(model, lambda t: t if is_mappable(t) else spill.place(t))
    strays = out_of_reach({tensor.file for tensor in tensors_of(model) if isinstance(tensor, FileTensor)}, spill.path)
    replace_tensors(model, lambda t: spill.place(t) if isinstance(t, FileTensor) and t.file in strays else t)
    spill.create()
    for copy in spill.copies:
        copy.run()
    # The runtime wants all data below one folder, so the files are named from the folder that they share.
    files = {tensor.file for tensor in tensors_of(model) if isinstance(tensor, FileTensor)}
    root = shared_folder(files or [spill.path])
    located = functools.cache(lambda file: file.relative_to(root).as_posix())
    replace_tensors(
        model, lambda t: FileTensor(t.file, t.offset or 0, t, located(t.file)) if isinstance(t, FileTensor) else t
    )
    proto = serialize(model)
    proto.ir_version = min(proto.ir_version, _NEWEST_IR_VERSION)
    return runtime.open(proto.SerializeToString(), provider, root, entries=entries)


def has_bfloat16(model: ir.Model) -> bool:
    types = {value.dtype for value in model.graph.inputs} | {tensor.dtype for tensor in tensors_of(model)}
    return BFLOAT16 in types or any(attribute(n, "to") == BFLOAT16 for n in all_nodes(model))


def in_float32(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.LazyTensor(lambda: ir.Tensor(tensor.numpy().astype(np.float32)), FLOAT, ir.Shape(tensor.shape.numpy()))


def widen_bfloat16(model: ir.Model) -> bool:
    """bfloat16 becomes float32 throughout, for a provider that has hardly any kernels for it."""
    changed = False

    replace_tensors(model, lambda tensor: in_float32(tensor) if tensor.dtype == BFLOAT16 else tensor)
    values = [value for graph in graphs_of(model.graph) for value in (*graph.inputs, *graph.initializers.values())]
    for node in all_nodes(model):
        values += node.outputs
        for name in ("to", "dtype", "output_dtype"):
            if attribute(node, name) == BFLOAT16:
                node.attributes[name], changed = ir.AttrInt64(name, int(FLOAT)), True
    for value in values:
        if value.dtype == BFLOAT16:
            value.dtype, changed = FLOAT, True
    return changed


def why_unusable(runtime: Runtime, provider: Provider) -> str | None:
    """None if the provider runs here. ONNX Runtime lists one as available even where it cannot."""
    if reason := provider.why_absent():
        return reason
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "trial", [x], [y])
    try:
        trial = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
        runtime.open(trial.SerializeToString(), provider)
        runtime.run({"x": np.ones(1, np.float32)})
    except RuntimeFailure as failure:
        return _clashing_runtimes() or f"its provider does not start ({failure}); {provider.installation}"
    return None


def _clashing_runtimes() -> str | None:
    """onnxruntime-genai pulls in plain onnxruntime, which overwrites onnxruntime-gpu's files."""
    try:
        metadata.version("onnxruntime"), metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        return None
    return (
        "onnxruntime and onnxruntime-gpu are both installed and overwrite each other; run "
        "`pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"
    )
