"""Builds an output out of sight and publishes it last."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from onnx_qmoe.errors import OutputError
from onnx_qmoe.text import size

_SUFFIX = ".qmoe-partial"
_LOCK = "lock"


def without_detours(path: Path) -> Path:
    """A path that ends in a name and has no `..`, so that it means the same before and after its folders are made."""
    if ".." not in path.parts and path.name:
        return path
    return path.parent.resolve() / path.name if path.name not in ("", "..") else path.resolve()


def data_path(model: Path) -> Path:
    return model.with_name(model.name + ".data")


def check_not_an_input(path: Path, inputs: Collection[Path]) -> None:
    """`inputs` are resolved. The comparison is by identity, so no link or spelling gets past it."""
    real = Path(os.path.realpath(path))
    if not real.exists():
        return
    for source in inputs:
        if source.exists() and (real.samefile(source) or source.is_relative_to(real)):
            what = "holds" if real.is_dir() and real != source else "is"
            raise OutputError(f"{path} {what} the input {source}, which is never overwritten; choose another output")


class Destination(NamedTuple):
    path: Path
    is_folder: bool
    force: bool


def check_output(destination: Destination, inputs: Collection[Path]) -> None:
    output, is_folder, force = destination
    paths = [output] if is_folder or not output.name else [output, data_path(output)]
    for path in paths:
        check_not_an_input(path, inputs)
    for path in paths:
        if path.exists() and path.is_dir() != is_folder:
            raise OutputError(f"{path} exists and is {'a file' if is_folder else 'a folder'}; choose another output")
    if is_folder and output.exists() and any(output.iterdir()) and not any(output.rglob("*.onnx")):
        raise OutputError(f"{output} holds files but no model, so even --force keeps it; choose another output")
    # Data without a graph is what a killed run leaves, if its staging folder is still there to show it.
    in_the_way = paths[: 1 if _stages(output) else None]
    for path in in_the_way:
        if os.path.lexists(path) and not force and not (path.is_dir() and not any(path.iterdir())):
            raise OutputError(f"{path} exists; pass --force to replace it, or choose another output")


def _stages(output: Path) -> list[Path]:
    return list(output.parent.glob(f".{glob.escape(output.name[:64])}.{'?' * 8}{_SUFFIX}"))


class Stage:
    """A hidden folder beside the output. `result` is where the model or the folder is built."""

    def __init__(self, output: Path, folder: Path) -> None:
        self.output = output
        self.result = folder / "result" / output.name
        self.scratch = folder / "scratch"
        self._replaced = folder / "replaced"
        for made in (self.result.parent, self.scratch):
            made.mkdir()

    def publish(self) -> None:
        """At every moment the output's name holds a whole model or none: the graph goes first and comes last."""
        if os.path.lexists(self.output):
            self.output.replace(self._replaced)
        if data_path(self.result).exists():
            data_path(self.result).replace(data_path(self.output))
        self.result.replace(self.output)


def require_room(folder: Path, nbytes: int) -> None:
    if (free := shutil.disk_usage(folder).free) < nbytes:
        raise OutputError(f"the output needs {size(nbytes)}, but its disk has {size(free)} free; make room or use -o")


@contextlib.contextmanager
def staged(output: Path) -> Iterator[Stage]:
    """Whatever happens, nothing of the stage remains, nor any folder made for an output that never came."""
    made = [folder for folder in output.parents if not folder.exists()]
    with contextlib.ExitStack() as cleanup:
        try:
            cleanup.callback(_remove_if_empty, made)
            output.parent.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(_SUFFIX, f".{output.name[:64]}.", output.parent))
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            cleanup.enter_context(filelock.FileLock(folder / _LOCK))
            for other in _stages(output):
                if other.name != folder.name:
                    _clear_if_abandoned(other, output)
            yield Stage(output, folder)
        except OSError as error:
            raise OutputError(f"cannot write {output}: {error.strerror or error}; nothing was kept") from None


def _clear_if_abandoned(folder: Path, output: Path) -> None:
    try:
        with filelock.FileLock(folder / _LOCK, timeout=0):
            pass
    except filelock.Timeout:
        raise OutputError(f"another run is writing {output}; wait for it, or choose another output") from None
    shutil.rmtree(folder, ignore_errors=True)


def _remove_if_empty(folders: list[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def write_whole(path: Path, text: str) -> None:
    """Write a small file so that it is never seen half written."""
    with staged(path) as stage:
        stage.result.write_text(text, encoding="utf-8")
        stage.result.replace(path)
