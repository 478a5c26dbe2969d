"""Model folders: which models they hold, and which other files belong with them."""

from __future__ import annotations

import dataclasses
import functools
import json
import operator
import os
import shlex
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnx_qmoe.errors import InputError, OutputError, UsageError
from onnx_qmoe.io.earlier import EXPORT_RECORD, folder_record
from onnx_qmoe.io.load import CONVERT, Loaded, ModelLike, is_inside, other_format, path_of
from onnx_qmoe.io.needed import needed_files, without_local_paths
from onnx_qmoe.io.output_guards import Destination, listing, without_detours
from onnx_qmoe.io.staging import data_paths
from onnx_qmoe.options import PathLike

_FEW_FILES, _LISTED_FILES = 3, 20


def files_in(folder: Path) -> Iterator[Path]:
    """Yields a model folder's files, skipping hidden folders such as .git, and links back up the tree."""
    for root, folders, names in os.walk(folder, followlinks=True):
        above = [path.resolve() for path in (Path(root), *Path(root).parents) if path.is_relative_to(folder)]
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and not any(path.is_relative_to(Path(root, name).resolve()) for path in above)
        )
        yield from (Path(root, name) for name in sorted(names))


def models_in(folder: Path) -> list[Path]:
    models = [file for file in files_in(folder) if file.suffix.lower() == ".onnx" and not file.name.startswith(".")]
    if not models:
        raise InputError(_why_no_model(folder))
    return models


