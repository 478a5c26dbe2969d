"""Runs one QMoE node alone, on tokens that reach every expert."""

from __future__ import annotations

import copy
import dataclasses
import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.diagnosis import first_rows
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import MICROSOFT
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.execution.segments import Executor, Run
from onnx_qmoe.numerics.reference import top_k_softmax
from onnx_qmoe.ops.qmoe.emit import INPUTS, format_attributes
from onnx_qmoe.ops.qmoe.fallbacks import adapt, in_float32
from onnx_qmoe.ops.qmoe.node import QmoeNode, read_qmoe
from onnx_qmoe.ops.qmoe.site import declared_shape
from onnx_qmoe.ops.site import QuantizedNode
from onnx_qmoe.rules.graph.constants import stored, stored_before_cast
from onnx_qmoe.rules.graph.nodes import attribute
from onnx_qmoe.targets.formats import Format
from onnx_qmoe.targets.target import Provider

_TRIAL_SIZE = 128
_FEWEST_TOKENS = 16  # a provider may change kernels above 8 rows


def noise_floor(found: QuantizedNode) -> float:
    """The size of a row below which float16 has no relative precision left."""
    return math.sqrt(found.projections[-1].shape[0]) * 2.0**-14 * (found.dtype == ir.DataType.FLOAT16)


@dataclasses.dataclass
class KernelProbe:
    x: np.ndarray
    logits: np.ndarray
    mixing: np.ndarray
    outputs: dict[Provider, np.ndarray] = dataclasses.field(default_factory=dict)
    failure: str | None = None

    @classmethod
    def covering(cls, found: QmoeNode) -> KernelProbe:
        random, experts, k = np.random.default_rng(0), found.experts, min(max(found.k, 1), found.experts)
        tokens = max(_FEWEST_TOKENS, -(-2 * experts // k))
        chosen = np.arange(tokens * k).reshape(tokens, k) % experts
        logits = random.uniform(-3, -2, (tokens, experts))
        np.put_along_axis(logits, chosen, random.uniform(0, 1, chosen.shape), axis=1)
        with np.errstate(all="ignore"):  # sized so that the activation sees values around 2
            gain = np.linalg.norm(first_rows(found.projections[0], 0, 1)[0].astype(np.float64), axis=1).max()
        x = random.standard_normal((tokens, found.projections[0].shape[1])) * (2 / gain if 1e-30 < gain < 1e30 else 1)
        if found.dtype == ir.DataType.FLOAT16:
            x = x.clip(-6e4, 6e4)
        rows, scores = (array.astype(found.dtype.numpy()).astype(np.float32) for array in (x, logits))
        return cls(rows, scores, top_k_softmax(scores, k, bool(attribute(found.node, "normalize_routing_weights"))))


def _own_constant(value: ir.Value, index: int) -> ir.Value | None:
    """As the node gets it."""
    tensor = stored_before_cast(value)
    if tensor is None:
        return None
    return ir.Value(
        name=f"input{index}", const_value=copy.copy(tensor) if stored(value) is tensor else in_float32(tensor)
    )


def _alone(found: QmoeNode) -> ir.Model:
    x, logits, y = (ir.Value(name=name, type=ir.TensorType(found.dtype)) for name in ("x", "logits", "y"))
    constants = [value and _own_constant(value, index) for index, value in enumerate(found.node.inputs[2:])]
    node = ir.Node(MICROSOFT, "QMoE", [x, logits, *constants], list(found.node.attributes.values()), outputs=[y])
    initializers = [value for value in constants if value is not None]
    graph = ir.Graph(
        [x, logits], [y], nodes=[node], initializers=initializers, opset_imports={"": 21, MICROSOFT: 1}, name="node"
    )
    return ir.Model(graph, ir_version=10)


def run_alone(
    found: QmoeNode, probe: KernelProbe, provider: Provider, executor: Executor, runtime: Runtime
) -> np.ndarray:
    """The outputs for all the probe's tokens at once, and then for the first alone, as in decoding."""
    model = _alone(found)
    adapt(model, provider)
    [y] = model.graph.outputs
    runs = [Run({"x": probe.x[rows], "logits": probe.logits[rows]}, [y]) for rows in (slice(None), slice(1))]
    executor.run(model, provider, runs, runtime=runtime)
    return np.concatenate([np.asarray(run.values[y], np.float32) for run in runs])


def why_unsupported(chosen: Format, provider: Provider, executor: Executor) -> str | None:
    """For a format that some builds leave out: asked with a small node that is known to be right."""
    scheme = Scheme(chosen.grid, chosen.bits, None if chosen.codec.has_tiles else chosen.default_block, search=False)
    scheme = dataclasses.replace(scheme, layout=provider.formats[chosen.name].layouts[0])
    packed = NumpyEncoder().quantize([[np.eye(_TRIAL_SIZE, dtype=np.float32)]] * 2, (_TRIAL_SIZE,) * 2, scheme)
    inputs = dict(enumerate(ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT16)) for name in ("x", "logits")))
    for name, array in packed.arrays().items():
        stored = array.view(scheme.codec.code_type) if name == "codes" else array
        tensor = ir.tensor(stored.reshape(declared_shape(name, array.shape, (_TRIAL_SIZE,) * 2, scheme)))
        inputs |= dict.fromkeys(INPUTS[name], ir.Value(name=name, const_value=tensor))
    attributes: dict[str, Any] = format_attributes(chosen, scheme) | {
        "k": 1,
        "normalize_routing_weights": 1,
        "activation_type": "relu",
    }
    found = read_qmoe(ir.node("QMoE", list(map(inputs.get, range(max(inputs) + 1))), attributes, domain=MICROSOFT))
    try:
        run_alone(found, KernelProbe.covering(found), provider, executor, executor.runtime)
    except RuntimeFailure as failure:
        return str(failure)
    return None
