"""Writes a spliced model: its data through the stream, and then its graph."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_qmoe.editing.copying import ModelCopy
from onnx_qmoe.io.datafile import DataFile, Shards
from onnx_qmoe.io.load import Loaded, serialize
from onnx_qmoe.io.staging import data_path, data_paths, require_disk_space
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.quantization.device import Device, choose_device
from onnx_qmoe.quantization.jobs import Job
from onnx_qmoe.quantization.stream import stream


def write_model(
    model: ir.Model,
    jobs: Sequence[Job],
    path: Path,
    device: Device,
    progress: ProgressCallback | None,
    max_shard_size: int | None = None,
) -> int:
    """Write the model to `path`, which must be in a staging folder, and return the bytes written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    data = DataFile(data_path(path.resolve()))
    if max_shard_size is not None:
        data = Shards(path.resolve(), max_shard_size)
        for earlier in data_paths(path, is_sharded=True):  # an attempt with other types may have made more
            earlier.unlink(missing_ok=True)
    data.lay_out(model)
    graph = serialize(model).SerializeToString(deterministic=True)
    require_disk_space(path.parent, data.nbytes + len(graph))
    data.create()
    stream(jobs, data.copies, device, progress)
    path.write_bytes(graph)
    return data.nbytes + len(graph)


def write_float_model(model: ir.Model, path: Path, progress: ProgressCallback | None) -> None:
    """Write a model that needs no quantizing, and leave it as it is."""
    write_model(ModelCopy(model, {}).model, [], path, choose_device("cpu"), progress)


def write_graph(loaded: Loaded) -> None:
    """Write a staged model's graph again, over the data that it has."""
    assert loaded.file is not None
    loaded.file.write_bytes(serialize(loaded.model).SerializeToString(deterministic=True))
