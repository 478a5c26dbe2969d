"""What a model says of the rewrite that made it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_qmoe.version import __version__

METADATA_KEY = "onnx_qmoe"
METADATA_VERSION = 1


def record(model: ir.Model, options: Mapping[str, Any], folder: Mapping[str, str | None] | None = None) -> None:
    """Writes the options into the model's metadata. `folder` tells a later run which files were written with it."""
    content = {"metadata_version": METADATA_VERSION, "version": __version__, "options": options}
    if folder:
        content["folder"] = folder
    model.metadata_props[METADATA_KEY] = json.dumps(content, sort_keys=True)


def read_record(text: str | None) -> dict[str, Any]:
    """Parses the metadata that `record` wrote, or returns an empty record if it is absent or corrupt."""
    try:
        content = dict(json.loads(text or ""))
        return content | {"options": dict(content["options"])}
    except (KeyError, TypeError, ValueError):
        return {}


def recorded_options(model: ir.Model) -> dict[str, Any]:
    return read_record(model.metadata_props.get(METADATA_KEY)).get("options", {})
