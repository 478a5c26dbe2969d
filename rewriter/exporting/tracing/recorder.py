"""The graph that a trace writes, and the tensors that stand for its values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.exporting.tracing.stored import Stored, onnx_type
from onnx_qmoe.io.lazy import Converted
from onnx_qmoe.rules.graph.nodes import attribute, operand, producer_of
from onnx_qmoe.rules.graph.shapes import keeps_values

OPSET, IR_VERSION = 21, 10
UNTRACEABLE = "Untraceable"  # the operator of a node that stands for what ONNX cannot compute
_SHORTEST_CONTEXT = 8


class Untraceable(Exception):
    """Part of the model's code has no exact counterpart in the graph."""


@dataclasses.dataclass
class Storage:
    """What a tensor shares with its views."""

    writes: int = 0


class Traced(torch.Tensor):  # type: ignore[misc]
    """A value of the graph. It has a shape and a type, and no numbers."""

    value: ir.Value
    shared: Storage
    writes: int  # to its storage, when it got its value
    cut_from: tuple[Traced, int, range] | None = None  # the tensor that it is a slice of, the axis and the indices
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, value: ir.Value, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        tensor = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype)
        tensor.value, tensor.shared, tensor.writes = value, Storage(), 0
        return tensor

    def __repr__(self) -> str:
        return f"Traced({self.value.name}, {list(self.shape)})"

    def tolist(self) -> Any:
        raise Untraceable("its control flow or its sizes depend on the data, through tolist")

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:
        raise Untraceable(f"{func} is called outside the trace")


