"""Loads a model without its weights, and turns every way in which a file can be bad into one clear line."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TypeAlias

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnx_qmoe.editing.copying import ModelCopy
from onnx_qmoe.errors import InputError
from onnx_qmoe.io.inline import OWN_FILE, parse_without_weights
from onnx_qmoe.io.tensors import Computed, FileTensor, file_tensor, own_copy, replace_tensors, tensors_of
from onnx_qmoe.io.tidy import tidy
from onnx_qmoe.text import first_line, size

ModelLike: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | ir.Model"

LARGEST_GRAPH_FILE = 2**31  # protobuf's limit
MOST_ELEMENTS = 2**40
MOST_AXES = 32
_LARGE_INLINE = 1 << 16
# onnx-ir skips any other key, and would read a tensor whose "offset" is misspelt from the start of the file.
_DATA_KEYS = ("location", "offset", "length", "checksum", "basepath", "prepacked")
CONVERT = "`onnx-qmoe convert NAME|CHECKPOINT -o FOLDER`"
_AGAIN = "download or export the model again"


@dataclasses.dataclass(eq=False)
class Loaded:
    """A checked model whose weights are still on the disk, and where it came from."""

    source: ModelLike
    model: ir.Model
    path: Path | None
    files: set[Path]  # every file that the model is made of, with links resolved
    nbytes: int
    notes: list[str] = dataclasses.field(default_factory=list)  # on what loading changed
    is_written: bool = True  # to its path
    label: str | None = None  # what the user knows it as, if that is not its path

    @property
    def folder(self) -> Path | None:
        return self.path and self.path.parent

    @property
    def file(self) -> Path | None:
        """The graph's file, if there is one that the runtime can open."""
        return self.path if self.is_written else None

    @property
    def names(self) -> set[str]:
        """The names that the same files have in the model's folder."""
        names = {os.fspath(tensor.location) for tensor in tensors_of(self.model) if isinstance(tensor, FileTensor)}
        if self.path is not None:
            names.add(self.path.name)
        return names


def path_of(source: ModelLike) -> Path | None:
    """Returns the path that was given, or None for a model in memory."""
    if isinstance(source, (onnx.ModelProto, ir.Model)):
        return None
    return Path(source)


def load(source: ModelLike) -> Loaded:
    """Makes a private, checked copy of the model. The caller's own is not changed."""
    path = path_of(source)
    label = str(path or "the model")
    if isinstance(source, ir.Model):
        model = ModelCopy(source, {}).model
        replace_tensors(model, own_copy)
    elif isinstance(source, onnx.ModelProto):
        model = _deserialize(copy.deepcopy(source), label)
    else:
        model = _deserialize(parse(Path(source)), label)
    checker = _TensorChecker(path, label, has_folder=not isinstance(source, onnx.ModelProto))
    replace_tensors(model, checker.check)
    notes = tidy(model, label)
    if path is None:
        return Loaded(source, model, None, set(checker.sizes), checker.total, notes)
    files = {*checker.sizes, path.resolve()}
    return Loaded(source, model, path, files, sum(file.stat().st_size for file in files), notes)


def traced_model(model: ir.Model, path: Path, files: set[Path]) -> Loaded:
    """Wraps a model of our own, which belongs at `path` and whose weights are in other `files`."""
    nbytes = sum(tensor.nbytes for tensor in tensors_of(model))
    return Loaded(path, model, path, files, nbytes, is_written=False)


def serialize(model: ir.Model) -> onnx.ModelProto:
    try:
        return ir.serde.serialize_model(model)
    except ir.serde.SerdeError as error:
        raise InputError(f"the model is not valid ONNX: {_root_cause(error)}; {_AGAIN}") from None


def serialize_without_computed(model: ir.Model) -> tuple[bytes, dict[str, Computed]]:
    """Serializes a model, and returns apart the initializers that would have to be computed for that."""
    initializers = model.graph.initializers
    apart = {name: value.const_value for name, value in initializers.items() if isinstance(value.const_value, Computed)}
    try:
        for name, tensor in apart.items():
            initializers[name].const_value = file_tensor(Path("computed"), 0, tensor.dtype, tensor.shape.numpy(), name)
        return serialize(model).SerializeToString(deterministic=True), apart
    finally:
        for name, tensor in apart.items():
            initializers[name].const_value = tensor


def deserialize_with_computed(graph: bytes, apart: Mapping[str, Computed]) -> ir.Model:
    model = ir.serde.deserialize_model(onnx.load_from_string(graph))
    for name, tensor in apart.items():
        model.graph.initializers[name].const_value = tensor
    return model


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return first_line(error, 160)


def other_format(head: bytes) -> str | None:
    """Says what a file is, and what to do, if its first bytes show that it is no ONNX model."""
    if not head:
        return f"is empty; {_AGAIN}"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if head.startswith(b"GGUF"):
        return f"is a GGUF file, made for llama.cpp; run {CONVERT} on the Hugging Face model that it was made from"
    if head[4:8] == b"ORTM":
        return "is in ONNX Runtime's .ort format; pass the .onnx model that it was made from"
    if head[5:10] == b'\0\0\0{"':
        return f"is a safetensors checkpoint, which has no graph; run {CONVERT} on its folder"
    if head.startswith(b"PK\3\4") and b"data.pkl" in head:
        return f"is a PyTorch checkpoint, which has no graph; save it as safetensors, and run {CONVERT} on its folder"
    return None


