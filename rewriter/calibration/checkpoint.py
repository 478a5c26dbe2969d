"""`--checkpoint DIR`: a folder that belongs to one model, one calibration set and one choice of options."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from filelock import FileLock, Timeout

from onnx_qmoe.calibration.data import Batches
from onnx_qmoe.errors import OutputError, UsageError
from onnx_qmoe.files.load import serialize
from onnx_qmoe.files.tensors import FileTensor, bytes_of, read_bytes, tensors_of
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import Replacement

_MANIFEST, _DRAFT, _LOCK = "checkpoint.json", "checkpoint.draft", "checkpoint.lock"
_CHUNK_BYTES = 4 << 20


def model_digest(model: ir.Model) -> str:
    """Of every byte, since a fine-tuned model has the same graph and the same sizes."""

    def chunk_digest(chunk: tuple[ir.TensorProtocol, int]) -> bytes:
        tensor, start = chunk
        return hashlib.sha256(read_bytes(tensor, start, min(_CHUNK_BYTES, tensor.nbytes - start)).data).digest()

    in_files = [tensor for tensor in tensors_of(model) if isinstance(tensor, FileTensor)]
    chunks = [(tensor, start) for tensor in in_files for start in range(0, tensor.nbytes, _CHUNK_BYTES)]
    with ThreadPoolExecutor(thread_count()) as pool:
        weights = b"".join(pool.map(chunk_digest, chunks))
    return hashlib.sha256(serialize(model).SerializeToString(deterministic=True) + weights).hexdigest()


def data_digest(attempts: Iterable[Batches]) -> str:
    digest = hashlib.sha256()
    for batches in attempts:
        for feeds in batches.feeds:
            for name, array in feeds.items():
                digest.update(f"{name}{array.shape}".encode())
                digest.update(bytes_of(np.ascontiguousarray(array)).data)
    return digest.hexdigest()


def formats_digest(replacements: Iterable[Replacement]) -> str:
    return hashlib.sha256(", ".join(str(each.precision) for each in replacements).encode()).hexdigest()


@contextlib.contextmanager
def claimed(folder: Path, identity: Mapping[str, Any]) -> Iterator[None]:
    """Each key of `identity` names, for a message, something that the folder's work depends on."""
    manifest, lock = folder / _MANIFEST, FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not manifest.exists() and {path.name for path in folder.iterdir()} - {_DRAFT, _LOCK}:
            raise UsageError(f"--checkpoint: {folder} holds other files; name an empty or a new folder")
        lock.acquire()
    except Timeout:
        raise UsageError(f"--checkpoint: another run is using {folder}") from None
    except OSError as error:
        raise OutputError(f"--checkpoint: cannot use {folder}: {error.strerror}") from None
    try:
        if manifest.exists():
            _require_same(manifest, identity)
        else:
            (folder / _DRAFT).write_text(json.dumps(identity, indent=1), encoding="utf-8")
            (folder / _DRAFT).replace(manifest)
        yield
    finally:
        lock.release()


def _require_same(manifest: Path, identity: Mapping[str, Any]) -> None:
    try:
        recorded = dict(json.loads(manifest.read_bytes()))
    except (ValueError, TypeError):
        recorded = {}
    differing = [name for name, value in identity.items() if recorded.get(name) != value]
    if differing:
        remedy = "run the same command again, or name another folder"
        raise UsageError(f"--checkpoint: {manifest.parent} was made with another {differing[0]}; {remedy}")