class Recorder(Builder):
    """Writes one graph. Each open axis is traced at a prime size that no weight has, and known again by that factor."""

    def __init__(self, open_axes: dict[int, str]) -> None:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="main")
        super().__init__(ir.Model(graph, ir_version=IR_VERSION, producer_name="onnx-qmoe"), "")
        self.open_axes = open_axes
        self.limits: dict[ir.Value, tuple[int, str]] = {}  # the context within which a value is exact, and why
        self.keys: dict[ir.Value, frozenset[str]] = {}  # the checkpoint's tensors behind each initializer
        self._known: dict[Hashable, ir.Value] = {}
        self._measured: dict[int, tuple[ir.Value, int]] = {}  # an input that has each open axis, and where

    def is_open(self, size: int) -> bool:
        return size > 0 and any(size % prime == 0 for prime in self.open_axes)

    def fixed_axis(self, tensor: torch.Tensor, dim: int) -> int:
        """Returns an axis to compute along. Tokens may meet only in hooks, since only those keep a state."""
        if tensor.ndim and self.is_open(tensor.shape[dim]):
            raise Untraceable("it computes across tokens, and no cache would hold the earlier ones")
        return dim

    def _factors(self, size: int) -> tuple[int, list[int]]:
        primes = []
        for prime in self.open_axes:
            while size and size % prime == 0:
                size //= prime
                primes.append(prime)
        return size, primes

    def _declared(self, size: int) -> int | str:
        rest, primes = self._factors(size)
        if not primes:
            return size
        return "*".join([*(self.open_axes[prime] for prime in primes), str(rest)]).removesuffix("*1")

    def input(self, name: str, shape: Sequence[int | str], dtype: torch.dtype) -> ir.Value:
        """Adds an input. A size that is given by name is open, and no tensor has it."""
        sizes = [size if isinstance(size, str) else self._declared(size) for size in shape]
        value = ir.Value(name=name, type=ir.TensorType(onnx_type(dtype)), shape=ir.Shape(sizes))
        self.model.graph.inputs.append(value)
        for axis, size in enumerate(shape):
            if isinstance(size, int) and size in self.open_axes:
                self._measured.setdefault(size, (value, axis))
        return value

    def traced(self, value: ir.Value, shape: Sequence[int], dtype: torch.dtype) -> Traced:
        if value.shape is None:
            value.type, value.shape = ir.TensorType(onnx_type(dtype)), ir.Shape(map(self._declared, shape))
            value.meta["sizes"] = tuple(shape)
        self._types[value] = onnx_type(dtype)
        return Traced(value, shape, dtype)

    def untraceable(self, why: str) -> ir.Value:
        """Returns a value that refuses the model if an output depends on it."""
        return self.op(UNTRACEABLE, why=f"in {self.prefix.strip('/') or 'the model'}, {why}")

    def value(self, given: Any, dtype: torch.dtype | None = None) -> ir.Value:
        """Returns a tensor or a number as a value, of its own type or of `dtype`."""
        if isinstance(given, Traced):
            if given.writes != given.shared.writes:
                raise Untraceable("it reads a tensor that was changed through another view")
            return self.cast(given.value, onnx_type(dtype or given.dtype))
        if isinstance(given, Stored):
            return self.weight(given.to(dtype or given.dtype))
        if not isinstance(given, torch.Tensor):
            given = torch.tensor(given, dtype=torch.float64 if isinstance(given, float) else None)
        return self._fixed(given.to(dtype or given.dtype))

    def weight(self, stored: Stored) -> ir.Value:
        key = (stored.source.key, stored.dtype)
        if key in self._known:
            return self._known[key]
        if stored.ndim == 2 and (stored.source.transposed((1, 0)).key, stored.dtype) in self._known:  # a tied head
            return self.op("Transpose", self.weight(stored.t()), perm=[1, 0])
        tensor: ir.TensorProtocol = Converted(stored.source, onnx_type(stored.dtype))
        if stored.ndim < 2:
            tensor = ir.Tensor(tensor.numpy(), tensor.dtype)
        value = self._known[key] = self.named(stored.label, tensor)
        self.keys[value] = stored.keys
        return value

    def named(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        """Adds an initializer, with a number after its name if that is taken."""
        taken, tensor.name = self.model.graph.initializers, name
        while tensor.name in taken:
            tensor.name = f"{name}_{next(self._numbers)}"
        return ir.tape.Tape(self.model.graph).initializer(tensor)

    def _fixed(self, tensor: torch.Tensor) -> ir.Value:
        """Stores a tensor that the code has computed without the model's inputs."""
        for axis in [axis for axis, size in enumerate(tensor.shape) if self.is_open(size)]:
            first = tensor.narrow(axis, 0, 1)
            is_same = (tensor == first).movedim(axis, 0).reshape(tensor.shape[axis], -1).all(dim=1)
            count = int(is_same.cumprod(0).sum())
            if count < _SHORTEST_CONTEXT:
                raise Untraceable("it counts the tokens of one step, and would start again in the next")
            value = self.op("Identity", self._fixed(first))
            self.limits[value] = count, "its scales change with the position after that"
            return value
        dtype = onnx_type(tensor.dtype)
        array = tensor.contiguous().reshape(-1).view(torch.uint8).numpy().view(dtype.numpy()).reshape(tensor.shape)
        if array.size == 1:
            return self.constant(array, dtype)
        return self.named(f"{self.prefix.strip('/')}.constant", ir.Tensor(array.copy(), dtype))

    def constant(self, contents: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        array = np.asarray(contents, dtype.numpy())
        key = (array.tobytes(), array.shape, dtype)
        if key not in self._known:
            self._known[key] = super().constant(array, dtype)
        return self._known[key]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        earlier = producer_of(value, "Cast")
        if earlier is not None and self.dtype(operand(earlier, 0)) == dtype and keeps_values(earlier):
            return operand(earlier, 0)
        if self.dtype(value) == dtype:
            return value
        if (value, dtype) not in self._known:
            self._known[value, dtype] = super().cast(value, dtype)
        return self._known[value, dtype]

    def sizes(self, shape: Sequence[int]) -> ir.Value:
        """Returns a shape as a vector. Its open sizes are measured on the model's inputs."""
        key = ("sizes", *shape)
        if not any(map(self.is_open, shape)):
            return self.constant(list(shape))
        if key not in self._known:
            if len(shape) == 1:
                self._known[key] = self._open_size(shape[0])
            else:
                self._known[key] = self.op("Concat", *(self.sizes([size]) for size in shape), axis=0)
        return self._known[key]

    def _open_size(self, size: int) -> ir.Value:
        if size in self._measured:
            measured, axis = self._measured[size]
            return self.op("Shape", measured, dtype=ir.DataType.INT64, start=axis, end=axis + 1)
        _, (prime, *_) = self._factors(size)
        return self.op("Mul", self.sizes([prime]), self.sizes([size // prime]))

    def reshaped(self, tensor: torch.Tensor, shape: Sequence[int]) -> ir.Value:
        value, own = self.value(tensor), tuple(tensor.shape)
        earlier = producer_of(value, "Reshape")
        if earlier is not None and "sizes" in operand(earlier, 0).meta:
            value = operand(earlier, 0)
            own = value.meta["sizes"]
        if own == tuple(shape):
            return value
        wanted = list(shape)
        moved = [axis for axis, size in enumerate(shape) if self.is_open(size) and own[axis : axis + 1] != (size,)]
        if len(moved) > 1:
            return self.op("Reshape", value, self.sizes(shape))
        for axis, size in enumerate(shape):
            if self.is_open(size):
                wanted[axis] = -1 if axis in moved else 0
        return self.op("Reshape", value, self.constant(wanted))

    def transposed(self, tensor: torch.Tensor, order: Sequence[int]) -> ir.Value:
        value, order = self.value(tensor), [axis % tensor.ndim for axis in order]
        earlier = producer_of(value, "Transpose")
        long_axes = [axis for axis in order if tensor.shape[axis] > 1]
        if earlier is not None:
            value, order = operand(earlier, 0), [attribute(earlier, "perm")[axis] for axis in order]
        elif long_axes == sorted(long_axes):
            return self.reshaped(tensor, [tensor.shape[axis] for axis in order])
        if order == sorted(order):
            return value
        return self.op("Transpose", value, perm=order)

    def expanded(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Expand", value, self.sizes(shape))


def unused_primes(candidates: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """Returns the candidates that divide none of the sizes."""
    product = math.lcm(*filter(None, sizes))
    return [prime for prime in candidates if product % prime]
