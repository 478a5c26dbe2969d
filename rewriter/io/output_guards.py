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
    """Their names within the folder, for a note."""
    names = sorted(path.relative_to(folder).as_posix() for path in paths)
    if len(names) > most:
        names[most:] = [f"{len(names) - most} more"]
    return ", ".join(names)


def without_detours(path: Path) -> Path:
    """A path that ends in a name and has no `..`, so that it means the same before and after its folders are made."""
    if ".." not in path.parts and path.name:
        return path
    return path.parent.resolve() / path.name if path.name not in ("", "..") else path.resolve()


def check_not_an_input(path: Path, inputs: Collection[Path]) -> None:
    """`inputs` are resolved. The comparison is by identity, so no link or spelling gets past it."""
    real = Path(os.path.realpath(path))
    if not real.exists():
        return
    for source in inputs:
        if source.exists() and (real.samefile(source) or source.is_relative_to(real)):
            what = "holds" if real.is_dir() and real != source else "is"
            raise OutputError(f"{path} {what} the input {source}, which is never overwritten; choose another output")


def _require_unchanged(path: Path, seen: list[int] | None) -> None:
    if identity(path) not in (None, seen):
        raise OutputError(
            f"{path} was saved during this run, and is kept; choose another name, or run again with --force"
        )


def _files_under(folder: Path) -> Iterator[Path]:
    """We write through no link, and into no hidden folder."""
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(root, name) for name in names)


class OutputGuard:
    """Raises if the output may not or cannot be written."""

    def __init__(self, destination: Destination, inputs: Collection[Path]) -> None:
        self._output, self._is_folder, self._force = output, is_folder, force = destination[:3]
        self._inputs = inputs
        paths = [output] if is_folder or not output.name else [output, *data_paths(output, destination.is_sharded)]
        for path in paths:
            check_not_an_input(path, inputs)
        for path in paths:
            if os.path.lexists(path) and path.is_dir() != is_folder:
                raise OutputError(f"{path} exists and is {'no' if is_folder else 'a'} folder; choose another output")
        check_writable(output)
        if is_folder:
            self._seen = {path: identity(path) for path in _files_under(output)}
            is_taken = output.exists() and any(not path.name.endswith(SUFFIX) for path in output.iterdir())
            if is_taken and not any(path.suffix.lower() == ".onnx" for path in self._seen):
                raise OutputError(f"{output} holds files but no model, so even --force keeps it; choose another output")
            if is_taken and not force:
                raise OutputError(f"{output} exists; pass --force to replace its model, or choose another output")
        else:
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
        """What an earlier run wrote as part of this output, and the new files do not replace."""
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
    """Raises if the report may not or cannot be written."""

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
