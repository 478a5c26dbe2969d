"""Runs a region's reduced subgraph in ONNX Runtime against its MoeLayer in NumPy, once for all layers wired alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable

import numpy as np
import onnx_ir as ir

from onnx_qmoe.execution.metrics import token_errors
from onnx_qmoe.execution.runtime import Runtime, RuntimeCrash, RuntimeFailure
from onnx_qmoe.numerics.mixing import from_elsewhere, mixing_matrix, routes_sequences
from onnx_qmoe.numerics.reference import add_share
from onnx_qmoe.ops.qmoe.site import Proof
from onnx_qmoe.proof.frames import Frame, Shape, Tokens, fixed_batches, frames, resized, tokens_past, usual_tokens
from onnx_qmoe.proof.probes import Probe, Probes
from onnx_qmoe.proof.reduced import ReducedSubgraph, literal_of
from onnx_qmoe.rules.graph.mismatch import LEAVE_IN_FLOAT, Mismatch
from onnx_qmoe.rules.graph.nodes import contents_read, describe
from onnx_qmoe.rules.graph.walks import Memos, remembering
from onnx_qmoe.rules.graph.weights import shape_of
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.region import Horizon, Region
from onnx_qmoe.rules.moe.traces import EXPORT_AGAIN
from onnx_qmoe.targets import plain_target

TOLERANCE = 1e-3  # for each token; bfloat16 rounds GELU's constants by nearly this much


class Prover:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._proven: dict[Hashable, Proof] = {}

    def prove(self, layer: MoeLayer, model: ir.Model, memos: Memos | None = None) -> Proof:
        """Show that the region computes what the layer says, or raise Mismatch."""
        if layer.region is None:
            return Proof()
        with remembering(memos):
            key = _wiring(layer, layer.region)
            if key not in self._proven:
                try:
                    self._proven[key] = _Trial(layer, layer.region, model, self._runtime).run()
                except Mismatch as mismatch:
                    raise _with_suspect(mismatch, layer.region.horizon, layer.routing.k) from None
            return self._proven[key]


def _with_suspect(mismatch: Mismatch, horizon: Horizon | None, k: int) -> Mismatch:
    """Name the node that makes a step, unless that is no farther than taking k slots apart needs."""
    if horizon is None or horizon.rows <= k or mismatch.node is not None:
        return mismatch
    reason = f"{mismatch.reason}; {describe(horizon.node)} can put a step in a size, a position or a count"
    return Mismatch(reason, mismatch.remedy, horizon.node)


def _wiring(layer: MoeLayer, region: Region) -> Hashable:
    """A key of all that the proof depends on. It is equal for layers that differ only in names and weights."""
    labels: dict[ir.Value | None, Hashable] = {None: None}
    labels |= {value: (index, region.dims[value], region.dtypes[value]) for index, value in enumerate(region.dims)}

    def label(value: ir.Value | None) -> Hashable:
        if value not in labels:
            array = literal_of(value)  # type: ignore[arg-type]
            labels[value] = array.dtype.char, array.shape, array.tobytes()
        return labels[value]

    def outline(node: ir.Node, first: int = 0) -> Hashable:
        inputs: list[Hashable] = []
        for index, value in enumerate(contents_read(node)):
            fed = region.operands.get((node, index))
            if fed is not None:
                inputs.append((shape_of(fed.anchor), *[outline(step, 1) for step in fed.path]))
            elif index >= first:
                inputs.append(label(value))
        return node.op_type, node.domain, *inputs, *map(_plain, node.attributes.data.values())

    outlines = []
    for position, node in enumerate(region.nodes):
        outlines.append(outline(node))
        for index, value in enumerate(node.outputs):
            labels[value] = position, index
    routing = layer.routing
    formula = routing.kind, routing.k, routing.distinct, routing.stray_ids, routing.skipped_before, routing.scales_input
    reach = region.horizon and (region.horizon.rows, region.horizon.sweep)
    return (*outlines, formula, reach, *region.inputs.values(), *map(label, (*routing.values, *layer.others)))


def _plain(setting: ir.Attr) -> Hashable:
    if setting.type == ir.AttributeType.TENSOR:
        return setting.name, setting.value.tobytes()
    return setting.name, repr(setting.value)


class _Trial:
    """The proof of one layer."""

    def __init__(self, layer: MoeLayer, region: Region, model: ir.Model, runtime: Runtime) -> None:
        self.layer, self.region, self.model, self.runtime = layer, region, model, runtime
        self.subgraph = ReducedSubgraph(layer, region, model.opset_imports)
        self.random = np.random.default_rng(1)
        self.errors: list[float] = []
        self.skipped: list[str] = []
        self.shapes: list[tuple[Frame, Shape]] = []
        self.wraps = self.by_sequence = False

    def run(self) -> Proof:
        try:
            self.runtime.open(self.subgraph.model, plain_target().providers[0], optimize=False)
        except RuntimeFailure:
            reason = "ONNX Runtime does not load its nodes, as happens when their types or attributes do not fit"
            raise Mismatch(reason, "check that the original model loads, and export it again") from None
        tokens, frame = self.first_frame()
        probes = self.probes(frame)
        self.run_probes(probes, probes.every_pair(), frame, required=True)
        self.run_probes(probes, probes.extremes(), frame)
        if tokens.fixed is None:  # the sizes are open, so others must work too
            self.at_size(frame, Tokens(1), "a single token")
        if tokens.fixed is None and len(frame.batch) > 1:
            for axis in range(len(frame.batch)):
                self.at_size(frame, Tokens(tokens.total + 1, alone=axis), f"tokens along axis {axis} alone")
        if self.region.horizon is not None:
            self.pass_horizon(self.region.horizon, tokens, frame)
        skipped, shape = tuple(dict.fromkeys(self.skipped)), self.output_shape(tokens.fixed is not None)
        return Proof(max(self.errors), skipped, shape, self.wraps, self.by_sequence)

    def probes(self, frame: Frame) -> Probes:
        return Probes(self.layer, self.region, frame, self.random)

    def first_frame(self) -> tuple[Tokens, Frame]:
        """The first guess at the shapes on which the region runs and agrees."""
        layer, region = self.layer, self.region
        known = region.dims[layer.x]
        sizes = fixed_batches(layer, region, self.model)
        if not known or None in known[:-1]:
            sizes.insert(0, Tokens(usual_tokens(layer, region)))
        problem = None
        for tokens in sizes:
            for frame in frames(region, tokens):
                probes = self.probes(frame)
                try:
                    self.check(probes, next(probes.every_pair()), frame)
                except RuntimeFailure:
                    continue
                except Mismatch as mismatch:
                    problem = problem or mismatch
                else:
                    return tokens, frame
        raise problem or _fails_by_itself("every input that the proof could make for them")

    def at_size(self, usual: Frame, tokens: Tokens, name: str) -> None:
        frame = resized(self.region, usual, tokens)
        if frame is not None:
            probes = self.probes(frame)
            chosen = probes.lopsided() if tokens.alone is None else itertools.islice(probes.every_pair(), 1)
            self.run_probes(probes, (probe._replace(name=name) for probe in chosen), frame)

    def pass_horizon(self, horizon: Horizon, tokens: Tokens, usual: Frame) -> None:
        """Run inputs that pass every step in the index arithmetic, and each size that one singles out."""
        if tokens.fixed is not None:
            probes = self.probes(usual)
            self.run_probes(probes, probes.crowded(), usual)
            return
        rows = 2 * horizon.rows
        # Rows that the other probes have had need not run: a trace may fail unless every expert gets a token.
        self.at_length(usual, rows, required=rows > tokens.total)
        if horizon.sweep > 1:
            for size in range(1, horizon.sweep + 1):
                self.at_length(usual, size)

    def at_length(self, usual: Frame, rows: int, required: bool = False) -> None:
        name = "a single token" if rows == 1 else f"{rows} tokens along an axis"
        found = [resized(self.region, usual, tokens) for tokens in tokens_past(rows, self.region)]
        for number, frame in enumerate(dict.fromkeys(filter(None, found))):
            probes = self.probes(frame)
            self.run_probes(probes, [next(probes.every_pair())._replace(name=name)], frame, required and number == 0)
            if number == 0:
                self.run_probes(probes, probes.crowded(), frame)

    def run_probes(self, probes: Probes, chosen: Iterable[Probe], frame: Frame, required: bool = False) -> None:
        for probe in chosen:
            try:
                self.check(probes, probe, frame)
            except RuntimeCrash:
                raise Mismatch(
                    f"ONNX Runtime crashes in its nodes on the probe '{probe.name}'", LEAVE_IN_FLOAT
                ) from None
            except RuntimeFailure:
                if required:
                    raise _fails_by_itself(f"the probe '{probe.name}'") from None
                self.skipped.append(probe.name)

    def check(self, probes: Probes, probe: Probe, frame: Frame) -> None:
        layer, arrays = self.layer, probes.feeds(probe)
        feeds = {f"input{index}": array for index, array in enumerate(arrays)}
        feeds |= {f"shape{index}": np.array(shape, np.int64) for index, shape in enumerate(frame.measured)}
        seen = dict(zip(self.region.inputs, arrays, strict=True))
        seen |= zip(self.subgraph.outputs, self.runtime.run(feeds).values(), strict=True)
        if seen[layer.y].size != seen[layer.x].size:
            reason = f"its experts' outputs end in '{layer.y.name}', which is not their sum with one row a token"
            raise Mismatch(reason, LEAVE_IN_FLOAT, layer.y.producer())
        readings = [self.wraps]
        if (probe.ids < 0).any():  # a negative id may count from the end, or name no expert
            readings = [False, True]
        errors = {wraps: self.error(seen, wraps) for wraps in readings}
        self.wraps = min(errors, key=errors.__getitem__)
        error = errors[self.wraps]
        if error > TOLERANCE:
            amount = f"by {error:.1%}" if error < 100 else "entirely"
            reason = f"on the probe '{probe.name}' its nodes differ {amount} from a weighted sum of the chosen experts"
            raise Mismatch(reason, f"check the export against its checkpoint, or {LEAVE_IN_FLOAT}")
        self.errors.append(error)
        self.shapes.append((frame, seen[layer.y].shape))
        self.by_sequence |= routes_sequences(layer.routing, seen, math.prod(frame.batch), len(layer.experts))

    def error(self, seen: dict[ir.Value, np.ndarray], wraps: bool) -> float:
        """The worst token's relative difference between the subgraph's result and the layer's formula."""
        layer, routing, y = self.layer, self.layer.routing, seen[self.layer.y]
        x = seen[layer.x].reshape(-1, layer.hidden)
        if y.shape[-1:] != (layer.hidden,):
            return math.inf
        try:
            mixing = mixing_matrix(routing, seen, len(x), len(layer.experts), wraps)
            addend = from_elsewhere(layer, seen, mixing)
        except ValueError:  # weights or addends that do not line up with the tokens
            return math.inf
        if np.count_nonzero(mixing, axis=1).max() > routing.k:
            return math.inf
        expected = np.zeros_like(x)
        for index in np.flatnonzero(mixing.any(axis=0)):
            mlp = self.subgraph.weights.mlp(layer, layer.experts[index])
            add_share(expected, mlp.__call__, x, mixing[:, index], routing.scales_input)
        return float(token_errors(y, expected + addend).max())

    def output_shape(self, fixed: bool) -> Shape | int:
        """The shape of y, or the index of the input whose shape it always had."""
        for index in range(len(self.region.dims)):
            if all((*frame.inputs, *frame.measured)[index] == shape for frame, shape in self.shapes):
                return index
        frame, shape = self.shapes[0]
        if fixed:
            return shape
        if math.prod(frame.batch) in shape[:-1]:
            return (*(1 if size == 1 else -1 for size in shape[:-1]), shape[-1])
        raise Mismatch(f"its result has the shape {list(shape)}, which follows from none of its inputs", LEAVE_IN_FLOAT)


def _fails_by_itself(where: str) -> Mismatch:
    reason = f"its nodes fail on {where}; the usual cause is a trace that fixed sizes from its example"
    return Mismatch(reason, EXPORT_AGAIN)
