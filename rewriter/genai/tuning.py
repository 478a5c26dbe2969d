"""The provider and the options that a model generates fastest with, where its graph can use them."""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_qmoe.genai.config import NAME, GenaiConfig
from onnx_qmoe.io.folders import genai_decoder
from onnx_qmoe.io.tensors import all_nodes
from onnx_qmoe.ops.kv_cache import float_type_of
from onnx_qmoe.planning.fitting import planned_context
from onnx_qmoe.planning.offload import LONG_PROMPT, PREFIX, Use, is_offload_option
from onnx_qmoe.report.records import Offload
from onnx_qmoe.rules.graph.nodes import attribute, subgraphs_of
from onnx_qmoe.targets import PROVIDERS, TARGETS
from onnx_qmoe.targets.target import Provider, Target

_SHARING = "past_present_share_buffer"
_CACHE = re.compile(r"(past|cache)(?!.*\.(conv|recurrent)$)")  # onnxruntime-genai keeps two buffers for those
_IN_PLACE = "GroupQueryAttention"


def _has_type(value: ir.Value | None, provider: Provider) -> bool:
    return value is not None and value.dtype is not None and value.dtype.numpy().name in provider.types


def _caches(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if _CACHE.match(value.name or "")]


def shares_caches(model: ir.Model) -> bool:
    """Whether one buffer of the full length can be both past and present. Any other reader would see that length."""
    caches = _caches(model)
    return bool(caches) and all(node.op_type == _IN_PLACE for cache in caches for node, _ in cache.uses())


def _running_operators(model: ir.Model) -> set[str]:
    """Lists the operators that run in every step. What follows from constants alone is folded on loading."""
    varying, operators = set(model.graph.inputs), set()
    for node in model.graph:
        if not varying.isdisjoint(node.inputs) or subgraphs_of(node):
            varying.update(node.outputs)
            operators.add(node.op_type)
    return operators


def capture_obstacle(model: ir.Model, provider: Provider) -> str | None:
    """Says why the provider cannot capture the model's graph, or returns None if it can."""
    if not shares_caches(model):
        return f"not every cache is updated in place, by {_IN_PLACE}"
    if not all(float_type_of(cache) in provider.types for cache in _caches(model)):
        return f"its attention is not in {' or '.join(provider.types)}"
    if any(value.name == "position_ids" and len(value.shape or ()) == 3 for value in model.graph.inputs):
        return "onnxruntime-genai gives a model with vision new buffers for its positions in every step"
    others = sorted(_running_operators(model) - provider.serving.capturable)
    if others:
        return f"{', '.join(others[:3])} may not stay on the device"
    return None


def session_options(model: ir.Model, provider: Provider) -> dict[str, str]:
    linears = [node for node in all_nodes(model) if node.op_type == "MatMulNBits"]
    if any(attribute(node, "K", 0) % provider.serving.matmul_multiple for node in linears):
        return {}
    if any(_has_type(value, provider) for node in linears for value in (node.inputs[0], node.inputs[2])):
        return dict(provider.serving.matmul_options)
    return {}


def advice(model: ir.Model, target: Target) -> list[str]:
    """Names the fastest options, for a model that has no genai_config.json to hold them."""
    lines = []
    for provider in target.providers:
        options = [f"the session option {key}={value}" for key, value in session_options(model, provider).items()]
        if provider.serving.capturable and not capture_obstacle(model, provider):
            capture = provider.serving.graph_capture
            options.append(f"the provider option {capture}=1, which needs bound buffers that past and present share")
        if options:
            lines.append(f"on {provider.label} it runs fastest with {' and '.join(options)}")
    return lines


def offload_advice(offload: Offload) -> list[str]:
    options = [f"{key}={value}" for key, value in offload.session_options.items()]
    if not options:
        return []
    return [f"on a GPU that is too small for it, it runs with the session options {' '.join(options)}"]


def use_in(config: GenaiConfig, context: int | None, gpu_memory: int | None) -> Use:
    others = sum(loaded.nbytes for name, loaded in config.models.items() if name != "decoder")
    tokens = planned_context(config.models["decoder"].model, config.folder, context)
    return Use(config.length_for(tokens), gpu_memory, other_models=others)


def configured_options(folder: Path | None, provider: Provider) -> dict[str, str]:
    """Returns genai_config.json's choices of kernel and of offload. Its other session options may write files."""
    configured, prefixes = genai_decoder(folder).get("session_options"), (f"ep.{provider.name}.", "mlas.")
    if not isinstance(configured, dict):
        return {}
    return {key: str(value) for key, value in configured.items() if key.startswith(prefixes) or is_offload_option(key)}


