"""`--checkpoint DIR`: a folder that belongs to one model, one calibration set and one choice of options."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from filelock import FileLock, Timeout

from onnx_qmoe.calibration.data import Batches
from onnx_qmoe.calibration.ledger import (
    DRAFT_SUFFIX,
    RECORDS,
    checksum,
    damaged,
    read_json,
    read_sealed,
    save_sealed,
    writing,
)
from onnx_qmoe.calibration.store import Store
from onnx_qmoe.errors import OutputError, UsageError
from onnx_qmoe.io.load import serialize_without_computed
from onnx_qmoe.io.syncing import sync_parents
from onnx_qmoe.io.tensors import bytes_of, is_on_disk, read_bytes, tensors_of
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.text import first_line

_MANIFEST, _LOCK = "checkpoint.json", "checkpoint.lock"
_VERSION, _STORES = "version of onnx-qmoe", "stores"  # keys of the manifest
_CHUNK_BYTES = 4 << 20


def model_digest(model: ir.Model) -> str:
    """Hashes every byte, since a fine-tuned model has the same graph and the same sizes."""

    def chunk_digest(chunk: tuple[ir.TensorProtocol, int]) -> bytes:
        tensor, start = chunk
        return hashlib.sha256(read_bytes(tensor, start, min(_CHUNK_BYTES, tensor.nbytes - start)).data).digest()

    in_files = list(filter(is_on_disk, tensors_of(model)))
    chunks = [(tensor, start) for tensor in in_files for start in range(0, tensor.nbytes, _CHUNK_BYTES)]
    with ThreadPoolExecutor(thread_count()) as pool:
        weights = b"".join(pool.map(chunk_digest, chunks))
    graph, _ = serialize_without_computed(model)
    return hashlib.sha256(graph + weights).hexdigest()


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


class Checkpoint:
    """Its manifest says whose work it is, and lists the stores that hold that work. Raises if any is damaged."""

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        self._folder, self._identity = folder, identity
        self._manifest = folder / _MANIFEST
        self._stores: dict[str, Store] = {}
        self._models: dict[str, int] = {}  # the number of each store's model
        self._begun: set[int] = set()  # the models that this run has come to
        if self._manifest.exists():
            self._load()
        else:
            self._save()

    def _load(self) -> None:
        self._require_same_version()
        recorded = read_sealed(self._folder, self._manifest)
        for name, value in self._identity.items():
            if recorded.get(name) != value:
                remedy = "run the same command again, or name another folder"
                raise UsageError(f"--checkpoint: {self._folder} was made with another {name}; {remedy}")
        self._models = recorded[_STORES]
        for name in self._models:
            if not (self._folder / name / RECORDS).exists():
                raise damaged(self._folder, self._folder / name / RECORDS, "is missing")
            self._open(name)

    def _require_same_version(self) -> None:
        """Checks the version first, since another version's manifest may have another form."""
        version = read_json(self._folder, self._manifest).get(_VERSION)
        if isinstance(version, str) and version != self._identity[_VERSION]:
            raise UsageError(
                f"--checkpoint: {self._folder} was made with another version of onnx-qmoe, {first_line(version, 40)}, "
                "and cannot be continued; finish it with that version, or name another folder to start again"
            )

    def _open(self, name: str) -> None:
        owner = checksum({**self._identity, _STORES: name})
        self._stores[name] = Store(self._folder / name, lasting=True, owner=owner)

    def _save(self) -> None:
        with writing(self._folder):
            save_sealed(self._manifest, {**self._identity, _STORES: self._models})
            sync_parents(self._folder)

    def store(self, model: int, name: str) -> Store:
        """Opens the store of one attempt at a model. The first attempt must be one that the earlier runs made."""
        is_first_attempt = model not in self._begun
        self._begun.add(model)
        if name in self._stores:
            return self._stores[name]
        if is_first_attempt and model in self._models.values():
            raise UsageError(
                f"--checkpoint: {self._folder} was begun in other formats or on another provider than this run would "
                "use, and cannot be continued; run it as and where it began, or name another folder to start again"
            )
        self._open(name)
        self._models[name] = model
        self._save()
        return self._stores[name]


@contextlib.contextmanager
def opened(folder: Path, identity: Mapping[str, Any]) -> Iterator[Checkpoint]:
    """Locks and opens a checkpoint. Each key of `identity` names, for a message, what its work depends on."""
    lock = FileLock(folder / _LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _require_a_checkpoint_or_nothing(folder)
        lock.acquire()
    except Timeout:
        raise UsageError(f"--checkpoint: another run is using {folder}") from None
    except OSError as error:
        raise OutputError(f"--checkpoint: cannot use {folder}: {error.strerror}") from None
    try:
        yield Checkpoint(folder, identity)
    finally:
        lock.release()


def _require_a_checkpoint_or_nothing(folder: Path) -> None:
    manifest = folder / _MANIFEST
    if manifest.exists():
        return
    if any(folder.glob(f"*/{RECORDS}")):
        raise damaged(folder, manifest, "is missing")
    if set(folder.iterdir()) - {manifest.with_suffix(DRAFT_SUFFIX), folder / _LOCK}:
        raise UsageError(f"--checkpoint: {folder} holds other files; name an empty or a new folder")
