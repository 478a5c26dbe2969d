"""The routings and inputs that a miniature is run on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.proof.miniature import literal_of, widened
from onnx_qmoe.rules.graph.constants import integers
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import op_set, operands
from onnx_qmoe.rules.graph.plumbing import TO_THE_END
from onnx_qmoe.rules.graph.shapes import Dims
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.region import Region, is_literal

Shape = tuple[int, ...]

_MOST_TOKENS = 1 << 14
_MOST_GUESSES = 48
# Operators whose integer operands could make a region change its behaviour past some number of tokens.
_LIMITING = op_set("Slice Less Greater LessOrEqual GreaterOrEqual Equal Min Max Clip Mod Range Pad Div")


class Probe(NamedTuple):
    name: str
    ids: np.ndarray  # [T, k]
    spread: float = 1.0  # of x


class Frame(NamedTuple):
    """One guess at the shapes of a region's inputs, where the file does not declare them."""

    batch: Shape  # x's leading axes
    inputs: tuple[Shape, ...]
    measured: tuple[Shape, ...]


def _fill(known: Dims, total: int) -> Shape | None:
    """Sizes for the open axes so that all of them multiply to `total`; they differ, to tell axes apart."""
    sizes = list(known)
    open_axes = [axis for axis, size in enumerate(known) if size is None]
    left = total // (math.prod(size for size in known if size is not None) or 1)
    for axis, factor in zip(open_axes[:-1], itertools.chain((2, 3), itertools.repeat(1)), strict=False):
        sizes[axis] = factor if left % factor == 0 else 1
        left //= sizes[axis] or 1
    if open_axes:
        sizes[open_axes[-1]] = left
    return tuple(size or 0 for size in sizes) if math.prod(size or 0 for size in sizes) == total else None


def _fitting(known: Dims | None, candidates: list[Shape]) -> list[Shape]:
    return [
        shape
        for shape in dict.fromkeys(candidates)
        if known is None
        or (len(known) == len(shape) and all(k in (None, s) for k, s in zip(known, shape, strict=True)))
    ]


def _batches(known: Dims | None, tokens: int) -> list[Shape]:
    options = [known[:-1]] if known else [(None, None), (None,), (None, None, None)]
    return [batch for option in options if (batch := _fill(option, tokens)) is not None]


def _shapes(known: Dims | None, batch: Shape, last: int) -> list[Shape]:
    tokens = math.prod(batch)
    leads = [batch, (tokens,), *_batches(known, tokens)]
    usual = [(*lead, last) for lead in leads] + [(tokens * last,)] + [(*lead, last, 1) for lead in leads]
    return _fitting(known, usual + (leads if last == 1 else []))


def _measured_shapes(known: Dims | None, batch: Shape, hidden: int) -> list[Shape]:
    """A value that is only measured has the batch axes, as input_ids or the residual stream has."""
    tokens = math.prod(batch)
    if known is None:
        return [(*lead, hidden) for lead in (_fill((None, None), tokens) or batch, batch, (tokens,))]
    if None not in known:
        return [tuple(filter(None, known))]
    tail = (known[-1] or hidden,) if known[-1] or len(known) > 2 else ()
    lead = known[: len(known) - len(tail)]
    loose = iter(_fill((None,) * lead.count(None), tokens) or ())
    guesses = [batch, _fill(lead, tokens), tuple(size or next(loose, 1) for size in lead)]
    return _fitting(known, [(*guess, *tail) for guess in guesses if guess is not None] + [(tokens, hidden)])


def widths(layer: MoeLayer, region: Region) -> list[int]:
    """The last axis of each of the region's inputs."""
    routing, experts = layer.routing, len(layer.experts)
    by_value = {routing.weights: experts if routing.by_expert else routing.k}
    by_value[routing.choice] = routing.k if routing.kind == "ids" else experts
    return [by_value.get(value, layer.hidden) for value in region.inputs]


def frames(layer: MoeLayer, region: Region, tokens: int, fixed: Shape | None = None) -> Iterator[Frame]:
    known_x = region.dims[layer.x]
    for batch in [fixed] if fixed and _fitting(known_x and known_x[:-1], [fixed]) else _batches(known_x, tokens):
        inputs = [[(*batch, layer.hidden)]]
        for value, last in zip(region.inputs[1:], widths(layer, region)[1:], strict=True):
            known = region.dims[value]
            is_fixed_term = value in layer.addends and known is not None and None not in known
            inputs.append([tuple(filter(None, known or ()))] if is_fixed_term else _shapes(known, batch, last))
        measured = [_measured_shapes(region.dims[value], fixed or batch, layer.hidden) for value in region.measured]
        for shapes in itertools.islice(itertools.product(*inputs, *measured), _MOST_GUESSES):
            yield Frame(batch, shapes[: len(inputs)], shapes[len(inputs) :])


