"""The package config that registers our pass with Olive, which has no entry points."""

from __future__ import annotations

import importlib.util
import json
from pathlib import Path
from typing import Any

from onnx_qmoe.errors import UsageError
from onnx_qmoe.targets import PROVIDERS

PASS_ENTRY = {
    "module_path": "onnx_qmoe.olive_pass.OnnxQMoERewrite",
    "supported_providers": sorted(provider.runtime_name for provider in PROVIDERS.values()),
    "supported_accelerators": sorted({provider.accelerator for provider in PROVIDERS.values()}),
    "supported_precisions": ["int4", "int8"],
    "supported_algorithms": [],
    "supported_quantization_encodings": [],
}


def package_config() -> dict[str, Any]:
    """Olive's own config with our pass added, since `--package-config` replaces it instead of merging."""
    olive = importlib.util.find_spec("olive")
    if olive is None or olive.origin is None:
        raise UsageError('Olive is not installed; install onnx-qmoe with its olive extra: pip install ".[olive]"')
    config = json.loads(Path(olive.origin).with_name("olive_config.json").read_text(encoding="utf-8"))
    config["passes"]["OnnxQMoERewrite"] = PASS_ENTRY
    return config
