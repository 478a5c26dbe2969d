"""The records of a checkpoint's folder, with digests that show any damage to them or to the files that they name."""

from __future__ import annotations

import contextlib
import hashlib
import json
import threading
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from onnx_qmoe.errors import InputError, OutputError
from onnx_qmoe.io.earlier import content_digest
from onnx_qmoe.io.staging import identity
from onnx_qmoe.io.syncing import sync_file, sync_folder
from onnx_qmoe.machine import thread_count

DRAFT_SUFFIX = ".draft"
RECORDS = "records.json"
_CHECKSUM = "checksum"


def damaged(checkpoint: Path, file: Path, fault: str) -> InputError:
    return InputError(
        f"--checkpoint: {checkpoint} is damaged, and cannot be continued: {file.relative_to(checkpoint)} {fault}; "
        "name another folder to start again, or delete this one if it holds nothing of yours"
    )


@contextlib.contextmanager
def reading(checkpoint: Path, file: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise damaged(checkpoint, file, "is missing") from None
    except OSError as error:
        raise damaged(checkpoint, file, f"cannot be read ({error.strerror})") from None


@contextlib.contextmanager
def writing(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"--checkpoint: cannot write to {checkpoint}: {error.strerror or error}; make room or mend its disk, and "
            "run the same command again to continue"
        ) from None


def checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def save_sealed(file: Path, content: Mapping[str, Any]) -> None:
    """Replaces a JSON file in one step, which is on the disk on return."""
    draft = file.with_suffix(DRAFT_SUFFIX)
    draft.write_text(json.dumps({**content, _CHECKSUM: checksum(content)}), encoding="utf-8")
    sync_file(draft)
    draft.replace(file)
    sync_folder(file.parent)


def read_json(checkpoint: Path, file: Path) -> dict[str, Any]:
    with reading(checkpoint, file):
        text = file.read_bytes()
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise damaged(checkpoint, file, "is cut off or changed") from None


def read_sealed(checkpoint: Path, file: Path) -> dict[str, Any]:
    """What `save_sealed` wrote."""
    content = read_json(checkpoint, file)
    sealed_as = content.pop(_CHECKSUM, None)
    if sealed_as != checksum(content):
        raise damaged(checkpoint, file, "has changed")
    return content


class Ledger:
    """One file holds all the records, so none can go missing alone. `owner` says whose work they are.

    Raises unless the records that the folder has, and their files, are as they were written.
    """

    def __init__(self, folder: Path, owner: str) -> None:
        self.checkpoint = folder.parent
        self._folder, self._owner = folder, owner
        self._records: dict[str, Any] = {}
        self._digests: dict[str, dict[str, str]] = {}  # of each record's files, by their names
        self._checked: dict[Path, list[int] | None] = {}  # each of those files' identity when it had that digest
        self._lock = threading.RLock()
        if (folder / RECORDS).exists():
            self._load_and_verify()
        else:
            self._create()

    def _create(self) -> None:
        with writing(self.checkpoint):
            self._folder.mkdir(exist_ok=True)
            self._save()
            sync_folder(self.checkpoint)

    def _load_and_verify(self) -> None:
        content = read_sealed(self.checkpoint, self._folder / RECORDS)
        if content["owner"] != self._owner:
            raise damaged(self.checkpoint, self._folder, "is from other work")
        self._records, self._digests = content["records"], content["digests"]
        expected = {self._folder / name: digest for files in self._digests.values() for name, digest in files.items()}
        with ThreadPoolExecutor(thread_count()) as pool:
            list(pool.map(self._verify, expected, expected.values()))

    def _verify(self, file: Path, digest: str) -> None:
        with reading(self.checkpoint, file):
            self._checked[file] = identity(file)
            if content_digest(file) != digest:
                raise damaged(self.checkpoint, file, "is cut off or changed")

    def get(self, name: str) -> Any:
        return self._records.get(name)

    def add(self, name: str, contents: Any, files: Collection[Path]) -> None:
        """The files reach the disk before the record that names them."""
        with writing(self.checkpoint):
            with ThreadPoolExecutor(thread_count()) as pool:
                synced = pool.map(sync_file, files)
                digests = {self._name(file): content_digest(file) for file in files}
                list(synced)
            for folder in {self._folder, *(file.parent for file in files)}:
                sync_folder(folder)
            with self._lock:
                self._drop(name)
                self._records[name], self._digests[name] = contents, digests
                self._checked |= {file: identity(file) for file in files}
                self._save()

    def remove(self, name: str) -> None:
        with self._lock, writing(self.checkpoint):
            if name in self._records:
                self._drop(name)
                self._save()

    def release(self, file: Path) -> None:
        """Removes the record that names a file which is about to be written again."""
        with self._lock:
            if file in self._checked:
                self.remove(next(name for name, files in self._digests.items() if self._name(file) in files))

    def require_unchanged(self, file: Path) -> None:
        """A run may take hours, in which its checkpoint lies open to other programs."""
        if identity(file) != self._checked[file]:
            raise damaged(self.checkpoint, file, "was changed or removed during this run")

    def _name(self, file: Path) -> str:
        return file.relative_to(self._folder).as_posix()

    def _drop(self, name: str) -> None:
        self._records.pop(name, None)
        for file in self._digests.pop(name, ()):
            del self._checked[self._folder / file]

    def _save(self) -> None:
        content = {"owner": self._owner, "records": self._records, "digests": self._digests}
        save_sealed(self._folder / RECORDS, content)
