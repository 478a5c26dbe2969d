"""Recognises what an earlier run wrote, which alone may be removed."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx_qmoe.errors import InputError
from onnx_qmoe.files.load import parse
from onnx_qmoe.files.metadata import METADATA_KEY, read_record
from onnx_qmoe.files.staging import data_path

_DIGITS = 16
_REPORT_HEAD = re.compile(
    rb'\s*\{\s*"report_version":\s*\d+,\s*"onnx_qmoe_version"|<!doctype html>.*<title>onnx-qmoe [a-z]+</title>'
)


def is_our_report(path: Path) -> bool:
    """An empty file counts, since scripts make one to reserve a name."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return not head or bool(_REPORT_HEAD.match(head))


def _name_digest(path: Path, folder: Path) -> str:
    return hashlib.sha256(os.fsencode(path.relative_to(folder).as_posix())).hexdigest()[:_DIGITS]


def content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


def folder_record(folder: Path, rewritten: Iterable[Path], copied: Iterable[Path]) -> dict[str, str | None]:
    """For the metadata of a folder's models: a digest of each file's name, with one of its content if it is a copy."""
    record: dict[str, str | None] = {_name_digest(path, folder): None for path in rewritten}
    return record | {_name_digest(path, folder): content_digest(path) for path in copied}


class _Model(NamedTuple):
    record: Mapping[str, Any]  # empty unless we wrote it
    data: set[Path]


def _read_model(path: Path) -> _Model:
    try:
        proto = parse(path)
    except InputError:
        return _Model({}, set())
    tensors = [*proto.graph.initializer, *(each.t for node in proto.graph.node for each in node.attribute)]
    names = {str(entry.value) for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    metadata = {entry.key: entry.value for entry in proto.metadata_props}
    return _Model(read_record(metadata.get(METADATA_KEY)), {path.parent / name for name in names})


def stale_files(output: Path, present: Collection[Path], written: Collection[Path]) -> set[Path]:
    """Of the files that are present, those of an earlier run onto this output that `written` does not replace."""
    graphs = [path for path in present if path == output or path.suffix.lower() == ".onnx"]
    models = {path: _read_model(path) for path in graphs if path.is_relative_to(output)}
    stale: set[Path] = set()
    for path, model in models.items():
        listed = model.record.get("folder")
        # The model's own name is listed only if that run's output was this very folder.
        if isinstance(listed, dict) and path != output and _name_digest(path, output) in listed:
            stale.add(path)
            for other in present:
                digest = listed.get(_name_digest(other, output))
                if digest and other not in written and other.is_file() and digest == content_digest(other):
                    stale.add(other)
        if model.record and (path in stale or path in written):
            own_name = data_path(path).stem  # a model that was renamed shares the data of another
            stale |= {file for file in model.data if file in present and file.name.startswith(own_name)}
    stale -= set(written)
    for path in graphs:
        if stale and path not in stale and path not in written:
            stale -= (models.get(path) or _read_model(path)).data
    return stale
