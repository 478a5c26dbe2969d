"""What a model says of the rewrite that made it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from onnx_qmoe.version import __version__

METADATA_KEY = "onnx_qmoe"
METADATA_VERSION = 1


def record(model: ir.Model, options: Mapping[str, Any]) -> None:
    content = {"metadata_version": METADATA_VERSION, "version": __version__, "options": options}
    model.metadata_props[METADATA_KEY] = json.dumps(content, sort_keys=True)


def recorded_options(model: ir.Model) -> dict[str, Any]:
    try:
        return dict(json.loads(model.metadata_props[METADATA_KEY])["options"])
    except (KeyError, TypeError, ValueError):
        return {}
