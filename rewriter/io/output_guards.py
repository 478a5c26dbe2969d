"""What an output or a report may replace. That is settled before the work, and must still hold after it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from onnx_qmoe.errors import OutputError
from onnx_qmoe.io.earlier import is_our_report, stale_files
from onnx_qmoe.io.staging import SUFFIX, check_writable, data_paths, identity

_LISTED_FILES = 5


class Destination(NamedTuple):
    path: Path
    is_folder: bool
    force: bool
    is_sharded: bool = False


def listing(paths: Iterable[Path], folder: Path, most: int = _LISTED_FILES) -> str:
    """Lists the paths' names within the folder, for a note."""
    names = sorted(path.relative_to(folder).as_posix() for path in paths)
    if len(names) > most:
        names[most:] = [f"{len(names) - most} more"]
    return ", ".join(names)


def without_detours(path: Path) -> Path:
    """Resolves a path's `..` and `.`, so that it means the same before and after its folders are made."""
    if ".." not in path.parts and path.name:
        return path
    if path.name in ("", ".."):
        return path.resolve()
    return path.parent.resolve() / path.name


def check_not_an_input(path: Path, inputs: Collection[Path]) -> None:
    """Raises if the path is or holds one of the resolved `inputs`, under any link or spelling."""
    real = Path(os.path.realpath(path))
    if not real.exists():
        return
    for source in inputs:
        if source.exists() and (real.samefile(source) or source.is_relative_to(real)):
            what = "is"
            if real.is_dir() and real != source:
                what = "holds"
            raise OutputError(f"{path} {what} the input {source}, which is never overwritten; choose another output")


def _require_unchanged(path: Path, seen: list[int] | None) -> None:
    if identity(path) not in (None, seen):
        raise OutputError(
            f"{path} was saved during this run, and is kept; choose another name, or run again with --force"
        )


def _files_under(folder: Path) -> Iterator[Path]:
    """Yields the files that an output could replace, which are behind no link and in no hidden folder."""
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(root, name) for name in names)


class OutputGuard:
    """Guards what lies at the output's place. Making one raises if the output may not or cannot be written."""

    def __init__(self, destination: Destination, inputs: Collection[Path]) -> None:
        self._output, self._is_folder, self._force = destination.path, destination.is_folder, destination.force
        self._inputs = inputs
        self._seen: dict[Path, list[int] | None] = {}  # the files that were there before the work
        if destination.is_folder:
            self._check_folder(destination.path)
        else:
            self._check_file(destination.path, destination.is_sharded)

    def _check_folder(self, output: Path) -> None:
        check_not_an_input(output, self._inputs)
        if os.path.lexists(output) and not output.is_dir():
            raise OutputError(f"{output} exists and is no folder; choose another output")
        check_writable(output)
        self._seen = {path: identity(path) for path in _files_under(output)}
        if not output.exists() or all(path.name.endswith(SUFFIX) for path in output.iterdir()):
            return
        if not any(path.suffix.lower() == ".onnx" for path in self._seen):
            raise OutputError(f"{output} holds files but no model, so even --force keeps it; choose another output")
        if not self._force:
            raise OutputError(f"{output} exists; pass --force to replace its model, or choose another output")

    def _check_file(self, output: Path, is_sharded: bool) -> None:
        paths = [output]
        if output.name:
            paths += data_paths(output, is_sharded)
        for path in paths:
            check_not_an_input(path, self._inputs)
        for path in paths:
            if path.is_dir():
                raise OutputError(f"{path} exists and is a folder; choose another output")
        check_writable(output)
        self._seen = {path: identity(path) for path in output.parent.glob("*")}
        self.require_free(paths)

    def require_free(self, paths: Iterable[Path]) -> None:
        """Raises unless files may be written under these names now."""
        for path in paths:
            for folder in path.parents:
                if self._output in folder.parents and (folder.is_symlink() or folder.is_file()):
                    raise OutputError(f"{folder} is a file or a link, where the output has a folder; move it away")
            if path.is_dir():
                raise OutputError(f"{path} exists and is a folder; choose another output")
            check_not_an_input(path, self._inputs)
            _require_unchanged(path, self._seen.get(path))
            if os.path.lexists(path) and not self._force:
                raise OutputError(f"{path} exists; pass --force to replace it, or choose another output")

    def stale(self, written: Collection[Path]) -> set[Path]:
        """Returns what an earlier run wrote as part of this output, and the new files do not replace."""
        if not self._force:
            return set()
        found = stale_files(self._output, self._seen, set(written))
        return {path for path in found if identity(path) == self._seen[path] and path.resolve() not in self._inputs}

    def notes(self, gone: Collection[Path]) -> list[str]:
        """Names what stays in an output folder without being part of the output."""
        if not self._is_folder:
            return []
        left = self._seen.keys() - gone
        if not left:
            return []
        return [f"{self._output} also holds files that are not from this run: {listing(left, self._output)}"]


class ReportGuard:
    """Guards what lies at the report's place. Making one raises if the report may not or cannot be written."""

    def __init__(self, path: Path, force: bool, inputs: Collection[Path] = ()) -> None:
        self.path = path
        if path.is_dir():
            raise OutputError(f"the report {path} exists and is a folder; choose another name")
        if os.path.lexists(path) and not is_our_report(path):
            real = Path(os.path.realpath(path))
            check_not_an_input(path, inputs)
            if any(folder in inputs for folder in real.parents):
                raise OutputError(f"{path} is part of the input, which is never overwritten; choose another name")
            if not force:
                raise OutputError(f"{path} exists and is no report of ours; choose another name, or pass --force")
        check_writable(path)
        self._seen = identity(path)

    def require_free(self) -> None:
        if not is_our_report(self.path):
            _require_unchanged(self.path, self._seen)
