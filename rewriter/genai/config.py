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
    """onnxruntime-genai takes any case, and ONNX Runtime's full names."""
    return spelling.lower().removesuffix("executionprovider")


class GenaiConfig:
    """Raises ValueError, with the cause, for a file that onnxruntime-genai would not read either."""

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
        return {name: load(file) for name, part in self.parts.items() if (file := self.file(part))}

    @property
    def loads_a_library(self) -> bool:
        return '"custom_ops_library"' in json.dumps(self.content)

    def length_for(self, tokens: int) -> int:
        """A max_length that holds them if the context does. A sliding-window cache needs room for its whole window."""
        sliding = self.decoder.get("sliding_window")
        window = sliding.get("window_size") if isinstance(sliding, dict) else None
        context = self.model.get("context_length")
        length = max(tokens, window) if isinstance(window, int) else tokens
        return min(length, context) if isinstance(context, int) else length

    def file(self, part: dict[str, Any]) -> Path | None:
        """None unless it is an ONNX model inside the folder."""
        path = Path(os.path.normpath(self.folder.absolute() / str(part.get("filename", ""))))
        is_inside = path.is_relative_to(os.path.normpath(self.folder.absolute()))
        return path if is_inside and path.suffix.lower() == ".onnx" and path.is_file() else None

    @staticmethod
    def providers(part: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Each provider that a part selects, in order, with its options."""
        entries = part.get("session_options", {}).get("provider_options", [])
        found = {provider_name(name): options for entry in entries for name, options in entry.items()}
        if not all(isinstance(options, dict) for options in found.values()):
            raise TypeError("a provider's options are an object")
        return found

    def put(self, owner: dict[str, Any], key: str, value: Any, label: str, why: str = "") -> None:
        """`label` is where `owner` is, in words."""
        if key in owner and owner[key] == value:
            return
        old = f"{json.dumps(owner[key])} -> " if key in owner else ""
        owner[key] = value
        self.changes.append(f"{label} {key}: {old}{json.dumps(value)}{f', {why}' if why else ''}")

    def put_search(self, key: str, value: Any, why: str = "") -> None:
        self.content["search"] = self.search
        self.put(self.search, key, value, "search", why)

    def keep_to_the_host(self) -> None:
        for part in self.parts.values():
            if "session_options" in part:
                self.put(part["session_options"], "provider_options", [], "")

    def save(self) -> None:
        """An unchanged file keeps its bytes."""
        if self.changes:
            (self.folder / NAME).write_text(json.dumps(self.content, indent=4) + "\n", encoding="utf-8")
