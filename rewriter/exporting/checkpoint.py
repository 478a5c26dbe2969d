"""A Hugging Face checkpoint on this disk: its config, its weights' files and the files that go with them."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeGuard

from onnx_qmoe.errors import InputError, RefusedError
from onnx_qmoe.exporting.tensors import tensors_in
from onnx_qmoe.genai.card import REPOSITORY
from onnx_qmoe.io.licences import FOLDERS, is_licence
from onnx_qmoe.io.load import is_inside, other_format
from onnx_qmoe.io.needed import is_private
from onnx_qmoe.options import PathLike
from onnx_qmoe.text import first_line

CONFIG, INDEX, WEIGHTS, CARD = "config.json", "model.safetensors.index.json", "model.safetensors", "README.md"
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "chat_template.jinja"),
)
SMALL_FILES = (INDEX, CARD, "generation_config.json", PREPROCESSOR, PROCESSOR, *TOKENIZER_FILES)
_HUB_ADDRESS = re.compile(r"^(https?://)?(huggingface\.co|hf\.co)/|/(tree/main/?)?$")
_DECODED = "mxfp4"


@dataclasses.dataclass
class Checkpoint:
    label: str  # as the user named it
    folder: Path
    repository: str | None = None  # if it is fetched from the Hub
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # of the weights' files
    offered: Sequence[str] = ()  # the files that the Hub lists
    absent: list[str] = dataclasses.field(default_factory=list)  # those still to be downloaded
    private: list[Path] = dataclasses.field(default_factory=list)  # the run's own files, which may lie in its folder

    def read(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        file = self.folder / name
        try:
            return dict(json.loads(file.read_bytes())) if file.exists() else {}
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise InputError(f"cannot read {name} of {self.label}: {first_line(error, 100)}") from None

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    @property
    def absent_bytes(self) -> int:
        return sum(self.sizes[name] for name in self.absent)

    def has(self, name: str) -> bool:
        """A file of the run's own does not count, nor a link out of the folder, since what we copy gets uploaded."""
        if is_private(self.folder / name, self.private, self.folder):
            return False
        file = (self.folder / name).resolve()
        return file.is_file() and is_inside(file, self.folder.resolve())

    def licences(self) -> list[str]:
        files = [*self.folder.glob("*"), *self.folder.glob("*/*")]
        names = sorted(file.relative_to(self.folder).as_posix() for file in files)
        return [name for name in names if is_own_licence(name) and self.has(name)]

    def _quantization(self) -> str | None:
        for key, value in _entries(self.read(CONFIG)):
            if key in ("quantization_config", "quantization") and value:
                return str(value.get("quant_method", "an unnamed method") if isinstance(value, dict) else value)
        return None

    def require_float_experts(self) -> None:
        """What its config alone tells."""
        config = self.read(CONFIG)
        if not isinstance(config.get("model_type"), str):
            raise InputError(f"{self.label} has no {CONFIG} with a model_type, so it is no transformers checkpoint")
        if self._quantization() not in (None, _DECODED):
            raise RefusedError(
                f"{self.label} is already quantized, with {self._quantization()}; convert the model it was made from"
            )
        counts = [value for key, value in _entries(config) if "expert" in key]
        if "moe" not in config["model_type"] and not any(count not in (None, 0, 1) for count in counts):
            raise no_experts(self.label, config["model_type"])

    def weight_files(self) -> list[str]:
        """Names the files that transformers would load."""
        chosen = self.read(CONFIG).get("transformers_weights")
        if not isinstance(chosen, str):
            has_single_file = WEIGHTS in self.offered or (self.folder / WEIGHTS).is_file()
            chosen = INDEX if (self.folder / INDEX).is_file() and not has_single_file else WEIGHTS
        names = [self._inside(chosen, CONFIG)]
        if chosen.endswith(".index.json"):
            listed = self.read(chosen).get("weight_map")
            if not isinstance(listed, dict) or not listed:
                raise InputError(f"{chosen} of {self.label} is missing or lists no weights; download it again")
            names = [self._inside(name, chosen) for name in sorted(set(map(str, listed.values())))]
        return names

    def _inside(self, name: str, source: str) -> str:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or ":" in name:
            raise InputError(f"{source} of {self.label} names '{name}', which is outside its folder")
        return name

    def no_weights(self, name: str) -> InputError:
        remedy = "download it again"
        if name == WEIGHTS:
            remedy = "only safetensors are read, since loading a .bin or .pt file can run code; save it as those"
        return InputError(f"{self.label} has no {name}; {remedy}")

    def measure(self) -> None:
        """Raises unless each of the weights' files is here, and whole."""
        for name in self.weight_files():
            file = self.folder / name
            if not file.is_file():
                raise self.no_weights(name)
            self.sizes[name] = file.stat().st_size
            tensors_in(file)


def no_experts(label: str, family: str) -> RefusedError:
    return RefusedError(
        f"{label} is a {family} model with no experts, so QMoE has no use; onnxruntime-genai's builder takes such "
        "models: python -m onnxruntime_genai.models.builder"
    )


def is_own_licence(name: str) -> bool:
    """Whether a checkpoint's file is a licence at its top, or in its folder of licences."""
    path = PurePosixPath(name)
    return is_licence(path) and str(path.parent).lower() in (".", *FOLDERS)


def _entries(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield key, value
        if isinstance(value, dict):
            yield from _entries(value)


def local_checkpoint(path: Path) -> Checkpoint:
    """The folder, or one of its files."""
    onnx = "run `onnx-qmoe rewrite` on it"
    if path.is_file():
        if path.suffix.lower() == ".onnx":
            raise InputError(f"{path} is an ONNX model already; {onnx}")
        with path.open("rb") as file:
            if (head := file.read(64)).startswith(b"GGUF"):
                raise InputError(f"{path} {other_format(head)}")
        if path.suffix not in (".json", ".safetensors"):
            raise InputError(f"{path} is no checkpoint; name the folder that holds {CONFIG} and the safetensors")
        path = path.parent
    if not any(path.glob("*.safetensors")):
        if any(path.glob("*.onnx")) or any(path.glob("*/*.onnx")):
            raise InputError(f"{path} holds an ONNX model already; {onnx}")
        for gguf in path.glob("*.gguf"):
            raise InputError(f"{gguf} {other_format(b'GGUF')}")
    return Checkpoint(str(path), path.absolute())


def is_checkpoint(given: object) -> TypeGuard[PathLike]:
    """Whether a command's model is a checkpoint's folder or a name on the Hub, and no ONNX model."""
    if not isinstance(given, (str, os.PathLike)):
        return False
    path = Path(given)
    if not path.exists():
        name = hub_name(given)
        return (
            bool(REPOSITORY.fullmatch(name)) and not name.lower().endswith(".onnx") and not Path(name).parent.is_dir()
        )
    return any(path.glob("*.safetensors")) and not any(path.glob("*.onnx")) and not any(path.glob("*/*.onnx"))


def hub_name(given: PathLike) -> str:
    return _HUB_ADDRESS.sub("", os.fspath(given))


def read_local(given: PathLike) -> Checkpoint | None:
    """Reads a local checkpoint. Returns None for a name on the Hub."""
    if Path(given).exists():
        checkpoint = local_checkpoint(Path(given))
        checkpoint.require_float_experts()
        checkpoint.measure()
        return checkpoint
    name = hub_name(given)
    if not REPOSITORY.fullmatch(name if "/" in name else f"owner/{name}"):
        raise InputError(f"{given} does not exist, and is no Hugging Face name such as OWNER/MODEL")
    return None
