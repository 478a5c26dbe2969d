"""A segment as a model of its own, whose weights stay in their files.

The runtime finds those by UTF-8 paths below one folder.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePath
from typing import cast

import onnx
import onnx_ir as ir
from onnx import helper

from onnx_qmoe.editing.builder import MICROSOFT
from onnx_qmoe.execution.assembling import as_it_is_stored, assembly
from onnx_qmoe.execution.cutting import Segment
from onnx_qmoe.io.datafile import DataFile, is_mappable
from onnx_qmoe.io.lazy import Converted
from onnx_qmoe.io.tensors import FileTensor

_NEWEST_IR_VERSION = 11  # later ones add only types; a runtime refuses versions newer than itself


class SegmentModel:
    """Large tensors that no file holds are written to `spill`. Shapes and metadata are left out: they cost time."""

    def __init__(self, model: ir.Model, segment: Segment, types: Mapping[ir.Value, ir.DataType], spill: Path) -> None:
        self._spill = DataFile(spill)
        self._external: list[tuple[onnx.TensorProto, FileTensor]] = []
        self._has_fused_matmul, self._transposed = MICROSOFT in model.opset_imports, set[ir.Value]()
        proto = onnx.ModelProto(ir_version=min(model.ir_version, _NEWEST_IR_VERSION))
        proto.opset_import.extend(helper.make_opsetid(*opset) for opset in model.opset_imports.items())
        proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
        proto.graph.name = "segment"
        proto.graph.input.extend(helper.make_tensor_value_info(v.name or "", types[v], None) for v in segment.inputs)
        proto.graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in segment.outputs)
        self._fill(proto.graph, segment.nodes, segment.weights)
        self.data_folder = self._locate()
        self.serialized = proto.SerializeToString()

    def _fill(self, graph: onnx.GraphProto, nodes: list[ir.Node], weights: list[ir.Value]) -> None:
        for value in weights:
            assert value.const_value is not None
            stored = self._has_fused_matmul and as_it_is_stored(value)
            if stored and self._convert(graph, stored, value.name or ""):
                self._transposed.add(value)
                continue
            if isinstance(value.const_value, Converted) and self._convert(graph, value.const_value, value.name or ""):
                continue
            tensor = graph.initializer.add()
            self._tensor(tensor, value.const_value)
            tensor.name = value.name or ""
        for node in nodes:
            proto = graph.node.add(
                op_type=node.op_type,
                domain=node.domain,
                overload=node.overload,
                input=[value.name if value else "" for value in node.inputs],
                output=[value.name for value in node.outputs],
            )
            if not self._transposed.isdisjoint(node.inputs):
                proto.op_type, proto.domain = "FusedMatMul", MICROSOFT
                proto.attribute.append(helper.make_attribute("transB", 1))
            for found in node.attributes.data.values():
                self._attribute(proto.attribute.add(), found)

    def _convert(self, graph: onnx.GraphProto, tensor: Converted, name: str) -> bool:
        """Lets the runtime put a tensor together from its files, which spares a copy on the disk, if it can."""
        recipe = assembly(tensor, name)
        if recipe is None:
            return False
        for source, stored in recipe.tensors.items():
            proto = graph.initializer.add()
            self._tensor(proto, stored)
            proto.name = source
        graph.node.extend(recipe.nodes)
        return True

    def _attribute(self, proto: onnx.AttributeProto, found: ir.Attr) -> None:
        if found.type == ir.AttributeType.TENSOR:
            proto.name, proto.type = found.name, proto.TENSOR
            self._tensor(proto.t, found.value)
        elif found.type == ir.AttributeType.GRAPH:
            proto.name, proto.type, proto.g.name, graph = found.name, proto.GRAPH, found.name, found.value
            proto.g.input.extend(map(ir.serde.serialize_value, graph.inputs))
            proto.g.output.extend(map(ir.serde.serialize_value, graph.outputs))
            self._fill(proto.g, list(graph), list(graph.initializers.values()))
        else:
            ir.serde.serialize_attribute_into(proto, found)

    def _tensor(self, proto: onnx.TensorProto, tensor: ir.TensorProtocol) -> None:
        if not is_mappable(tensor):
            tensor = self._spill.place(tensor)
        if isinstance(tensor, FileTensor):
            proto.data_type, proto.data_location = tensor.dtype, proto.EXTERNAL
            proto.dims.extend(tensor.shape.numpy())
            self._external.append((proto, tensor))
        else:
            ir.serde.serialize_tensor_into(proto, tensor)

    def _locate(self) -> Path | None:
        """Writes the spill, and names each file from the folder that they share, which it returns."""
        strays = out_of_reach({tensor.file for _, tensor in self._external}, self._spill.path)
        for index, (proto, tensor) in enumerate(self._external):
            if tensor.file in strays:
                self._external[index] = proto, cast(FileTensor, self._spill.place(tensor))
        if self._spill.copies:
            self._spill.create()
        for copy in self._spill.copies:
            copy.run()
        if not self._external:
            return None
        root = shared_folder({tensor.file for _, tensor in self._external})
        location = functools.cache(lambda file: file.relative_to(root).as_posix())
        for proto, tensor in self._external:
            place = {"location": location(tensor.file), "offset": tensor.offset or 0, "length": tensor.nbytes}
            for key, value in place.items():
                proto.external_data.add(key=key, value=str(value))
        return root


def shared_folder(files: Iterable[PurePath]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))


def _can_be_named_together(files: Collection[PurePath]) -> bool:
    try:
        depth = len(shared_folder(files).parts)
        "".join(part for file in files for part in file.parts[depth:]).encode()
    except ValueError:  # two drives, or a name that is not UTF-8
        return False
    return True


def out_of_reach(files: Collection[PurePath], spill: PurePath) -> set[PurePath]:
    """Finds the files whose tensors must be copied to `spill`, so that the rest can be named together with it."""
    if _can_be_named_together(files):
        return set()
    return {file for file in files if not _can_be_named_together([file, spill])}
