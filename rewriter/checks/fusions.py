"""Fuses the norms of a user's float model, and runs each fused node against the nodes that it replaces."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.copying import ModelCopy
from onnx_qmoe.errors import ValidationError
from onnx_qmoe.execution.metrics import token_errors
from onnx_qmoe.execution.runtime import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.io.load import serialize
from onnx_qmoe.io.tensors import replace_tensors
from onnx_qmoe.ops.fusing import fuse_norms, has_norms_to_fuse, is_fused
from onnx_qmoe.ops.qmoe.fallbacks import widen_bfloat16
from onnx_qmoe.ops.site import ROUNDING
from onnx_qmoe.rules.graph.nodes import operands
from onnx_qmoe.rules.graph.shapes import dims, dtype_of
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.targets import plain_target

_SCALES = (1e-3, 1, 30)  # of the tokens that are tried; the epsilon shows in the first


def fuse_and_check(model: ir.Model, runtime: Runtime) -> None:
    """Changes the model, whose inputs and outputs stay. Raises if a fused node computes something else."""
    if not has_norms_to_fuse(model):
        return
    original = ModelCopy(model, {}).model
    fuse_norms(model)
    before = ir.convenience.create_value_mapping(original.graph)
    with remembering():
        for node in filter(is_fused, model.graph):
            inputs = list(dict.fromkeys(operands(node)[:-1]))
            outputs = [value for value in node.outputs if value.name]
            old = [[before[value.name or ""] for value in values] for values in (inputs, outputs)]
            _compare(node, _region(original, *old), _region(model, inputs, outputs), runtime)


def _region(model: ir.Model, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
    graph = ir.convenience.extract(model.graph, inputs, outputs)
    for copy, value in zip(graph.inputs, inputs, strict=True):
        shape = dims(value) or ()
        copy.type = ir.TensorType(dtype_of(value) or ir.DataType.FLOAT)
        copy.shape = ir.Shape([len(_SCALES), *(size or 1 for size in shape[1:])])
    for node in graph:
        for value in node.outputs:
            value.shape = None
    region = ir.Model(graph, ir_version=min(model.ir_version, 10))
    replace_tensors(region, lambda tensor: ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name))
    return region


def _compare(node: ir.Node, old: ir.Model, new: ir.Model, runtime: Runtime) -> None:
    limit = 3 * ROUNDING[new.graph.inputs[0].dtype or ir.DataType.FLOAT]
    for region in (old, new):
        widen_bfloat16(region)
    feeds = _drawn(new)
    try:
        expected, got = (_run(region, feeds, runtime) for region in (old, new))
    except RuntimeFailure as failure:
        raise ValidationError(f"the norm that gives '{node.outputs[0].name}' cannot be checked: {failure}") from None
    for name, wanted in expected.items():
        if np.isfinite(wanted).all() and not token_errors(got[name], wanted).max() <= limit:
            raise ValidationError(f"the fused norm gives another '{name}' than the nodes that it replaces")


def _drawn(region: ir.Model) -> Feeds:
    random, feeds = np.random.default_rng(0), {}
    for value in region.graph.inputs:
        assert value.shape is not None and value.dtype is not None
        numbers = random.standard_normal(value.shape.numpy()).T * _SCALES
        feeds[value.name or ""] = numbers.T.astype(value.dtype.numpy())
    return feeds


def _run(region: ir.Model, feeds: Feeds, runtime: Runtime) -> Feeds:
    runtime.open(serialize(region).SerializeToString(), plain_target().providers[0], optimize=False)
    return runtime.run(feeds)
