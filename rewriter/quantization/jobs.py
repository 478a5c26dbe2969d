"""A weight tensor to quantize, and the tensors that it becomes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import Packed, Shape
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.io.datafile import Pending
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.moe.layer import Linear


class Output(NamedTuple):
    """The bytes of a tensor that one job fills."""

    tensor: Pending
    start: int
    nbytes: int


@dataclasses.dataclass(eq=False)
class Job:
    """The matrices of one projection, and where their codes and scales go."""

    matrices: Sequence[Sequence[Weight]]  # the parts of each matrix
    shape: Shape  # padded
    scheme: Scheme
    ready: Callable[[int], Packed] | None = None  # gives one matrix, where its codes are known already
    outputs: dict[str, Output] = dataclasses.field(default_factory=dict)
    largest_scales: np.ndarray = dataclasses.field(init=False)  # of each matrix, once it is quantized

    def __post_init__(self) -> None:
        self.largest_scales = np.zeros(len(self.matrices))

    def store(self, first: int, first_row: int, packed: Packed) -> None:
        """Write consecutive matrices, or some rows of one."""
        for name, array in packed.arrays().items():
            if first_row and name == "global_scales":  # a matrix has one, which its first rows bring
                continue
            tensor, start, nbytes = self.outputs[name]
            per_matrix = nbytes // len(self.matrices)
            tensor.write(start + first * per_matrix + first_row * per_matrix // self.shape[0], array)


def declare(
    jobs: Sequence[Job], name: str, shape: Sequence[int], dtype: np.dtype, fill: Callable[[Job], None]
) -> Pending:
    """Declare one array that holds the jobs' rows in order. If no file is written, reading it calls `fill`."""

    def materialize() -> ir.TensorProtocol:
        if not hasattr(pending, "place"):
            tensors = [output.tensor for output in jobs[0].outputs.values()]
            for tensor in tensors:
                tensor.place = np.empty(tensor.shape.numpy(), tensor.dtype.numpy())
            try:
                for job in jobs:
                    fill(job)
            except BaseException:
                for tensor in tensors:
                    del tensor.place
                raise
        assert isinstance(pending.place, np.ndarray)
        return ir.Tensor(pending.place, pending.dtype)

    if name == "codes":
        dtype = jobs[0].scheme.codec.code_type
    pending = Pending(materialize, ir.DataType.from_numpy(dtype), ir.Shape(shape))
    rows, start = sum(job.shape[0] for job in jobs), 0
    for job in jobs:
        job.outputs[name] = Output(pending, start, pending.nbytes * job.shape[0] // rows)
        start += job.outputs[name].nbytes
    return pending


def matrices_of(every: Sequence[Sequence[Linear]], scheme: Scheme) -> list[list[Weight]]:
    """List the parts of each expert's matrix. Gate and up rows that already alternate are read as one part."""

    def alternate(linears: Sequence[Linear]) -> bool:
        rows = [linear.rows for linear in linears]
        if rows != [slice(0, None, 2), slice(1, None, 2)] or any(linear.gain != 1 for linear in linears):
            return False
        return linears[0].operand.key == linears[1].operand.key

    if scheme.interleave and all(map(alternate, every)):
        return [[linears[0].operand] for linears in every]
    return [[linear.matrix for linear in linears] for linears in every]
