"""Runs a region's miniature in ONNX Runtime against its MoeLayer in NumPy, once for all layers wired alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable

import numpy as np
import onnx_ir as ir

from onnx_qmoe.numerics.measures import token_errors
from onnx_qmoe.numerics.reference import add_share, mixing_matrix
from onnx_qmoe.ops.qmoe.site import Proof
from onnx_qmoe.proof import probes
from onnx_qmoe.proof.miniature import Miniature, literal_of
from onnx_qmoe.proof.probes import Frame, Probe, Shape
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import Memos, remembering
from onnx_qmoe.rules.graph.weights import shape_of
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.region import Region
from onnx_qmoe.runtime.client import Runtime, RuntimeCrash, RuntimeFailure
from onnx_qmoe.targets import HOST

TOLERANCE = 1e-3  # for each token; bfloat16 rounds GELU's constants by nearly this much


class Prover:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._proven: dict[Hashable, Proof] = {}

    def prove(self, layer: MoeLayer, model: ir.Model, memos: Memos | None = None) -> Proof:
        """Raises Mismatch if the layer's region does something else."""
        if layer.region is None:
            return Proof()
        with remembering(memos):
            key = _wiring(layer, layer.region)
            if (proof := self._proven.get(key)) is None:
                proof = self._proven[key] = _Trial(layer, layer.region, model, self._runtime).run()
            return proof


def _wiring(layer: MoeLayer, region: Region) -> Hashable:
    """Everything that the proof depends on: equal for layers that differ only in names and weights."""
    labels: dict[ir.Value | None, Hashable] = {None: None}
    labels |= {value: (index, region.dims[value], region.dtypes[value]) for index, value in enumerate(region.dims)}

    def label(value: ir.Value | None) -> Hashable:
        if value not in labels:
            array = literal_of(value)  # type: ignore[arg-type]
            labels[value] = array.dtype.char, array.shape, array.tobytes()
        return labels[value]

    def outline(node: ir.Node, first: int = 0) -> Hashable:
        op = node.op_type
        inputs: list[Hashable] = []
        for index, value in enumerate(node.inputs[:1] if op == "CastLike" else node.inputs):
            if fed := region.operands.get((node, index)):
                inputs.append((shape_of(fed.anchor), *[outline(step, 1) for step in fed.path]))
            elif index >= first:
                inputs.append(labels.get(value) or label(value))
        return op, node.domain, *inputs, *map(_plain, node.attributes.data.values())

    outlines = []
    for position, node in enumerate(region.nodes):
        outlines.append(outline(node))
        for index, value in enumerate(node.outputs):
            labels[value] = position, index
    routing = layer.routing
    return (*outlines, routing.kind, routing.k, routing.distinct, routing.stray_ids, routing.by_expert)


def _plain(setting: ir.Attr) -> Hashable:
    return setting.name, setting.value.tobytes() if setting.type == ir.AttributeType.TENSOR else repr(setting.value)


