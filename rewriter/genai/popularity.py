"""The file that tells ONNX Runtime which experts to start with on the GPU: those that calibration used most."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.ops.qmoe.node import qmoe_nodes
from onnx_qmoe.planning.offload import PREFIX
from onnx_qmoe.report.records import Layer, Offload

KEY = f"{PREFIX}popularity_file"
_MAGIC, _VERSION = 0x50525453, 1


def add_popularity(config: GenaiConfig, layers: Sequence[Layer], offload: Offload) -> None:
    """The runtime numbers only the layers that move, so all must, and all must have been counted."""
    options = config.decoder.get("session_options", {})
    path = config.folder / f"{config.decoder['filename']}.popularity"
    if options.get(f"{PREFIX}mode", "disabled") == "disabled" or KEY in options or path.exists():
        return
    counts = [layer.calibration.tokens_per_expert for layer in layers if layer.calibration]
    if offload.resident_layers or not len(counts) == len(layers) == len(qmoe_nodes(config.models["decoder"].model)):
        return
    if len({len(each) for each in counts}) == 1:
        path.write_bytes(ranking(np.array(counts)))
        config.put(options, KEY, path.name, "decoder session option")


def ranking(counts: np.ndarray) -> bytes:
    """Takes [layers, experts], and lists each (layer, expert), the most used first."""
    order = np.argsort(-counts, axis=None, kind="stable")
    pairs = np.stack(np.unravel_index(order, counts.shape), axis=1).astype("<u2")
    return struct.pack("<6I", _MAGIC, _VERSION, *counts.shape, counts.size, counts.size) + pairs.tobytes()
