"""Guesses at the shapes of a region's inputs, where the file does not declare them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_qmoe.rules.graph.constants import integers
from onnx_qmoe.rules.graph.inference import Dims
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.region import Region

Shape = tuple[int, ...]

_MOST_TOKENS = 1 << 14
_MOST_GUESSES = 48
_MOST_TOKEN_AXES = 3
_WIDEST_GRID = 12
_UNKNOWN_RANKS = ((None, None), (None,), (None, None, None))


class Tokens(NamedTuple):
    """How many tokens a probe has, and how they lie along the open axes."""

    total: int
    alone: int | None = None  # the one open axis that has them all; None: the axes differ, to tell them apart
    fixed: Shape | None = None  # the batch shape that the export was made for
    leading: Shape = (2, 3)  # the sizes of the open axes before the last, if they differ

    def over(self, known: Dims) -> Shape | None:
        """Choose sizes for the open axes so that all the axes multiply to the total."""
        sizes = [1 if size is None else size for size in known]
        open_axes = [axis for axis, size in enumerate(known) if size is None]
        left = self.total // (math.prod(sizes) or 1)
        if self.alone is not None:
            open_axes = open_axes[: self.alone + 1][-1:]
        for axis, factor in zip(open_axes[:-1], self.leading, strict=False):
            if left % factor == 0:
                sizes[axis], left = factor, left // factor
        if open_axes:
            sizes[open_axes[-1]] = left
        if math.prod(sizes) != self.total:
            return None
        return tuple(sizes)


class Frame(NamedTuple):
    """One guess at the shapes of all of a region's inputs."""

    guess: tuple[int, ...]  # which batch shape, and then which shape for each value
    batch: Shape  # x's leading axes
    inputs: tuple[Shape, ...]
    measured: tuple[Shape, ...]


def frames(region: Region, tokens: Tokens) -> Iterator[Frame]:
    """Yield the guesses for these tokens, the likeliest first."""
    for number, batch in enumerate(_batches(region, tokens)):
        if batch is None:
            continue
        options = [_distinct(shapes) for shapes in _options(region, tokens, batch)]
        for picks in itertools.islice(itertools.product(*options), _MOST_GUESSES):
            yield _frame(region, (number, *(place for place, _ in picks)), batch, [shape for _, shape in picks])


def resized(region: Region, frame: Frame, tokens: Tokens) -> Frame | None:
    """The same guess for other tokens, if the declared sizes allow them."""
    batch = _batches(region, tokens)[frame.guess[0]]
    if batch is None:
        return None
    options = zip(_options(region, tokens, batch), frame.guess[1:], strict=True)
    shapes = [candidates[place] for candidates, place in options]
    if None in shapes:
        return None
    return _frame(region, frame.guess, batch, [shape or () for shape in shapes])


def _frame(region: Region, guess: tuple[int, ...], batch: Shape, shapes: list[Shape]) -> Frame:
    count = len(region.inputs)
    return Frame(guess, batch, tuple(shapes[:count]), tuple(shapes[count:]))


def _distinct(shapes: list[Shape | None]) -> list[tuple[int, Shape]]:
    return [(place, shape) for place, shape in enumerate(shapes) if shape is not None and shape not in shapes[:place]]


def _fits(known: Dims | None, shape: Shape | None) -> bool:
    if shape is None or known is None:
        return shape is not None
    return len(known) == len(shape) and all(size in (None, each) for size, each in zip(known, shape, strict=True))


def _batches(region: Region, tokens: Tokens) -> list[Shape | None]:
    known = next(iter(region.dims.values()))
    if tokens.fixed and _fits(known and known[:-1], tokens.fixed):
        return [tokens.fixed]
    return _token_shapes(known, 1, tokens)


def _token_shapes(known: Dims | None, other_axes: int, tokens: Tokens) -> list[Shape | None]:
    """Lay the tokens out along all but the last axes of a shape, or along each usual number of axes."""
    if not known:
        return [tokens.over(open_axes) for open_axes in _UNKNOWN_RANKS]
    return [tokens.over(known[:-other_axes])]


def _extended(lead: Shape | None, tail: Shape) -> Shape | None:
    if lead is None:
        return None
    return (*lead, *tail)


