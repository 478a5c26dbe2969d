"""Tensors in data files. No file stays open for long or is mapped, so their number does not matter."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.io.handles import opened_at
from onnx_qmoe.rules.graph.nodes import nodes_of, subgraphs_of
from onnx_qmoe.rules.graph.views import Unpacked, View, Weight


class FileTensor(ir.ExternalTensor):
    """An external tensor whose place has been checked. onnx-ir's own refuses links, which are ordinary."""

    __slots__ = ("file",)

    def __init__(self, file: Path, offset: int, like: ir.TensorProtocol, location: str | None = None) -> None:
        base_dir: str | os.PathLike[str] = file.parent
        if isinstance(like, ir.ExternalTensor) and location:
            base_dir = like.base_dir
        super().__init__(
            location or file.name,
            offset,
            like.nbytes,
            like.dtype,
            shape=like.shape if isinstance(like, ir.ExternalTensor) else ir.Shape(like.shape.numpy()),
            name=like.name or "",
            doc_string=like.doc_string,
            metadata_props=dict(like.metadata_props) or None,
            base_dir=base_dir,
        )
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return file_tensor, (self.file, self.offset or 0, self.dtype, self.shape.numpy(), self.name)

    def run_of(self, elements: range) -> FileTensor:
        """Returns some consecutive elements as a flat tensor."""
        offset = (self.offset or 0) + int(elements.start * self.dtype.itemsize)
        return file_tensor(self.file, offset, self.dtype, [len(elements)], self.name)

    def tobytes(self) -> bytes:
        return read_bytes(self, 0, self.nbytes).tobytes()

    def tofile(self, file: Any) -> None:
        file.write(self.tobytes())

    def numpy(self) -> np.ndarray:
        if self.dtype.bitwidth >= 8:
            return read_bytes(self, 0, self.nbytes).view(self.dtype.numpy()).reshape(self.shape.numpy())
        proto = onnx.TensorProto(data_type=self.dtype.value, dims=self.shape.numpy(), raw_data=self.tobytes())
        return ir.serde.TensorProtoTensor(proto).numpy()

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return self.numpy().__array__(dtype)


def file_tensor(file: Path, offset: int, dtype: ir.DataType, shape: Sequence[int], name: str | None) -> FileTensor:
    like = ir.ExternalTensor(file.name, offset, None, dtype, shape=ir.Shape(shape), name=name or "")
    return FileTensor(file, offset, like)


class Computed(ir.LazyTensor):
    """A tensor of which any part can be computed without the rest. It takes no memory until then."""

    def __init__(self, dtype: ir.DataType, shape: Sequence[int], name: str | None) -> None:
        super().__init__(self._whole, dtype, ir.Shape(shape), name=name)

    def _whole(self) -> ir.TensorProtocol:
        elements = np.empty(self.size, self.dtype.numpy())
        self.read_into(elements, 0)
        return ir.Tensor(elements.reshape(self.shape.numpy()), self.dtype)

    def read_into(self, out: np.ndarray, first: int) -> None:
        """Fills a flat array with the elements from number `first` on."""
        raise NotImplementedError

    def stored_form(self, view: View) -> Weight | None:
        """Returns a view of it as codes and scales, if it is decoded from those."""
        return None


def is_on_disk(tensor: ir.TensorProtocol) -> bool:
    return isinstance(tensor, (FileTensor, Computed))


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def memory_of(tensor: ir.TensorProtocol) -> np.ndarray:
    """Returns the bytes of a tensor that is not in a file, without a copy where it is an array."""
    if isinstance(tensor, Unpacked):
        return memory_of(tensor.packed)
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return bytes_of(tensor.numpy())


def byte_range(tensor: ir.TensorProtocol, start: int, stop: int) -> np.ndarray:
    """Returns some of a tensor's bytes: read from its file, or as a view of its memory."""
    if is_on_disk(tensor):
        return read_bytes(tensor, start, stop - start)
    return memory_of(tensor)[start:stop]


def read_bytes(tensor: ir.TensorProtocol, start: int, count: int, out: np.ndarray | None = None) -> np.ndarray:
    """Copies `count` of a tensor's bytes into `out`, or into a new array."""
    if isinstance(tensor, Unpacked):
        return read_bytes(tensor.packed, start, count, out)
    if out is None:
        out = np.empty(count, np.uint8)
    out = out[:count]
    if isinstance(tensor, Computed):
        elements = out.view(tensor.dtype.numpy())
        tensor.read_into(elements, start // elements.itemsize)
        return out
    if not isinstance(tensor, FileTensor):
        out[:] = memory_of(tensor)[start : start + count]
        return out
    try:
        with opened_at(tensor.file, (tensor.offset or 0) + start, "r") as file:
            done = 0
            while done < count:
                got = file.readinto(out[done:].data)
                if not got:
                    raise InputError(f"{tensor.file} ends inside tensor '{tensor.name}'; did it change just now?")
                done += got
    except OSError as error:
        raise InputError(f"cannot read {tensor.file}: {error.strerror}") from None
    return out


def leading_part(tensor: ir.TensorProtocol, some: range, count: int) -> ir.TensorProtocol:
    """Returns `some` of the tensor's `count` equal parts, flattened and not copied."""
    start, stop = (tensor.size // count * edge for edge in (some.start, some.stop))
    if not isinstance(tensor, FileTensor):
        return ir.Tensor(tensor.numpy().ravel()[start:stop], tensor.dtype, name=tensor.name)
    return tensor.run_of(range(start, stop))


def all_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for body in (model.graph, *model.functions.values()) for node in nodes_of(body)]


def replace_tensors(model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Passes every initializer and tensor attribute, in subgraphs and functions too, through `replace`."""
    graphs = [model.graph]
    for node in all_nodes(model):
        if node.attributes.data:
            graphs += subgraphs_of(node)
            for found in [each for each in node.attributes.data.values() if each.type == ir.AttributeType.TENSOR]:
                if found.is_ref():
                    continue
                new = replace(found.value)
                if new is not found.value:
                    node.attributes[found.name] = ir.AttrTensor(found.name, new, found.doc_string)
    for graph in graphs:
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)


def tensors_of(model: ir.Model) -> list[ir.TensorProtocol]:
    found: dict[int, ir.TensorProtocol] = {}
    replace_tensors(model, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


def own_copy(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Wraps the same data in a new tensor, since serializing renames a tensor after its value."""
    if isinstance(tensor, ir.serde.TensorProtoTensor) and tensor.dtype.bitwidth >= 8:
        return ir.Tensor(tensor.numpy(), tensor.dtype, name=tensor.name, doc_string=tensor.doc_string)
    return copy.copy(tensor)
