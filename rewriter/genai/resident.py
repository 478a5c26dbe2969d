"""A second graph over the decoder's weights, which onnxruntime-genai takes on a GPU that has room for every expert.

ONNX Runtime runs a layer that could move through its slower offload kernels even when none of it has to. A runtime
profile cannot change a session option, but it can name another graph, in which no layer is spelt as one that moves.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.io.load import load, serialize
from onnx_qmoe.ops.qmoe.guards import add_guard
from onnx_qmoe.ops.qmoe.node import readable_nodes
from onnx_qmoe.planning.offload import PREFIX
from onnx_qmoe.report.records import Offload
from onnx_qmoe.targets.target import Target

_PROFILES, _ID = "runtime_profiles", "onnx-qmoe: every expert fits"
_SUFFIX = ".resident"  # not .onnx, so that no tool takes it for another model


def resident_name(config: GenaiConfig) -> str:
    return f"{config.decoder['filename']}{_SUFFIX}"


def _is_ours(profile: Any) -> bool:
    return isinstance(profile, dict) and profile.get("id") == _ID


def has_resident_graph(config: GenaiConfig) -> bool:
    profiles = config.content.get(_PROFILES)
    return isinstance(profiles, list) and any(map(_is_ours, profiles))


def remove_resident_graph(config: GenaiConfig) -> None:
    """Removes the one that came with the input, since it points into the earlier weights."""
    if not has_resident_graph(config):
        return
    (config.folder / resident_name(config)).unlink(missing_ok=True)
    others = [each for each in config.content.pop(_PROFILES) if not _is_ours(each)]
    if others:
        config.content[_PROFILES] = others
    config.changes.append(f"{_PROFILES}: the input's {resident_name(config)} is left out")


def add_resident_graph(config: GenaiConfig, offload: Offload, target: Target) -> None:
    decoder, path = config.file(config.decoder), config.folder / resident_name(config)
    if decoder is None or path.exists() or not _takes_a_profile(config, target):
        return
    if not _write_graph(decoder, path, target):
        return
    room = {f"minimum_{kind}_device_memory_bytes": offload.whole_gpu_bytes for kind in ("total", "free")}
    overlay = {"model": {"decoder": {"filename": resident_name(config)}}}
    config.content[_PROFILES] = [{"id": _ID, "eligibility": room, "overlay": overlay}]
    config.changes.append(f"{_PROFILES}: {resident_name(config)}, which is faster, on a GPU that holds every expert")


def _takes_a_profile(config: GenaiConfig, target: Target) -> bool:
    """Whether the folder fills whichever card loads it. Profiles may not overlap, and they refuse any other device."""
    options = config.decoder.get("session_options", {})
    if options.get(f"{PREFIX}mode") != "auto" or options.get(f"{PREFIX}device_expert_bytes", "auto") != "auto":
        return False
    if config.content.get(_PROFILES):
        return False
    name, provider_options = next(iter(config.providers(config.decoder).items()), (None, {}))
    names_a_device = provider_options.get("device_id", "0") != "0" or "device_filtering_options" in provider_options
    return name == target.providers[0].name and not names_a_device


def _write_graph(decoder: Path, path: Path, target: Target) -> bool:
    """Only a node whose layout is marked can move, and CUDA reads an unmarked one as prepacked all the same."""
    model = load(decoder).model
    layers = [each for each in readable_nodes(model, has_data=False) if target.offloads(each.precision)]
    prepacked = [each.node for each in layers if each.layout == "sm80"]
    if not prepacked:
        return False
    for node in prepacked:
        del node.attributes["weights_prepacked"]
    add_guard(model, target, [each.fallback for each in target.providers if each.fallback])  # which would not
    path.write_bytes(serialize(model).SerializeToString())
    return True