def selected_provider(config: GenaiConfig) -> str:
    """Names the device's provider that the decoder selects, or else the one that needs no device."""
    [default] = (name for name, provider in PROVIDERS.items() if not provider.needs_device)
    for name in config.providers(config.decoder):
        if name != default:
            return name
    return default


def provider_warnings(config: GenaiConfig, target: Target) -> list[str]:
    provider = selected_provider(config)
    if PROVIDERS.get(provider) in target.providers:
        return []
    remedy = "change its provider_options"
    if provider in TARGETS:
        remedy = f"use --target {provider}, or {remedy}"
    return [f"{NAME} selects the {provider} provider, which the {target.name} target does not serve; {remedy}"]


class Tuner:
    """Adds the fastest options to a config. Those that are set stay, unless `is_ours`: our own export set them."""

    def __init__(self, config: GenaiConfig, is_ours: bool) -> None:
        self._config, self._is_ours = config, is_ours
        self._models = {name: loaded.model for name, loaded in config.models.items()}
        self.notes: list[str] = []

    def tune(self, target: Target) -> None:
        config = self._config
        if target.needs_device and not config.providers(config.decoder):
            self._select(target.providers[0])
        provider = PROVIDERS.get(selected_provider(config))
        if provider is None or provider not in target.providers:
            return
        if provider.serving.graph_capture:
            self._capture(provider, provider.serving.graph_capture)
        for name, part in config.parts.items():
            if name in self._models and provider.name in config.providers(part):
                for key, value in session_options(self._models[name], provider).items():
                    self._offer(part["session_options"], key, value, f"{name} session option")

    def offload(self, offload: Offload, target: Target) -> None:
        """A plan for one card replaces what is set, and a plan for any card leaves a user's own in peace."""
        config = self._config
        if PROVIDERS.get(selected_provider(config)) not in target.providers or not offload.session_options:
            return
        options = config.decoder["session_options"]
        if offload.gpu_memory is None and any(key.startswith(PREFIX) for key in options):
            return
        put = self._offer if offload.gpu_memory is None else config.put
        for key, value in offload.session_options.items():
            put(options, key, value, "decoder session option")
        # Chunks refuse a batch, but so does a captured graph.
        provider = target.providers[0]
        is_captured = config.providers(config.decoder)[provider.name].get(provider.serving.graph_capture or "") == "1"
        if is_captured and "chunk_size" not in config.search:
            config.put_search("chunk_size", LONG_PROMPT, "the longest step that there is room for")

    def _select(self, provider: Provider) -> None:
        """Selects the provider for each part. One without session options of its own inherits the decoder's."""
        self._config.decoder.setdefault("session_options", {})
        for name, part in self._config.parts.items():
            if "session_options" in part and not self._config.providers(part):
                self._config.put(part["session_options"], "provider_options", [{provider.name: {}}], name)

    def _offer(self, owner: dict[str, Any], key: str, value: Any, label: str) -> None:
        """Sets an option, or only notes that it would be faster if the user has set it."""
        if self._is_ours or key not in owner:
            self._config.put(owner, key, value, label)
        elif owner[key] != value:
            self.notes.append(f"{NAME} keeps its {key} of {owner[key]}; {value} would be faster")

    def _capture(self, provider: Provider, key: str) -> None:
        config, label = self._config, f"decoder {provider.name} option"
        options = config.providers(config.decoder)[provider.name]
        obstacle = capture_obstacle(self._models["decoder"], provider) or self._settings_against_capture()
        if obstacle is not None:
            if self._is_ours and key in options:
                config.put(options, key, "0", label)
            if provider.serving.capturable and options.get(key) != "1":
                self.notes.append(f"{key} stays off, since {obstacle}")
            return
        if key not in options or self._is_ours:
            self._keep_others_from_capture(provider, key)
        self._offer(options, key, "1", label)
        if options[key] == "1":
            config.put_search(_SHARING, True, f"which {key} needs")

    def _settings_against_capture(self) -> str | None:
        search = self._config.search
        if search.get(_SHARING) is False and not self._is_ours:
            return f"{NAME} turns {_SHARING} off"
        if search.get("num_beams", 1) != 1:
            return f"{NAME} asks for a beam search"
        return None

    def _keep_others_from_capture(self, provider: Provider, key: str) -> None:
        """Keeps the other parts from inheriting graph capture, since their inputs change in size."""
        config = self._config
        for name, part in config.parts.items():
            if "session_options" not in part:
                part["session_options"] = copy.deepcopy(config.decoder["session_options"])
                config.providers(part)[provider.name][key] = "0"
                config.changes.append(f"{name} session_options: the decoder's, with {key} off")
