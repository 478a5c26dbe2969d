"""Runs one QMoE node alone, on tokens that reach every expert."""

from __future__ import annotations

import copy
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import MICROSOFT
from onnx_qmoe.numerics.reference import top_k_softmax
from onnx_qmoe.ops.qmoe.node import QmoeNode
from onnx_qmoe.ops.qmoe.stand_ins import adapt
from onnx_qmoe.ops.site import QuantizedNode
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.nodes import attribute
from onnx_qmoe.runtime.client import Runtime
from onnx_qmoe.runtime.models import open_model
from onnx_qmoe.targets.target import Provider

_FEWEST_TOKENS = 16  # a provider may change kernels above 8 rows


def noise_floor(found: QuantizedNode) -> float:
    """The size of a row below which float16 has no relative precision left."""
    return math.sqrt(found.projections[-1].shape[0]) * 2.0**-14 * (found.dtype == ir.DataType.FLOAT16)


class KernelProbe(NamedTuple):
    x: np.ndarray
    logits: np.ndarray
    mixing: np.ndarray
    outputs: dict[Provider, np.ndarray]

    @classmethod
    def covering(cls, found: QmoeNode) -> KernelProbe:
        random, experts, k = np.random.default_rng(0), found.experts, min(max(found.k, 1), found.experts)
        tokens = max(_FEWEST_TOKENS, -(-2 * experts // k))
        chosen = np.arange(tokens * k).reshape(tokens, k) % experts
        logits = random.uniform(-3, -2, (tokens, experts))
        np.put_along_axis(logits, chosen, random.uniform(0, 1, chosen.shape), axis=1)
        with np.errstate(all="ignore"):  # sized so that the activation sees values around 2
            gain = np.linalg.norm(found.projections[0].affine(0).matrix.astype(np.float64), axis=1).max()
        x = random.standard_normal((tokens, found.projections[0].shape[1])) * (2 / gain if 1e-30 < gain < 1e30 else 1)
        if found.dtype == ir.DataType.FLOAT16:
            x = x.clip(-6e4, 6e4)
        rows, scores = (array.astype(found.dtype.numpy()).astype(np.float32) for array in (x, logits))
        return cls(rows, scores, top_k_softmax(scores, k, bool(attribute(found.node, "normalize_routing_weights"))), {})


def _alone(found: QmoeNode) -> ir.Model:
    x, logits, y = (ir.Value(name=name, type=ir.TensorType(found.dtype)) for name in ("x", "logits", "y"))
    constants = [
        ir.Value(name=f"input{index}", const_value=copy.copy(tensor))
        if value is not None and (tensor := stored(value)) is not None
        else None
        for index, value in enumerate(found.node.inputs[2:])
    ]
    node = ir.Node(MICROSOFT, "QMoE", [x, logits, *constants], list(found.node.attributes.values()), outputs=[y])
    initializers = [value for value in constants if value is not None]
    graph = ir.Graph(
        [x, logits], [y], nodes=[node], initializers=initializers, opset_imports={"": 21, MICROSOFT: 1}, name="node"
    )
    return ir.Model(graph, ir_version=10)


def run_alone(found: QmoeNode, probe: KernelProbe, provider: Provider, runtime: Runtime, scratch: Path) -> np.ndarray:
    """The outputs for all the probe's tokens at once, and then for the first alone, as in decoding."""
    model = _alone(found)
    adapt(model, provider)
    open_model(runtime, model, provider, scratch)
    dtype = (model.graph.inputs[0].dtype or found.dtype).numpy()
    runs = (
        {"x": probe.x[rows].astype(dtype), "logits": probe.logits[rows].astype(dtype)}
        for rows in (slice(None), slice(1))
    )
    return np.concatenate([runtime.run(feeds)["y"].astype(np.float32) for feeds in runs])
