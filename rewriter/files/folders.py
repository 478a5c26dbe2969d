"""Model folders: which models they hold, and which other files belong with them."""

from __future__ import annotations

import dataclasses
import json
import os
import shlex
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from onnx_qmoe.errors import InputError, OutputError, UsageError
from onnx_qmoe.files.claims import Destination, without_detours
from onnx_qmoe.files.earlier import folder_record
from onnx_qmoe.files.load import CONVERT, Loaded, ModelLike, is_inside, other_format
from onnx_qmoe.files.staging import data_paths
from onnx_qmoe.options import PathLike

# The float checkpoint that an export often lies beside, and data files that no model refers to.
_WEIGHT_SUFFIXES = (
    ".onnx_data",
    ".onnx.data",
    ".safetensors",
    ".safetensors.index.json",
    ".gguf",
    ".pt",
    ".pth",
    ".ckpt",
)
_WEIGHT_PATTERNS = ("pytorch_model*.bin*", "*.onnx_data_*", "*.onnx.data.*")


def files_in(folder: Path) -> Iterator[Path]:
    """Hidden folders, such as .git and .cache, are not part of a model. Nor is a link back up the tree."""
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

    @property
    def nbytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def places(self, destination: Path) -> list[Path]:
        return [destination / file.relative_to(self.folder) for file in self.files]

    def copy_to(self, destination: Path) -> None:
        """As plain files, ready to upload, even where the source has links or is read-only."""
        for file, target in zip(self.files, self.places(destination), strict=True):
            if target.exists():
                raise _name_clash(file)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def _name_clash(file: Path) -> InputError:
    return InputError(
        f"{file} is needed as it is, but a rewritten model's data takes its name; "
        "save the model that uses it with a data file of its own, or rewrite the MoE model alone"
    )


def file_destination(model: ModelLike, output: PathLike, force: bool, is_sharded: bool) -> Destination:
    """As with `cp`, an output that ends in a slash is the folder for a file of the model's own name."""
    path = Path(output)
    if os.fspath(output).endswith(("/", os.sep)):
        path /= Path(model).name if isinstance(model, (str, os.PathLike)) else "model.onnx"
    return Destination(without_detours(path), False, force, is_sharded)


class Source:
    """One model, or a folder of them."""

    def __init__(self, given: ModelLike) -> None:
        self._path = Path(given) if isinstance(given, (str, os.PathLike)) else None
        self.folder = self._path if self._path and self._path.is_dir() else None
        self.models: list[ModelLike] = [*models_in(self.folder)] if self.folder else [given]

    def only_model(self) -> ModelLike:
        if len(self.models) > 1:
            raise UsageError(
                f"{self.folder} holds {len(self.models)} models; name one of them, such as {self.models[0]}"
            )
        return self.models[0]

    def destination(self, output: PathLike | None, force: bool, is_sharded: bool) -> Destination:
        path = self._default_output() if output is None else without_detours(Path(output))
        if self.folder is None:
            return file_destination(self.models[0], output or path, force, is_sharded)
        if self.folder.resolve() in path.resolve().parents:
            raise OutputError(f"{path} is inside the input folder; choose an output beside it")
        return Destination(path, True, force, is_sharded)

    def _default_output(self) -> Path:
        if (path := self._path) is None:
            raise UsageError("a model in memory needs an output path; QMoEPass rewrites one in place")
        if self.folder is None:
            return path.with_name(f"{path.stem}.qmoe{path.suffix or '.onnx'}")
        path = path.resolve() if path.name in ("", "..") else path
        return path.with_name(f"{path.name}-qmoe")

    def place(self, loaded: Loaded, output: Path) -> Path:
        """Where one of the models goes in the output."""
        return output / loaded.path.relative_to(self.folder) if self.folder and loaded.path else output

    def side_files(self, rewritten: Collection[Loaded], models: Collection[Loaded], is_sharded: bool) -> SideFiles:
        if self.folder is None:
            return SideFiles(Path())
        found, graphs = SideFiles(self.folder), [loaded.path for loaded in rewritten if loaded.path]
        replaced = {file for loaded in rewritten for file in loaded.files}
        needed = {file for loaded in models if loaded not in rewritten for file in loaded.files}
        for file in files_in(self.folder):
            real, name = file.resolve(), file.relative_to(found.folder).as_posix()
            if real in needed:
                found.files.append(file)
            elif real in replaced:
                continue
            elif not real.is_file() or not is_inside(real, found.folder.resolve()):
                found.notes.append(self._link_note(file.relative_to(self.folder), self.folder))
            elif (name.endswith(_WEIGHT_SUFFIXES) and "adapter" not in name) or any(map(file.match, _WEIGHT_PATTERNS)):
                found.notes.append(f"{name} was not copied: it holds weights that no ONNX model here uses")
            else:
                found.files.append(file)
        for graph in graphs:
            for data in data_paths(graph, is_sharded):
                if data in found.files:
                    raise _name_clash(data)
        found.notes = list(dict.fromkeys(found.notes))
        try:
            found.record = folder_record(self.folder, graphs, found.files)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        return found

    @staticmethod
    def _link_note(name: Path, folder: Path) -> str:
        for parent in reversed(name.parents):
            if not (folder / parent).resolve().is_relative_to(folder.resolve()):
                return f"{parent.as_posix()} links to a folder outside, so only ONNX models were taken from it"
        return f"{name.as_posix()} was not copied: it links to something outside the folder"


def genai_decoder(folder: Path | None) -> dict[str, Any]:
    """The decoder's entry in genai_config.json; empty if there is none to read."""
    try:
        config = json.loads(((folder or Path(os.devnull)) / "genai_config.json").read_text(encoding="utf-8-sig"))
        return {"session_options": {}} | config["model"]["decoder"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}
