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
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import filelock

from onnx_qmoe.errors import OutputError
from onnx_qmoe.io.syncing import Writeback, files_under, sync_file, sync_folder, sync_parents
from onnx_qmoe.text import size

SUFFIX = ".qmoe-partial"
LOCK = "lock"
_LONGEST_LABEL = 64  # bytes

Sync = Callable[[Path], None]


def data_path(model: Path, shard: int | None = None) -> Path:
    """Names a model's data file, or one of its shards as Transformers.js expects."""
    # The graph holds the name in UTF-8, so other bytes are spelt out.
    name = re.sub("[\udc80-\udcff]", lambda found: f"%{os.fsencode(found[0]).hex()}", model.name)
    if shard is None:
        return model.with_name(f"{name}.data")
    if shard == 0:
        return model.with_name(f"{name}_data")
    return model.with_name(f"{name}_data_{shard}")


def data_paths(model: Path, is_sharded: bool) -> list[Path]:
    """Lists the names that a model's data may take: the first, and those of later shards that exist."""
    if not is_sharded:
        return [data_path(model)]
    first = data_path(model, 0)
    later = model.parent.glob(f"{glob.escape(first.name)}_[1-9]*")
    return [first, *sorted(path for path in later if path.name.removeprefix(f"{first.name}_").isdecimal())]


def identity(path: Path) -> list[int] | None:
    """Returns numbers that change when the file is written or replaced, but not when it is moved."""
    if not os.path.lexists(path):
        return None
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def require_disk_space(folder: Path, nbytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < nbytes:
        raise OutputError(f"the output needs {size(nbytes)}, but its disk has {size(free)} free; free more or use -o")


class Stage:
    """A hidden folder on the output's disk. `result` is where the model or the folder is built."""

    def __init__(self, output: Path, folder: Path) -> None:
        self.output, self._folder = output, folder
        self._new, self._old, self._journal = folder / "result", folder / "replaced", folder / "journal.json"
        self.result = self._new / output.name
        self.scratch = folder / "scratch"
        self.writeback = Writeback(self._new)
        self._is_synced = False
        self._is_publishing = False
        self._moves_whole = False

    def files(self) -> list[Path]:
        """Lists where each staged file will go."""
        return [self.output.parent / name for name in _names_in(self._new)]

    def sync(self) -> None:
        """Waits until the finished result is on the disk. Whatever is checked last should be checked after this."""
        if not self._is_synced:
            self.writeback.finish()
            self._is_synced = True

    def publish(self, stale: Collection[Path] = ()) -> None:
        """Moves the result to its place. At every moment a graph's name holds a whole model or none."""
        self.sync()
        sync_parents(self._folder)
        self._is_publishing = True
        home, names = self.output.parent, _names_in(self._new)
        if self.result.is_dir() and not os.path.lexists(self.output):
            self._moves_whole = True
            self.result.rename(self.output)
            sync_folder(home)
            return
        self._journal.write_text(json.dumps([[str(name), identity(self._new / name)] for name in names]))
        sync_file(self._journal)
        sync_folder(self._folder)
        replaced = {*names, *(path.relative_to(home) for path in stale)}
        self._withdraw([name for name in replaced if os.path.lexists(home / name)], self._old, sync_folder)
        self._install(names, self._new, sync_folder)
        for path in stale:
            _remove_if_empty(folder for folder in path.parents if self.output in folder.parents)

    def commit(self) -> None:
        """Makes publishing final, so that `discard` no longer undoes it."""
        self._is_publishing = False

    def discard(self) -> None:
        """Removes the stage. Unless publishing came to its end, what was there before comes back first."""
        self.writeback.stop()
        if self._journal.exists():
            if self._is_publishing or _names_in(self._new):
                self._roll_back()
            self._journal.unlink()
        if self._is_publishing and self._moves_whole and not self.result.exists():
            self.output.rename(self.result)
        self._is_publishing = False
        shutil.rmtree(self._folder, ignore_errors=True)
        if self._is_synced:  # or a power cut would bring the replaced files back, inside the output
            _try_to_sync(self._folder.parent)

    def _roll_back(self) -> None:
        """Restores the old files. The new ones go back into the stage, so a later run sees it as unfinished."""
        home = self.output.parent
        with contextlib.suppress(ValueError):  # the journal is cut off, so nothing has moved
            journal = json.loads(self._journal.read_text())
            published = [Path(name) for name, staged_as in journal if identity(home / name) == staged_as]
            self._withdraw(published, self._new, _try_to_sync)
        missing = [name for name in _names_in(self._old) if not os.path.lexists(home / name)]
        self._install(missing, self._old, _try_to_sync)

    def _withdraw(self, names: Collection[Path], target: Path, sync: Sync) -> None:
        """Moves files out of the output, the graphs first."""
        graphs, others = self._graphs_and_others(names)
        _move_all(graphs, self.output.parent, target, sync)
        _move_all(others, self.output.parent, target, sync)

    def _install(self, names: Collection[Path], source: Path, sync: Sync) -> None:
        """Moves files into the output, the graphs last."""
        graphs, others = self._graphs_and_others(names)
        _move_all(others, source, self.output.parent, sync)
        _move_all(graphs, source, self.output.parent, sync)

    def _graphs_and_others(self, names: Collection[Path]) -> tuple[list[Path], list[Path]]:
        graphs = {name for name in names if name.suffix.lower() == ".onnx" or name == Path(self.output.name)}
        return sorted(graphs), sorted(set(names) - graphs)


def _names_in(folder: Path) -> list[Path]:
    return sorted(file.relative_to(folder) for file in files_under(folder))


def _move_all(names: Collection[Path], source: Path, target: Path, sync: Sync) -> None:
    """Moves files so that they reach the disk after their folders, and before any later move."""
    subfolders = sorted({name.parent for name in names})
    for subfolder in subfolders:
        _make_folder(target / subfolder, sync)
    for name in names:
        _move(source / name, target / name)
    for subfolder in subfolders:
        sync(target / subfolder)
        sync(source / subfolder)


def _make_folder(folder: Path, sync: Sync) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent, sync)
        folder.mkdir()
        sync(folder.parent)


