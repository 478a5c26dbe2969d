"""Builds an output out of sight and publishes it last, wholly or not at all."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import filelock

from onnx_qmoe.errors import OutputError
from onnx_qmoe.text import size

SUFFIX = ".qmoe-partial"
_LOCK = "lock"
_LONGEST_LABEL = 64  # bytes


def data_path(model: Path, shard: int | None = None) -> Path:
    """Shards have the names that Transformers.js asks for. The graph holds them in UTF-8: other bytes are spelt out."""
    name = re.sub("[\udc80-\udcff]", lambda found: f"%{os.fsencode(found[0]).hex()}", model.name)
    if shard is None:
        return model.with_name(f"{name}.data")
    return model.with_name(f"{name}_data_{shard}" if shard else f"{name}_data")


def data_paths(model: Path, is_sharded: bool) -> list[Path]:
    """The names that its data may take. The number of shards is open, so of the later ones, those that exist."""
    if not is_sharded:
        return [data_path(model)]
    first = data_path(model, 0)
    later = model.parent.glob(f"{glob.escape(first.name)}_[1-9]*")
    return [first, *sorted(path for path in later if path.name.removeprefix(f"{first.name}_").isdecimal())]


def identity(path: Path) -> list[int] | None:
    """Changes when the file is written or replaced, but not when it is moved."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def require_room(folder: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes:
        raise OutputError(f"the output needs {size(nbytes)}, but its disk has {size(free)} free; make room or use -o")


class Stage:
    """A hidden folder on the output's disk. `result` is where the model or the folder is built."""

    def __init__(self, output: Path, folder: Path) -> None:
        self.output, self._folder = output, folder
        self._new, self._old, self._journal = folder / "result", folder / "replaced", folder / "journal.json"
        self.result = self._new / output.name
        self.scratch = folder / "scratch"

    def files(self) -> list[Path]:
        """Where each staged file will go."""
        return [self.output.parent / name for name in self._names_in(self._new)]

    def _names_in(self, folder: Path) -> list[Path]:
        files = (Path(root, name) for root, _, names in os.walk(folder) for name in names)
        return self._graphs_last(file.relative_to(folder) for file in files)

    def _graphs_last(self, names: Iterable[Path]) -> list[Path]:
        return sorted(names, key=lambda name: (name.suffix.lower() == ".onnx" or name == Path(self.output.name), name))

    def publish(self, stale: Collection[Path] = ()) -> None:
        """At every moment a graph's name holds a whole model or none: graphs go first and come last."""
        if self.result.is_dir() and not os.path.lexists(self.output):
            self.result.rename(self.output)
            return
        home, names = self.output.parent, self._names_in(self._new)
        self._journal.write_text(json.dumps([[str(name), identity(self._new / name)] for name in names]))
        for name in reversed(self._graphs_last({*names, *(path.relative_to(home) for path in stale)})):
            if os.path.lexists(home / name):
                _move(home / name, self._old / name)
        for name in names:
            _move(self._new / name, home / name)
        for path in stale:
            _remove_if_empty(folder for folder in path.parents if self.output in folder.parents)

    def discard(self) -> None:
        """If publishing stopped halfway, what was there before comes back first."""
        home = self.output.parent
        if self._journal.exists():
            if self._names_in(self._new):
                with contextlib.suppress(ValueError):  # the journal is cut off, so nothing has moved
                    for name, published in reversed(json.loads(self._journal.read_text())):
                        if identity(home / name) == published:
                            (home / name).unlink()
                for name in self._names_in(self._old):
                    if not os.path.lexists(home / name):
                        _move(self._old / name, home / name)
            self._journal.unlink()
        shutil.rmtree(self._folder, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.replace(target)


def _prefix(output: Path) -> str:
    name = os.fsencode(output.name)
    if len(name) > _LONGEST_LABEL:
        return f".{hashlib.sha256(name).hexdigest()}."
    return f".{output.name}."


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Stage]:
    """Whatever happens, nothing of the stage remains, nor any folder made for an output that never came."""
    try:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_remove_if_empty, [folder for folder in output.parents if not folder.exists()])
            output.parent.mkdir(parents=True, exist_ok=True)
            place = output if output.is_dir() else output.parent  # a folder may be another disk, or a link to one
            folder = Path(tempfile.mkdtemp(SUFFIX, _prefix(output), place))
            stage = Stage(output, folder)
            cleanup.callback(stage.discard)
            cleanup.enter_context(filelock.FileLock(folder / _LOCK))
            pattern = f"{glob.escape(_prefix(output))}{'?' * 8}{SUFFIX}"
            for other in [*output.parent.glob(pattern), *output.glob(pattern)]:
                if other.name != folder.name:
                    _require_abandoned(other, output)
                    Stage(output, other).discard()
            for made in (stage.result.parent, stage.scratch):
                made.mkdir()
            yield stage
    except OSError as error:
        raise OutputError(f"cannot write {output}: {error.strerror or error}; nothing was kept") from None


def _require_abandoned(folder: Path, output: Path) -> None:
    try:
        with filelock.FileLock(folder / _LOCK, timeout=0):
            pass
    except filelock.Timeout:
        raise OutputError(f"another run is writing {output}; wait for it, or choose another output") from None


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def rehearse(output: Path) -> None:
    """Raises unless the output can be written, and clears what a killed run left of it."""
    with staged(output):
        pass