def fixed_batches(layer: MoeLayer, region: Region, model: ir.Model) -> list[Shape]:
    """Batch shapes that an export with fixed sizes may have baked in."""
    known = [region.dims[layer.x], *(tuple(value.shape or ()) for value in model.graph.inputs)]
    found = [tuple(shape[:-1]) for shape in known[:1] if shape] + [shape[:2] for shape in known[1:] if shape]
    for node in region.nodes:
        for value in filter(is_literal, operands(node)[: 2 if node.op_type != "MatMul" else 0]):
            sizes = integers(value) if node.op_type in ("Reshape", "Expand", "ConstantOfShape") else None
            found += [tuple(sizes[:-1])] if sizes and sizes[-1] == layer.hidden else []
    whole = [shape for shape in found if shape and all(isinstance(size, int) and size > 0 for size in shape)]
    return [shape for shape in dict.fromkeys(whole) if math.prod(shape) <= _MOST_TOKENS]  # type: ignore[arg-type,misc]


def usual_tokens(layer: MoeLayer, region: Region) -> int:
    """Enough for every expert, and unlike any of the layer's other sizes."""
    step = 6 * math.prod(filter(None, (region.dims[layer.x] or (None,))[:-1]))
    taken = (layer.hidden, layer.intermediate, len(layer.experts), layer.routing.k)
    least = max(5, -(-2 * len(layer.experts) // (layer.routing.k * step)))
    return next(
        count * step for count in itertools.count(least) if count % 2 and {count, count * step}.isdisjoint(taken)
    )


def tokens_past_limits(region: Region, usual: int) -> int | None:
    """A token count above every integer that the region compares or cuts by, if the usual one is not."""
    largest, culprit = 0.0, None
    for node in region.nodes:
        if node.op_type in _LIMITING and node not in region.feature_cuts:
            for value in filter(is_literal, operands(node)):
                sizes = np.abs(literal_of(value).astype(np.float64))
                if (top := sizes[sizes < TO_THE_END].max(initial=0)) > largest:
                    largest, culprit = top, node
    if largest > _MOST_TOKENS:
        reason = f"it compares with or cuts at {largest:.0f}, further than the proof can test"
        raise Mismatch(reason, "remove that limit from the model", culprit)
    return usual * (int(largest) // usual + 1) if largest >= usual else None


def covering(layer: MoeLayer, tokens: int, random: np.random.Generator) -> Iterator[Probe]:
    """As many probes as it takes to use every expert."""
    experts, k = len(layer.experts), layer.routing.k
    order = random.permutation(experts)
    for first in range(0, experts, tokens * k):
        ids = order[(first + np.arange(tokens * k)) % experts].reshape(tokens, k)
        yield Probe("every expert", random.permuted(random.permutation(ids), axis=1))


def extremes(layer: MoeLayer, tokens: int, random: np.random.Generator) -> Iterator[Probe]:
    experts, routing = len(layer.experts), layer.routing
    limit = layer.activation.limit
    for probe in covering(layer, tokens, random):
        yield probe._replace(name="activations past the clamps", spread=2 * limit if limit < math.inf else 8.0)
    yield Probe("random routing", random.random((tokens, experts)).argsort()[:, : routing.k])
    for name, chosen in (("first", np.arange(routing.k)), ("last", experts - 1 - np.arange(routing.k))):
        yield Probe(f"all tokens on the {name} experts", np.tile(chosen, (tokens, 1)))
    spread_out = next(covering(layer, tokens, random)).ids
    if not routing.distinct:
        yield Probe("an expert listed twice", np.where(random.random((tokens, 1)) < 0.3, spread_out[:, :1], spread_out))
    for stray in routing.stray_ids:
        yield Probe(f"the id {stray}", np.where(random.random(spread_out.shape) < 0.2, stray, spread_out))


def feeds_for(
    layer: MoeLayer, region: Region, probe: Probe, frame: Frame, random: np.random.Generator
) -> list[np.ndarray]:
    """An array for each of the region's inputs."""
    routing, tokens = layer.routing, len(probe.ids)
    arrays = []
    for value, shape in zip(region.inputs, frame.inputs, strict=True):
        dtype = widened(region.dtypes[value])
        array = random.standard_normal(shape) * (probe.spread if value is layer.x else 1)
        if value in (routing.choice, routing.weights):
            array = random.uniform(0.2, 1.5, (tokens, math.prod(shape) // tokens))
            array = array if dtype.is_floating_point() else np.ones_like(array)
            if probe.name == "random routing":  # dropped tokens and weights too small to pass a threshold
                array *= random.choice([0, 1e-4, 1, 1], (tokens, 1)) * random.choice([0, 1, 1, 1], array.shape)
        if value is routing.choice:
            chosen = (probe.ids[:, :, None] == np.arange(len(layer.experts))).any(axis=1)
            array = probe.ids if routing.kind == "ids" else array * chosen
        arrays.append(array.reshape(shape).astype(dtype.numpy()))
    return arrays