def _move(source: Path, target: Path) -> None:
    source.replace(target)


def _try_to_sync(folder: Path) -> None:
    """Syncs a folder if it can, since cleaning up must go on even on a failing disk."""
    with contextlib.suppress(OSError):
        sync_folder(folder)


def _prefix(output: Path) -> str:
    name = os.fsencode(output.name)
    if len(name) > _LONGEST_LABEL:
        return f".{hashlib.sha256(name).hexdigest()}."
    return f".{output.name}."


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Stage]:
    """Gives the block a locked stage for the output, and removes it afterwards, whatever happens.

    If the block fails, its publishing is undone, and the folders that were made for the output are removed.
    """
    try:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_remove_if_empty, [folder for folder in output.parents if not folder.exists()])
            output.parent.mkdir(parents=True, exist_ok=True)
            folder = _make_stage_folder(output)
            stage = Stage(output, folder)
            cleanup.callback(despite_an_interrupt, stage.discard)
            cleanup.enter_context(filelock.FileLock(folder / LOCK))
            _clear_other_stages(output, folder)
            for made in (stage.result.parent, stage.scratch):
                made.mkdir()
            yield stage
            stage.commit()
    except OSError as error:
        raise OutputError(f"cannot write {output}: {error.strerror or error}; nothing was kept") from None


def _make_stage_folder(output: Path) -> Path:
    place = output.parent
    if output.is_dir():  # it may be another disk, or a link to one
        place = output
    return Path(tempfile.mkdtemp(SUFFIX, _prefix(output), place))


def _clear_other_stages(output: Path, own: Path) -> None:
    """Discards the stages that killed runs left for this output. Raises if a run still holds one."""
    pattern = f"{glob.escape(_prefix(output))}{'?' * 8}{SUFFIX}"
    for other in [*output.parent.glob(pattern), *output.glob(pattern)]:
        if other.name == own.name:
            continue
        if not is_abandoned(other):
            raise OutputError(f"another run is writing {output}; wait for it, or choose another output")
        Stage(output, other).discard()


def is_abandoned(folder: Path) -> bool:
    """Whether no run holds the folder's lock."""
    try:
        with filelock.FileLock(folder / LOCK, timeout=0):
            return True
    except filelock.Timeout:
        return False


def despite_an_interrupt(clean_up: Callable[[], None]) -> None:
    """Runs a clean-up, and runs it again before passing on an interrupt that came in the middle of it."""
    try:
        clean_up()
    except KeyboardInterrupt:
        clean_up()
        raise


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def check_writable(output: Path) -> None:
    """Raises unless the output can be written, and clears what a killed run left of it."""
    with staged(output):
        pass