def _options(region: Region, tokens: Tokens, batch: Shape) -> list[list[Shape | None]]:
    """For each input and measured value, its possible shapes. The lists are equally long for any tokens."""
    (x, (_, (hidden,))), *others = region.inputs.items()
    options: list[list[Shape | None]] = [[(*batch, hidden)]]
    options += [_input_shapes(region.dims[value], tokens, batch, each.tail) for value, each in others]
    options += [
        _measured_shapes(region.dims[value], tokens, tokens.fixed or batch, hidden) for value in region.measured
    ]
    knowns = [None, *(known for value, known in region.dims.items() if value is not x)]
    return [
        [shape if _fits(known, shape) else None for shape in shapes]
        for known, shapes in zip(knowns, options, strict=True)
    ]


def _input_shapes(known: Dims | None, tokens: Tokens, batch: Shape, tail: Shape) -> list[Shape | None]:
    if known is not None and None not in known:
        return [tuple(size or 0 for size in known)]
    leads = [batch, (tokens.total,), *_token_shapes(known, len(tail), tokens)]
    if known:  # one routing for each sequence
        leads += [batch[:1], (*batch[:1], 1), (*batch[:1], 1, 1)]
    endings = [tail, (*tail, 1)]
    if tail == (1,):
        endings.append(())
    shapes = [_extended(lead, ending) for ending in endings for lead in leads]
    shapes.insert(len(leads), (tokens.total * math.prod(tail),))
    return shapes


def _measured_shapes(known: Dims | None, tokens: Tokens, batch: Shape, hidden: int) -> list[Shape | None]:
    """The possible shapes of a value that is only measured. It has the batch axes, as input_ids has."""
    if known is None:
        return [(*lead, hidden) for lead in (tokens.over((None, None)) or batch, batch, (tokens.total,))]
    if None not in known:
        return [tuple(size or 0 for size in known)]
    lead = known
    tail: Shape = ()
    if known[-1] or len(known) > 2:
        lead, tail = known[:-1], (known[-1] or hidden,)
    loose = iter(tokens.over((None,) * lead.count(None)) or ())
    guesses = [batch, tokens.over(lead), tuple(size or next(loose, 1) for size in lead)]
    return [*(_extended(guess, tail) for guess in guesses), (tokens.total, hidden)]


def fixed_batches(layer: MoeLayer, region: Region, model: ir.Model) -> list[Tokens]:
    """Batch shapes that an export with fixed sizes may have baked in."""
    known = [region.dims[layer.x], *(tuple(value.shape or ()) for value in model.graph.inputs)]
    found: list[Any] = [shape[:-1] for shape in known[:1] if shape] + [shape[:2] for shape in known[1:] if shape]
    for node in region.nodes:
        if node.op_type in ("Reshape", "Expand", "ConstantOfShape"):
            sizes = integers(node.inputs[-1])
            if sizes and sizes[-1] == layer.hidden:
                found.append(tuple(sizes[:-1]))
    whole = [shape for shape in found if shape and all(isinstance(size, int) and size > 0 for size in shape)]
    return [Tokens(math.prod(shape), fixed=shape) for shape in dict.fromkeys(whole) if math.prod(shape) <= _MOST_TOKENS]


def tokens_past(rows: int, region: Region) -> list[Tokens]:
    """Lay so many rows along each token axis alone, the last first, and then in a grid."""
    fixed = _fixed_rows(region)
    rank = max(len(known or ()) for known in region.dims.values())
    axes = reversed(range(min(max(rank - 1, 2), _MOST_TOKEN_AXES)))
    side = min(rows, _WIDEST_GRID)
    grid = Tokens(side * (side + 1) * fixed, leading=(side, 1))
    return [*(Tokens(rows * fixed, alone=axis) for axis in axes), grid]


def _fixed_rows(region: Region) -> int:
    """The product of x's fixed token axes."""
    known = next(iter(region.dims.values())) or (None,)
    return math.prod(filter(None, known[:-1]))


def usual_tokens(layer: MoeLayer, region: Region) -> int:
    """A number of tokens that is enough for every expert, and unlike any of the layer's other sizes."""
    step = 6 * _fixed_rows(region)
    taken = (layer.hidden, layer.intermediate, len(layer.experts), layer.routing.k)
    least = max(5, -(-2 * len(layer.experts) // (layer.routing.k * step)))
    return next(
        count * step for count in itertools.count(least) if count % 2 and {count, count * step}.isdisjoint(taken)
    )