def parse(path: Path) -> onnx.ModelProto:
    """Parses a graph file, or raises InputError with the reason why it cannot."""
    try:
        if not path.exists():
            remedy = "check the path"
            if len(path.parts) == 2 and not path.is_absolute() and path.suffix.lower() != ".onnx":
                remedy += f", or for a Hugging Face name run {CONVERT}"
            raise InputError(f"{path} does not exist; {remedy}")
        if not path.is_file():
            raise InputError(f"{path} is not a regular file; check the path")
        with path.open("rb") as file:
            problem = other_format(file.read(128))
        if problem:
            raise InputError(f"{path} {problem}")
        if path.stat().st_size >= LARGEST_GRAPH_FILE:
            raise InputError(f"{path} is larger than an ONNX graph can be; pass the .onnx file, not its data")
        return parse_without_weights(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, UnicodeDecodeError):
        raise InputError(f"{path} is cut off, nested too deeply or not an ONNX model; {_AGAIN}") from None


def _deserialize(proto: onnx.ModelProto, label: str) -> ir.Model:
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{label} is cut off or not an ONNX model: it has no outputs or no opsets; {_AGAIN}")
    if proto.graph.sparse_initializer:
        raise InputError(f"{label} has sparse initializers, which would be lost; store them as dense tensors")
    for tensor in proto.graph.initializer:
        odd = [entry.key for entry in tensor.external_data if not str(entry.key).startswith(_DATA_KEYS)]
        if odd:
            raise InputError(f"{label}: the place of tensor '{tensor.name}' has the unknown key {odd[0]!r}; {_AGAIN}")
    try:
        return ir.serde.deserialize_model(proto)
    except (ir.serde.SerdeError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{label} is not valid ONNX: {_root_cause(error)}; {_AGAIN}") from None


class _TensorChecker:
    """Checks that each tensor holds what it declares, and that its data file lies beside the model."""

    def __init__(self, path: Path | None, label: str, has_folder: bool) -> None:
        self.path, self.label, self.has_folder = path, label, has_folder
        self.sizes: dict[Path, int] = {}
        self.total = 0
        self.locate = functools.cache(self._locate)

    def bad(self, tensor: ir.TensorProtocol, problem: str) -> InputError:
        return InputError(f"{self.label}: tensor '{tensor.name}' {problem}; {_AGAIN}")

    def check(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        try:
            shape, dtype = tensor.shape.numpy(), tensor.dtype
            if len(shape) > MOST_AXES or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MOST_ELEMENTS:
                raise self.bad(tensor, f"declares the impossible shape {first_line(str(list(shape)), 60)}")
            if dtype == ir.DataType.STRING:
                return tensor
            self.total += tensor.nbytes
            if isinstance(tensor, ir.ExternalTensor):
                return self._external(tensor)
            if isinstance(tensor, ir.serde.TensorProtoTensor):
                # Reading checks the size. A large one is kept, since protobuf copies it on every access.
                array = tensor.numpy()
                if array.size > _LARGE_INLINE:
                    return own_copy(tensor)
        except (ValueError, TypeError, AssertionError) as error:
            raise self.bad(tensor, f"does not hold what its type and shape declare ({first_line(error, 80)})") from None
        return tensor

    def _external(self, tensor: ir.ExternalTensor) -> FileTensor:
        location, offset = os.fspath(tensor.location), tensor.offset or 0
        file = self._file_of(tensor)
        if location == OWN_FILE and self.path:
            location = self.path.name
        if file not in self.sizes:
            self.sizes[file] = file.stat().st_size
        held = self.sizes[file]
        if tensor.length not in (None, 0, tensor.nbytes):
            raise self.bad(tensor, f"declares {tensor.length} bytes, but its shape needs {tensor.nbytes}")
        if offset < 0 or offset + tensor.nbytes > held:
            with file.open("rb") as data:
                if data.read(64).startswith(b"version https://git-lfs"):
                    raise InputError(f"{location} is a Git LFS pointer, not the file itself; run `git lfs pull`")
            raise self.bad(tensor, f"ends at {size(offset + tensor.nbytes)}, but {location} has only {size(held)}")
        return FileTensor(file, offset, tensor, location)

    def _file_of(self, tensor: ir.ExternalTensor) -> Path:
        if isinstance(tensor, FileTensor):
            return tensor.file
        return self.locate(os.fspath(tensor.location), os.fspath(tensor.base_dir))

    def _locate(self, location: str, base: str) -> Path:
        if not self.has_folder:
            raise InputError(f"the model's data is in '{location}', in a folder that it does not know; pass its path")
        if location == OWN_FILE and self.path:
            return self.path.resolve()
        folder = Path(base).resolve()
        if self.path is not None:
            folder = self.path.absolute().parent.resolve()
        file = Path(os.path.realpath(folder / location))
        absolute = PurePosixPath(location).is_absolute() or PureWindowsPath(location).drive
        climbs = os.path.normpath(location).startswith(os.pardir + os.sep)
        if absolute or climbs or not is_inside(file, folder):
            raise InputError(f"{self.label} keeps data in '{location}', outside its folder; move the data beside it")
        if not file.is_file():
            raise InputError(f"{self.label} needs its data file '{location}', which is missing; copy it beside it")
        if not os.access(file, os.R_OK):
            raise InputError(f"cannot read {file}: permission denied")
        return file


def is_inside(file: Path, folder: Path) -> bool:
    """Whether a resolved path is in a resolved folder. The blobs that a Hugging Face snapshot links to count too."""
    if file.is_relative_to(folder):
        return True
    repositories = [parent.parent for parent in folder.parents if parent.name == "snapshots"]
    return any(file.is_relative_to(root / "blobs") for found in repositories for root in (found, found.parent))
