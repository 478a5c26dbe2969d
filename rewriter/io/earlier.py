"""Recognises what an earlier run wrote, which alone may be removed."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx_qmoe.errors import InputError
from onnx_qmoe.io.load import parse
from onnx_qmoe.io.metadata import METADATA_KEY, read_record
from onnx_qmoe.io.needed import read_settings
from onnx_qmoe.io.staging import data_path
from onnx_qmoe.io.syncing import files_under

EXPORT_RECORD = ".qmoe-export.json"
_DERIVED = (".resident", ".popularity")  # the files that a `cuda` folder has beside its decoder
_DIGITS = 16
_REPORT_HEAD = re.compile(
    rb'\s*\{\s*"report_version":\s*\d+,\s*"onnx_qmoe_version"|<!doctype html>.*<title>onnx-qmoe [a-z]+</title>'
)


def is_our_report(path: Path) -> bool:
    """Whether we wrote this report. An empty file counts too, since scripts make one to reserve a name."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return not head or bool(_REPORT_HEAD.match(head))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


def _name_digest(path: Path, folder: Path) -> str:
    return _digest(os.fsencode(path.relative_to(folder).as_posix()))


def content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]


def folder_record(
    folder: Path, rewritten: Iterable[Path], copied: Iterable[Path], edited: Mapping[Path, bytes]
) -> dict[str, str | None]:
    """Lists a folder's files for its models' metadata: a digest of each name, and of the content if it is a copy."""
    record: dict[str, str | None] = {_name_digest(path, folder): None for path in rewritten}
    record |= {_name_digest(path, folder): content_digest(path) for path in copied}
    return record | {_name_digest(path, folder): _digest(content) for path, content in edited.items()}


def record_export(folder: Path) -> None:
    """Writes a list of a float export's files into it, without the data files, which their graphs name."""
    files = set(files_under(folder))
    for graph in [file for file in files if file.suffix == ".onnx"]:
        files -= _read_model(graph).data
    record = folder_record(folder, [], sorted(files), {})
    (folder / EXPORT_RECORD).write_text(json.dumps(record), encoding="utf-8")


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


def _unchanged(record: Mapping[str, Any], folder: Path, files: Iterable[Path]) -> set[Path]:
    """Selects the files that have the content which the record gives for their names."""
    digests = {file: record.get(_name_digest(file, folder)) for file in files}
    return {file for file, digest in digests.items() if digest and file.is_file() and digest == content_digest(file)}


def _exported(output: Path, present: Collection[Path]) -> set[Path]:
    """Selects the unchanged files of an export that was kept in this folder, without its models' data."""
    record = output / EXPORT_RECORD
    if record not in present:
        return set()
    return {record, *_unchanged(read_settings(record), output, present)}


def stale_files(output: Path, present: Collection[Path], written: Collection[Path]) -> set[Path]:
    """Selects the files that an earlier run wrote for this output, and that `written` does not replace."""
    graphs = [path for path in present if path == output or path.suffix.lower() == ".onnx"]
    models = {path: _read_model(path) for path in graphs if path.is_relative_to(output)}
    exported = _exported(output, present)
    stale = set(exported)
    for path, model in models.items():
        listed = model.record.get("folder")
        # The model's own name is listed only if that run's output was this very folder.
        if isinstance(listed, dict) and path != output and _name_digest(path, output) in listed:
            stale.add(path)
            stale |= _unchanged(listed, output, set(present) - set(written))
        is_ours = bool(model.record) or path in exported
        if is_ours and (path in stale or path in written):
            own_name = data_path(path).stem  # a model that was renamed shares the data of another
            stale |= {file for file in model.data if file in present and file.name.startswith(own_name)}
            stale |= {path.with_name(path.name + suffix) for suffix in _DERIVED}.intersection(present)
    stale -= set(written)
    for path in graphs:
        if stale and path not in stale and path not in written:
            stale -= (models.get(path) or _read_model(path)).data
    return stale
