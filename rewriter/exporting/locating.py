"""From what a user names to a checkpoint: a folder or a name on the Hub, a revision, and an adapter with its base."""

from __future__ import annotations

import dataclasses
import os
import re
from pathlib import Path
from typing import NamedTuple, Protocol, TypeGuard

from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.exporting.checkpoint import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS, Checkpoint
from onnx_qmoe.genai.card import REPOSITORY
from onnx_qmoe.io.load import other_format
from onnx_qmoe.options import PathLike

_HUB_ADDRESS = re.compile(r"^(?:https?://)?(?:huggingface\.co|hf\.co)/")


class Hub(Protocol):
    def find(self, name: str, revision: str | None) -> Checkpoint: ...

    def with_sizes(self, checkpoint: Checkpoint) -> Checkpoint: ...


class Request(NamedTuple):
    model: PathLike
    revision: str | None = None
    adapter: PathLike | None = None

    @classmethod
    def of(cls, given: object, revision: str | None, adapter: PathLike | None) -> Request | None:
        """Returns None for an ONNX model."""
        if is_checkpoint(given):
            return cls(given, revision, adapter)
        if revision is not None or adapter is not None:
            raise UsageError("--revision and --adapter go with a checkpoint or a Hugging Face name, not an ONNX model")
        return None

    def local_folders(self) -> list[Path]:
        """Raises for whatever is wrong with the parts that are on this disk, and returns their folders."""
        found = [_local(self.model, self.revision)]
        if self.adapter is not None:
            found.append(_local(self.adapter, None))
        return [_measured(_classified(each)).folder for each in found if each is not None]

    def locate(self, hub: Hub) -> Checkpoint:
        """Returns the whole model, with its adapter if it has one. No weights are fetched."""
        model = _classified(_found(self.model, self.revision, hub))
        adapters = []
        if model.offers(ADAPTER_CONFIG):
            adapters.append(dataclasses.replace(model, is_adapter=True, sizes={}))
        if self.adapter is not None:
            adapters.append(dataclasses.replace(_found(self.adapter, None, hub), is_adapter=True))
        if len(adapters) > 1:
            raise UsageError(f"{model.label} has an adapter of its own, and only one is merged; name its base model")
        adapter = next((_measured(each, hub) for each in adapters), None)
        if model.is_adapter:
            model = _base_of(model, hub)
        return dataclasses.replace(_measured(model, hub), adapter=adapter)


def _classified(found: Checkpoint) -> Checkpoint:
    """A folder with both a model and an adapter is that model, to which transformers adds the adapter."""
    has_weights = found.offers(CONFIG) and (found.offers(WEIGHTS) or found.offers(INDEX))
    return dataclasses.replace(found, is_adapter=found.offers(ADAPTER_CONFIG) and not has_weights)


def _measured(found: Checkpoint, hub: Hub | None = None) -> Checkpoint:
    found.require_readable()
    if hub is not None and found.repository is not None:
        return hub.with_sizes(found)
    found.measure()
    return found


def _base_of(adapter: Checkpoint, hub: Hub) -> Checkpoint:
    settings = adapter.read(ADAPTER_CONFIG)
    name, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    if adapter.repository is None and name and Path(name).exists():  # a stranger's adapter chooses no file of ours
        base = local_checkpoint(Path(name))
    elif REPOSITORY.fullmatch(name):
        base = hub.find(name, revision and str(revision))
    else:
        raise InputError(f"the base model of {adapter.label} is not to be found; name it, and add --adapter")
    if base.offers(ADAPTER_CONFIG):
        raise InputError(f"the base model of {adapter.label} has an adapter itself; merge that one first")
    return base


def _found(given: PathLike, revision: str | None, hub: Hub) -> Checkpoint:
    name, in_address = _on_the_hub(given)
    return _local(given, revision) or hub.find(name, revision or in_address)


def _local(given: PathLike, revision: str | None) -> Checkpoint | None:
    """Returns None for a name on the Hub."""
    if Path(given).exists():
        if revision is not None:
            raise UsageError(f"--revision goes with a Hugging Face name, and {given} is on this disk")
        return local_checkpoint(Path(given))
    name, _ = _on_the_hub(given)
    if not REPOSITORY.fullmatch(name if "/" in name else f"owner/{name}"):
        raise InputError(f"{given} does not exist, and is no Hugging Face name such as OWNER/MODEL")
    return None


def _on_the_hub(given: PathLike) -> tuple[str, str | None]:
    """Returns the name in a name or in the address of a model's page, and any revision there."""
    name, _, revision = _HUB_ADDRESS.sub("", os.fspath(given)).rstrip("/").partition("/tree/")
    return name, revision or None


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
        name, _ = _on_the_hub(given)
        return (
            bool(REPOSITORY.fullmatch(name)) and not name.lower().endswith(".onnx") and not Path(name).parent.is_dir()
        )
    return any(path.glob("*.safetensors")) and not any(path.glob("*.onnx")) and not any(path.glob("*/*.onnx"))
