"""genai_config.json: which models it names, and edits that are each written down."""

from __future__ import annotations

import functools
import json
import os
from pathlib import Path
from typing import Any

from onnx_qmoe.io.load import Loaded, load

NAME = "genai_config.json"


def provider_name(spelling: str) -> str:
    """Normalizes a provider's name, which onnxruntime-genai takes in any case, and also in full."""
    return spelling.lower().removesuffix("executionprovider")


def token_ids(setting: Any) -> list[int]:
    """Lists the tokens of a setting such as eos_token_id, which may hold one, several or none."""
    if not isinstance(setting, list):
        setting = [setting]
    return [each for each in setting if isinstance(each, int)]


class GenaiConfig:
    """A folder's config. Loading raises ValueError for a file that onnxruntime-genai would not read either."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.changes: list[str] = []
        data = (folder / NAME).read_bytes()
        try:
            self.content = json.loads(data)
            self.model: dict[str, Any] = self.content["model"]
            self.decoder: dict[str, Any] = self.model["decoder"]
            self.search: dict[str, Any] = self.content.get("search", {})
            for part in (self.decoder, *self.parts.values()):
                self.providers(part)
            self.search.items()
        except (KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError("its model, decoder, search or session_options is missing or of another kind") from None
        if not data.lstrip().startswith(b"{") or b"\0" in data:
            self.changes.append("saved as UTF-8 without a byte order mark, which onnxruntime-genai cannot read")

    @property
    def parts(self) -> dict[str, dict[str, Any]]:
        """The entries that name a model file, such as decoder, vision and embedding."""
        entries = {name: part for name, part in self.model.items() if isinstance(part, dict)}
        return {name: part for name, part in entries.items() if part.get("filename")}

    @functools.cached_property
    def models(self) -> dict[str, Loaded]:
        files = {name: self.file(part) for name, part in self.parts.items()}
        return {name: load(file) for name, file in files.items() if file is not None}

    @property
    def loads_a_library(self) -> bool:
        return '"custom_ops_library"' in json.dumps(self.content)

    def length_for(self, tokens: int) -> int:
        """Returns a max_length that holds the tokens and a whole sliding window, as far as the context allows."""
        length = tokens
        sliding = self.decoder.get("sliding_window")
        if isinstance(sliding, dict) and isinstance(sliding.get("window_size"), int):
            length = max(length, sliding["window_size"])
        context = self.model.get("context_length")
        if isinstance(context, int):
            length = min(length, context)
        return length

    def file(self, part: dict[str, Any]) -> Path | None:
        """Returns the file that a part names, if that is an ONNX model inside the folder."""
        path = Path(os.path.normpath(self.folder.absolute() / str(part.get("filename", ""))))
        is_inside = path.is_relative_to(os.path.normpath(self.folder.absolute()))
        if is_inside and path.suffix.lower() == ".onnx" and path.is_file():
            return path
        return None

    @staticmethod
    def providers(part: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Returns each provider that a part selects, in order, with its options."""
        entries = part.get("session_options", {}).get("provider_options", [])
        found = {provider_name(name): options for entry in entries for name, options in entry.items()}
        if not all(isinstance(options, dict) for options in found.values()):
            raise TypeError("a provider's options are an object")
        return found

    def put(self, owner: dict[str, Any], key: str, value: Any, label: str, why: str = "") -> None:
        """Sets a key of `owner`, and records the change under `label`, which says where `owner` is."""
        change = json.dumps(value)
        if key in owner:
            if owner[key] == value:
                return
            change = f"{json.dumps(owner[key])} -> {change}"
        if why:
            change += f", {why}"
        owner[key] = value
        self.changes.append(f"{label} {key}: {change}")

    def put_search(self, key: str, value: Any, why: str = "") -> None:
        self.content["search"] = self.search
        self.put(self.search, key, value, "search", why)

    def clear_providers(self) -> None:
        """Deselects every provider, so that the models run without a device."""
        for part in self.parts.values():
            if "session_options" in part:
                self.put(part["session_options"], "provider_options", [], "")

    def save(self) -> None:
        """Writes the file, unless nothing has changed."""
        if self.changes:
            (self.folder / NAME).write_text(json.dumps(self.content, indent=4) + "\n", encoding="utf-8")
