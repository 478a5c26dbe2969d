"""Runs each QMoE node alone, on tokens that reach every expert."""

from __future__ import annotations

import copy
import dataclasses
import queue
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.pairing import Pair
from onnx_qmoe.checks.validation.weights import first_rows
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.editing.builder import MICROSOFT
from onnx_qmoe.execution.memory import TooLarge
from onnx_qmoe.execution.metrics import row_norms
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.execution.segments import Executor, Run
from onnx_qmoe.numerics.reference import top_k_softmax
from onnx_qmoe.ops.qmoe.emit import INPUTS, format_attributes
from onnx_qmoe.ops.qmoe.fallbacks import adapt, host_has_kernel, in_float32
from onnx_qmoe.ops.qmoe.node import QmoeNode, read_qmoe
from onnx_qmoe.ops.qmoe.site import declared_shape
from onnx_qmoe.progress import Phase
from onnx_qmoe.report.records import Validation
from onnx_qmoe.rules.graph.constants import stored, stored_before_cast
from onnx_qmoe.rules.graph.nodes import attribute
from onnx_qmoe.targets.formats import Format
from onnx_qmoe.targets.target import Provider

_TRIAL_SIZE = 128
_FEWEST_TOKENS = 16  # a provider may change kernels above 8 rows


@dataclasses.dataclass
class KernelProbe:
    """Some tokens for one node, and what each provider made of them."""

    x: np.ndarray
    logits: np.ndarray
    mixing: np.ndarray
    outputs: dict[Provider, np.ndarray] = dataclasses.field(default_factory=dict)
    failure: str | None = None

    @classmethod
    def covering(cls, found: QmoeNode) -> KernelProbe:
        """Draws tokens that reach every expert at least twice."""
        random, experts, k = np.random.default_rng(0), found.experts, min(max(found.k, 1), found.experts)
        tokens = max(_FEWEST_TOKENS, -(-2 * experts // k))
        chosen = np.arange(tokens * k).reshape(tokens, k) % experts
        logits = random.uniform(-3, -2, (tokens, experts))
        np.put_along_axis(logits, chosen, random.uniform(0, 1, chosen.shape), axis=1)
        x = random.standard_normal((tokens, found.projections[0].shape[1]))
        with np.errstate(all="ignore"):
            gain = row_norms(first_rows(found.projections[0], 0, 1)[0]).max()
        if 1e-30 < gain < 1e30:
            x *= 2 / gain  # so that the activation sees values around 2
        if found.dtype == ir.DataType.FLOAT16:
            x = x.clip(-6e4, 6e4)
        rows, scores = (array.astype(found.dtype.numpy()).astype(np.float32) for array in (x, logits))
        return cls(rows, scores, top_k_softmax(scores, k, bool(attribute(found.node, "normalize_routing_weights"))))


def run_kernels(
    layers: Sequence[Pair[QmoeNode]],
    providers: Sequence[Provider],
    lacking: Collection[str],
    executor: Executor,
    result: Validation,
    phase: Phase,
) -> dict[Pair, KernelProbe]:
    """Runs every node on each provider, in as many processes as the executor has started."""
    idle = queue.SimpleQueue[Runtime]()
    for runtime in executor.runtimes:
        idle.put(runtime)

    def run(pair: Pair[QmoeNode]) -> KernelProbe:
        found, runtime = pair.found, idle.get()
        try:
            probe = _probe(found, _with_a_kernel(found, providers, lacking), executor, runtime, result)
        finally:
            idle.put(runtime)
        phase.advance()
        return probe

    pool = ThreadPoolExecutor(len(executor.runtimes))
    try:
        return dict(zip(layers, pool.map(run, layers), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _with_a_kernel(found: QmoeNode, providers: Sequence[Provider], lacking: Collection[str]) -> list[Provider]:
    if found.precision.format.name in lacking:
        return []
    return [provider for provider in providers if provider.needs_device or host_has_kernel(found)]


def _probe(
    found: QmoeNode, providers: Sequence[Provider], executor: Executor, runtime: Runtime, result: Validation
) -> KernelProbe:
    probe = KernelProbe.covering(found)
    for provider in providers:
        try:
            probe.outputs[provider] = run_alone(found, probe, provider, executor, runtime)
        except TooLarge as failure:
            result.skipped.append(f"the QMoE kernel on {provider.label}: {failure}")
        except RuntimeFailure as failure:
            probe.failure = f"it does not run on {provider.name}: {failure}"
            return probe
    if not probe.outputs:
        what: str = found.precision.format.name
        if found.precision.format.in_pypi_builds:
            what += f" with {found.activation}"
        result.stand_ins.append(f"no QMoE kernel has checked {what}: only a float decode of the weights")
    return probe


def _own_constant(value: ir.Value | None, index: int) -> ir.Value | None:
    """Copies a stored input in the type that the node gets it in."""
    if value is None:
        return None
    tensor = stored_before_cast(value)
    if tensor is None:
        return None
    if stored(value) is tensor:
        return ir.Value(name=f"input{index}", const_value=copy.copy(tensor))
    return ir.Value(name=f"input{index}", const_value=in_float32(tensor))


def _alone(found: QmoeNode) -> ir.Model:
    """Makes a model of just this node."""
    x, logits, y = (ir.Value(name=name, type=ir.TensorType(found.dtype)) for name in ("x", "logits", "y"))
    constants = [_own_constant(value, index) for index, value in enumerate(found.node.inputs[2:])]
    node = ir.Node(MICROSOFT, "QMoE", [x, logits, *constants], list(found.node.attributes.values()), outputs=[y])
    initializers = [value for value in constants if value is not None]
    graph = ir.Graph(
        [x, logits], [y], nodes=[node], initializers=initializers, opset_imports={"": 21, MICROSOFT: 1}, name="node"
    )
    return ir.Model(graph, ir_version=10)


def run_alone(
    found: QmoeNode, probe: KernelProbe, provider: Provider, executor: Executor, runtime: Runtime
) -> np.ndarray:
    """Returns the outputs for all the probe's tokens at once, and then for the first alone, as in decoding."""
    model = _alone(found)
    adapt(model, provider)
    [y] = model.graph.outputs
    runs = [Run({"x": probe.x[rows], "logits": probe.logits[rows]}, [y]) for rows in (slice(None), slice(1))]
    executor.run(model, provider, runs, runtime=runtime)
    return np.concatenate([np.asarray(run.values[y], np.float32) for run in runs])


def lacking_formats(formats: Iterable[Format], provider: Provider, executor: Executor, result: Validation) -> set[str]:
    """Finds the formats that this build of the runtime leaves out, by running a small node of each."""
    lacking: set[str] = set()
    for chosen in formats:
        if chosen.in_pypi_builds or chosen.name not in provider.formats:
            continue
        found = _trial_node(chosen, provider)
        try:
            run_alone(found, KernelProbe.covering(found), provider, executor, executor.runtime)
        except RuntimeFailure as failure:
            result.stand_ins.append(f"the installed ONNX Runtime cannot run {chosen.name}: {failure}")
            lacking.add(chosen.name)
    return lacking


def _trial_node(chosen: Format, provider: Provider) -> QmoeNode:
    """Makes a small node in the format, which is known to be right."""
    shape, layout = (_TRIAL_SIZE, _TRIAL_SIZE), provider.formats[chosen.name].layouts[0]
    block = None if chosen.codec.has_tiles else chosen.default_block
    scheme = Scheme(chosen.grid, chosen.bits, block, search=False, layout=layout)
    arrays = NumpyEncoder().quantize([[np.eye(_TRIAL_SIZE, dtype=np.float32)]] * 2, shape, scheme).arrays()
    arrays["codes"] = arrays["codes"].view(scheme.codec.code_type)
    inputs = dict(enumerate(ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT16)) for name in ("x", "logits")))
    for name, array in arrays.items():
        tensor = ir.tensor(array.reshape(declared_shape(name, array.shape, shape, scheme)))
        inputs |= dict.fromkeys(INPUTS[name], ir.Value(name=name, const_value=tensor))
    routing = {"k": 1, "normalize_routing_weights": 1}
    attributes = {**format_attributes(chosen, scheme), **routing, "activation_type": "relu"}
    return read_qmoe(ir.node("QMoE", list(map(inputs.get, range(max(inputs) + 1))), attributes, domain=MICROSOFT))