def _why_no_model(folder: Path) -> str:
    if any(folder.glob("*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        command = f"onnx-qmoe convert {shlex.quote(str(folder))} -o FOLDER"
        return f"{folder} is a Hugging Face checkpoint, and holds no .onnx file; run `{command}`"
    for file in folder.glob("*.gguf"):
        return f"{file} {other_format(b'GGUF')}"
    return f"{folder} holds no .onnx file; export the model to ONNX first, or run {CONVERT}"


@dataclasses.dataclass
class SideFiles:
    """The files of a folder that are carried over, and notes on those left."""

    folder: Path
    files: list[Path] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    record: dict[str, str | None] = dataclasses.field(default_factory=dict)  # for the rewritten models' metadata
    edited: dict[Path, bytes] = dataclasses.field(default_factory=dict)  # the content of those not copied as they are

    @property
    def nbytes(self) -> int:
        copied = sum(file.stat().st_size for file in self.files if file not in self.edited)
        return copied + sum(map(len, self.edited.values()))

    def places(self, destination: Path) -> list[Path]:
        return [destination / file.relative_to(self.folder) for file in self.files]

    def copy_to(self, destination: Path) -> None:
        """Copies them as plain files, ready to upload, even where the source has links or is read-only."""
        for file, target in zip(self.files, self.places(destination), strict=True):
            if target.exists():
                raise _name_clash(file)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file in self.edited:
                target.write_bytes(self.edited[file])
            else:
                shutil.copyfile(file, target)

    def leave_out_local_paths(self) -> None:
        for file in self.files:
            content = without_local_paths(file)
            if content is not None:
                self.edited[file] = content
        if self.edited:
            self.notes.append(f"local paths were left out of {listing(self.edited, self.folder)}")


def _compiled_parts(loaded: Loaded) -> Iterator[Path]:
    """Yields the files in which a model that was compiled for one provider keeps its weights."""
    for node in loaded.model.graph:
        if node.op_type == "EPContext" and loaded.folder and node.attributes.get_int("embed_mode", 1) == 0:
            name = node.attributes.get_string("ep_cache_context")
            if isinstance(name, str) and name:
                yield (loaded.folder / name).resolve()


def _notes_on_the_rest(left: Collection[Path], taken: Collection[Path], folder: Path) -> list[str]:
    """Names the files that were not copied. Of many, a folder from which none was taken is named instead."""
    if len(left) <= _FEW_FILES:
        return [f"{listing([file], folder)} was not copied: the model does not need it" for file in left]
    if len(left) > _LISTED_FILES:
        used = {parent for file in taken for parent in file.parents}
        left = {next(path for path in [*reversed(file.parents), file] if path not in used) for file in left}
    return [f"what the model does not need was not copied: {listing(left, folder, _LISTED_FILES)}"]


def _name_clash(file: Path) -> InputError:
    return InputError(
        f"{file} is needed as it is, but a rewritten model's data takes its name; "
        "save the model that uses it with a data file of its own, or rewrite the MoE model alone"
    )


def file_destination(model: ModelLike, output: PathLike, force: bool, is_sharded: bool) -> Destination:
    """Says where one model goes. As with `cp`, an output that ends in a slash is a folder to put it in."""
    path = Path(output)
    if os.fspath(output).endswith(("/", os.sep)):
        path /= (path_of(model) or Path("model.onnx")).name
    return Destination(without_detours(path), False, force, is_sharded)


class Source:
    """One model, or a folder of them. `private` are the run's own files, which are no part of it wherever they lie."""

    def __init__(self, given: ModelLike, private: Collection[Path] = (), models: Sequence[Loaded] = ()) -> None:
        """A folder's `models` may be given, and are then not looked for."""
        self._given, self._private = given, private
        self._path = path_of(given)
        self.folder: Path | None = None
        self.models: list[ModelLike | Loaded] = [given]
        if self._path is not None and self._path.is_dir():
            self.folder = self._path
            self.models = [*(models or models_in(self._path))]

    def only_model(self) -> ModelLike | Loaded:
        if len(self.models) > 1:
            raise UsageError(
                f"{self.folder} holds {len(self.models)} models; name one of them, such as {self.models[0]}"
            )
        return self.models[0]

    def destination(self, output: PathLike | None, force: bool, is_sharded: bool) -> Destination:
        if output is None:
            output = self._default_output()
        if self.folder is None:
            return file_destination(self._given, output, force, is_sharded)
        path = without_detours(Path(output))
        if self.folder.resolve() in path.resolve().parents:
            raise OutputError(f"{path} is inside the input folder; choose an output beside it")
        return Destination(path, True, force, is_sharded)

    def _default_output(self) -> Path:
        path = self._path
        if path is None:
            raise UsageError("a model in memory needs an output path; QMoEPass rewrites one in place")
        if self.folder is None:
            return path.with_name(f"{path.stem}.qmoe{path.suffix or '.onnx'}")
        if path.name in ("", ".."):
            path = path.resolve()
        return path.with_name(f"{path.name}-qmoe")

    def place(self, loaded: Loaded, output: Path) -> Path:
        """Says where one of the models goes in the output."""
        if self.folder is None or loaded.path is None:
            return output
        return output / loaded.path.relative_to(self.folder)

    def side_files(self, rewritten: Collection[Loaded], models: Collection[Loaded], is_sharded: bool) -> SideFiles:
        if self.folder is None:
            return SideFiles(Path())
        graphs = [loaded.path for loaded in rewritten if loaded.path]
        found = self._choose_side_files(self.folder, rewritten, models)
        found.leave_out_local_paths()
        for graph in graphs:
            for data in data_paths(graph, is_sharded):
                if data in found.files:
                    raise _name_clash(data)
        found.notes = list(dict.fromkeys(found.notes))
        try:
            found.record = folder_record(self.folder, graphs, found.files, found.edited)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        return found

    def _choose_side_files(self, folder: Path, rewritten: Collection[Loaded], models: Collection[Loaded]) -> SideFiles:
        """Chooses the other models and whatever the folder needs, and names the rest in notes."""
        others = [loaded for loaded in models if loaded not in rewritten]
        carried = {file for loaded in others for file in loaded.files}
        replaced = {file for loaded in rewritten for file in loaded.files}
        files = list(files_in(folder))
        graphs = [loaded.path for loaded in models if loaded.path]
        needed = needed_files(folder, files, graphs, self._private)
        compiled = {file for loaded in others for file in _compiled_parts(loaded)}
        found, left = SideFiles(folder), []
        for file in dict.fromkeys([*files, *sorted(needed)]):
            real = Path(os.path.realpath(file))
            if real in carried:
                found.files.append(file)
            elif real in replaced or file.name == EXPORT_RECORD:
                continue
            elif not file.parent.resolve().is_relative_to(folder.resolve()):
                found.notes.append(self._link_note(file.relative_to(folder), folder))
            elif file not in needed and real not in compiled:
                left.append(file)
            elif real.is_file() and is_inside(real, folder.resolve()):
                found.files.append(file)
            else:
                found.notes.append(self._link_note(file.relative_to(folder), folder))
        found.notes += _notes_on_the_rest(left, [*found.files, *graphs], folder)
        return found

    @staticmethod
    def _link_note(name: Path, folder: Path) -> str:
        for parent in reversed(name.parents):
            if not (folder / parent).resolve().is_relative_to(folder.resolve()):
                return f"{parent.as_posix()} links to a folder outside, so only ONNX models were taken from it"
        return f"{name.as_posix()} was not copied: it links to something outside the folder"


def _genai_entry(folder: Path | None, *keys: str) -> Any:
    """Reads one entry of genai_config.json, or returns None if there is none."""
    if folder is None:
        return None
    try:
        config = json.loads((folder / "genai_config.json").read_text(encoding="utf-8-sig"))
        return functools.reduce(operator.getitem, keys, config)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def genai_decoder(folder: Path | None) -> dict[str, Any]:
    decoder = _genai_entry(folder, "model", "decoder")
    if not isinstance(decoder, dict):
        return {}
    return {"session_options": {}} | decoder


def genai_lengths(folder: Path | None) -> list[int | None]:
    """Reads the longest context that a folder takes, and its default."""
    entries = _genai_entry(folder, "model", "context_length"), _genai_entry(folder, "search", "max_length")
    return [each if isinstance(each, int) and each > 0 else None for each in entries]