class _Trial:
    def __init__(self, layer: MoeLayer, region: Region, model: ir.Model, runtime: Runtime) -> None:
        self.layer, self.region, self.model, self.runtime = layer, region, model, runtime
        self.miniature = Miniature(layer, region, model.opset_imports)
        self.random = np.random.default_rng(1)
        self.errors: list[float] = []
        self.skipped: list[str] = []
        self.shapes: list[tuple[Frame, Shape]] = []
        self.wraps = False

    def run(self) -> Proof:
        layer, region = self.layer, self.region
        try:
            self.runtime.open(self.miniature.model, HOST.providers[0], optimize=False)
        except RuntimeFailure as failure:
            raise Mismatch(f"its nodes do not load in ONNX Runtime: {failure}", "export the model again") from None
        usual = probes.usual_tokens(layer, region)
        guess, frame = self.first_frame(usual)
        tokens = math.prod(frame.batch)
        remaining = list(probes.covering(layer, tokens, self.random))
        self.run_probes(remaining, frame, required=True)
        self.run_probes(probes.extremes(layer, tokens, self.random), frame)
        if guess is not None:  # the sizes are open, so other token counts must work too
            self.at_size(1, guess, "a single token")
            if many := probes.tokens_past_limits(region, usual):
                self.at_size(many, guess, f"{many} tokens")
        return Proof(max(self.errors), tuple(dict.fromkeys(self.skipped)), self.output_shape(guess is None), self.wraps)

    def first_frame(self, usual: int) -> tuple[int | None, Frame]:
        """The first guess at the shapes on which the region runs and agrees, and its number if sizes are open."""
        layer, region = self.layer, self.region
        known = region.dims[layer.x]
        open_sizes = enumerate(probes.frames(layer, region, usual)) if not known or None in known[:-1] else ()
        fixed = (
            (None, frame)
            for batch in probes.fixed_batches(layer, region, self.model)
            for frame in probes.frames(layer, region, math.prod(batch), batch)
        )
        problem, raised = None, "no input shape fits them"
        for guess, frame in itertools.chain(open_sizes, fixed):
            try:
                self.check(next(probes.covering(layer, math.prod(frame.batch), self.random)), frame)
            except RuntimeFailure as failure:
                raised = str(failure)
            except Mismatch as mismatch:
                problem = problem or mismatch
            else:
                return guess, frame
        raise problem or Mismatch(f"its nodes fail on every routing tried: {raised}", "export the model again")

    def at_size(self, tokens: int, guess: int, name: str) -> None:
        for frame in itertools.islice(probes.frames(self.layer, self.region, tokens), guess, guess + 1):
            candidates = probes.extremes(self.layer, tokens, self.random)
            kept = (probe for probe in candidates if probe.name.startswith(("random", "all tokens")))
            self.run_probes((probe._replace(name=name) for probe in kept), frame)

    def run_probes(self, chosen: Iterable[Probe], frame: Frame, required: bool = False) -> None:
        for probe in chosen:
            try:
                self.check(probe, frame)
            except RuntimeFailure as failure:
                if required or isinstance(failure, RuntimeCrash):
                    raise Mismatch(f"its nodes fail on the probe '{probe.name}': {failure}", LEAVE_IN_FLOAT) from None
                self.skipped.append(probe.name)

    def check(self, probe: Probe, frame: Frame) -> None:
        arrays = probes.feeds_for(self.layer, self.region, probe, frame, self.random)
        feeds = {f"input{index}": array for index, array in enumerate(arrays)}
        feeds |= {f"shape{index}": np.array(shape, np.int64) for index, shape in enumerate(frame.measured)}
        y, *addends = self.runtime.run(feeds).values()
        by_value = dict(zip(self.region.inputs, arrays, strict=True))
        readings = (False, True) if (probe.ids < 0).any() else (self.wraps,)
        errors = {wraps: self.error(y, addends, by_value, wraps) for wraps in readings}
        self.wraps = min(errors, key=errors.__getitem__)
        if (error := errors[self.wraps]) > TOLERANCE:
            amount = f"by {error:.1%}" if error < 100 else "entirely"
            reason = f"on the probe '{probe.name}' its nodes differ {amount} from a weighted sum of the chosen experts"
            raise Mismatch(reason, f"check the export against its checkpoint, or {LEAVE_IN_FLOAT}")
        self.errors.append(error)
        self.shapes.append((frame, y.shape))

    def error(self, y: np.ndarray, addends: list[np.ndarray], given: dict[ir.Value, np.ndarray], wraps: bool) -> float:
        layer, routing = self.layer, self.layer.routing
        x = given[layer.x].reshape(-1, layer.hidden)
        if y.size != x.size or y.shape[-1:] != (layer.hidden,):
            return math.inf
        weights = None if routing.weights is None else given[routing.weights]
        mixing = mixing_matrix(routing, given[routing.choice], weights, len(layer.experts), wraps)
        expected = np.zeros_like(x)
        for index in np.flatnonzero(mixing.any(axis=0)):
            mlp = self.miniature.weights.mlp(layer, layer.experts[index])
            add_share(expected, mlp.__call__, x, mixing[:, index], routing.scales_input)
        try:
            return float(token_errors(y, sum(addends, expected.reshape(y.shape))).max())
        except ValueError:  # an addend that does not line up with y
            return math.inf

    def output_shape(self, fixed: bool) -> Shape | int:
        for index in range(len(self.region.dims)):
            if all((*frame.inputs, *frame.measured)[index] == shape for frame, shape in self.shapes):
                return index
        frame, shape = self.shapes[0]
        if fixed or math.prod(frame.batch) in shape[:-1]:
            return shape if fixed else (*(1 if size == 1 else -1 for size in shape[:-1]), shape[-1])
        raise Mismatch(f"its result has the shape {list(shape)}, which follows from none of its inputs", LEAVE_IN_FLOAT)
