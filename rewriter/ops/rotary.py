"""A stored rotary table -> Cos or Sin(positions * frequencies), or else Cast(the table in float16).

ONNX Runtime folds either into the table again when it loads the model.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.rules.graph.constants import constant, integers, scalar, stored
from onnx_qmoe.rules.graph.nodes import operand, operands, producer_of
from onnx_qmoe.rules.graph.views import View, Weight
from onnx_qmoe.rules.rotary import RotaryTables

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
_SMALLEST_BYTES = 4096  # of a table that is larger than its nodes
_MOST_ROWS = 1 << 24  # that float32 counts
_NUMBERS_AT_ONCE = 1 << 20
_FUNCTIONS = {"Cos": np.cos, "Sin": np.sin}


@dataclasses.dataclass(frozen=True, eq=False)
class Waves:
    """Row p is `amplitude * function(p * frequencies)`, all in float32."""

    function: str
    frequencies: np.ndarray
    amplitude: float
    positions: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.positions, len(self.frequencies)

    def rows(self, some: slice) -> np.ndarray:
        positions = np.arange(*some.indices(self.positions), dtype=np.float32)
        return np.float32(self.amplitude) * _FUNCTIONS[self.function](positions[:, None] * self.frequencies)

    def emit(self, build: Builder) -> ir.Value:
        positions = build.op("Range", build.number(0), build.number(self.positions), build.number(1))
        column = build.op("Unsqueeze", positions, build.constant([1]))
        waves = build.op(self.function, build.op("Mul", column, build.constant(self.frequencies, FLOAT)))
        return build.op("Mul", waves, build.number(self.amplitude))


@dataclasses.dataclass(frozen=True, eq=False)
class Halved:
    """A table that is, or is about to be, stored in float16."""

    tensor: ir.TensorProtocol

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    def rows(self, some: slice) -> np.ndarray:
        with np.errstate(over="ignore"):
            return _rows(self.tensor, some).astype(np.float16)

    def emit(self, build: Builder) -> ir.Value:
        halved = ir.LazyTensor(lambda: ir.Tensor(self.rows(slice(None))), FLOAT16, ir.Shape(self.shape))
        return build.initializer("table", halved)


Table = Waves | Halved


def _rows(tensor: ir.TensorProtocol, some: slice) -> np.ndarray:
    return read_weight(Weight(View.of(tensor).taken(0, some)))


def stands_for(table: Table, original: ir.TensorProtocol) -> bool:
    """Whether every number is as close as float16, or the original's own type, can tell."""
    if table.shape != tuple(original.shape.numpy()) or not original.dtype.is_floating_point():
        return False
    positions, width = table.shape
    tolerance = max(2.0**-11, 2 * float(ml_dtypes.finfo(original.dtype.numpy()).eps))
    step = max(1, _NUMBERS_AT_ONCE // width)
    for first in range(0, positions, step):
        some = slice(first, first + step)
        expected = _rows(original, some)
        with np.errstate(all="ignore"):
            if not np.abs(table.rows(some) - expected).max() <= tolerance * np.abs(expected).max():
                return False
    return True


def smaller_tables(pair: RotaryTables) -> Iterator[tuple[ir.Value, Table]]:
    """Yield a smaller form for each of the pair's tables that has one. It reads both."""
    cosines, sines = stored(pair.cosines), stored(pair.sines)
    assert cosines is not None and sines is not None
    if cosines.nbytes < _SMALLEST_BYTES or cosines.shape != sines.shape:
        return
    positions = cosines.shape.numpy()[0]
    frequencies, amplitude = _frequencies(cosines, sines), float(_rows(cosines, slice(1))[0, 0])
    for value, tensor, function in ((pair.cosines, cosines, "Cos"), (pair.sines, sines, "Sin")):
        waves = Waves(function, frequencies, amplitude, positions)
        if positions <= _MOST_ROWS and stands_for(waves, tensor):
            yield value, waves
        elif tensor.dtype == FLOAT and stands_for(Halved(tensor), tensor):
            yield value, Halved(tensor)


@np.errstate(all="ignore")
def _frequencies(cosines: ir.TensorProtocol, sines: ir.TensorProtocol) -> np.ndarray:
    """Recover the frequencies from the rows at powers of two, whose angles were not rounded. Each row refines them."""
    positions, width = cosines.shape.numpy()
    frequencies, position = np.zeros(width), 1
    while position < positions:
        row = slice(position, position + 1)
        angles = np.arctan2(_rows(sines, row)[0], _rows(cosines, row)[0], dtype=np.float64)
        frequencies += ((angles - position * frequencies + math.pi) % math.tau - math.pi) / position
        position *= 2
    return frequencies.astype(np.float32)


def read_table(value: ir.Value) -> Table | None:
    """Return the table that a value holds, if it is computed as `emit` writes it."""
    cast = producer_of(value, "Cast")
    if cast is None:
        return _read_waves(value)
    tensor = stored(operand(cast, 0))
    if tensor is None:
        return _read_waves(operand(cast, 0))
    if tensor.dtype != FLOAT16 or len(tensor.shape) != 2:
        return None
    return Halved(tensor)


def _read_waves(value: ir.Value) -> Waves | None:
    chain = []
    for ops in (["Mul"], list(_FUNCTIONS), ["Mul"], ["Unsqueeze"], ["Range"]):
        node = producer_of(value, *ops)
        if node is None:
            return None
        chain.append(node)
        value = operand(node, 0)
    scaled, function, angles, column, counter = chain
    start, stop, step = map(scalar, operands(counter))
    if (start, step) != (0, 1) or stop is None or integers(operand(column, 1)) != [1]:
        return None
    frequencies, amplitude = constant(operand(angles, 1)), scalar(operand(scaled, 1))
    if amplitude is None or frequencies is None or frequencies.ndim != 1:
        return None
    return Waves(function.op_type, frequencies, amplitude, math.ceil(stop))
