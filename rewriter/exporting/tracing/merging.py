"""Merges a PEFT adapter into a model's stored weights. It reads nothing, but for DoRA's norms."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from transformers import PreTrainedModel

from onnx_qmoe.errors import InputError
from onnx_qmoe.exporting.adapters import Merged, WithRows, scaling
from onnx_qmoe.exporting.checkpoint import ADAPTER_CONFIG, Checkpoint
from onnx_qmoe.exporting.tracing.stored import Stored, slabs
from onnx_qmoe.rules.graph.views import View
from onnx_qmoe.text import some_names

_A, _B, _MAGNITUDE, _TOKENS = "lora_A", "lora_B", "lora_magnitude_vector", "trainable_tokens_delta"


class Adapter:
    """Its tensors by the module that they belong to. Each is taken once."""

    def __init__(self, adapter: Checkpoint) -> None:
        self._label, self._settings = adapter.label, adapter.read(ADAPTER_CONFIG)
        self._modules: dict[str, dict[str, Stored]] = defaultdict(dict)
        for key, tensor in adapter.stored_tensors().items():
            path = key.removeprefix("base_model.model.").replace(".token_adapter", "")
            found = re.fullmatch(r"(.*?)\.(lora_.*)", path) or re.fullmatch(r"(.*?)(?:\.base_layer)*\.(\w+)", path)
            module, part = found.groups() if found else ("", key)
            if part.startswith("lora_"):
                part = part.removesuffix(".weight")
            self._modules[module][part] = Stored(View.of(tensor), frozenset(), label=key)

    def merge_into(self, load: Callable[[Mapping[str, Stored]], PreTrainedModel], tensors: Mapping[str, Stored]) -> Any:
        """Returns the loaded model. An adapter from transformers 4 names the checkpoint's tensors, not the model's."""
        try:
            model = load(tensors)
            modules = dict(model.named_modules(remove_duplicate=False))
            older = [name for name in self._modules if name not in modules and f"{name}.weight" in tensors]
            if older:
                model = load({**tensors, **{f"{name}.weight": self._older(name, tensors) for name in older}})
            self._merge_into_model(model)
        except (ValueError, LookupError, TypeError, RuntimeError, re.error) as error:
            raise InputError(f"the adapter {self._label} does not fit its base model: {error}") from None
        unused = [each.label for parts in self._modules.values() for each in parts.values()]
        if unused:
            raise InputError(f"the adapter {self._label} has tensors that fit no weight: {some_names(unused)}")
        return model

    def _older(self, name: str, tensors: Mapping[str, Stored]) -> Stored:
        base = self._replaced(self._modules[name].pop("weight", None), tensors[f"{name}.weight"])
        return self._with_lora(name, base)

    def _merge_into_model(self, model: PreTrainedModel) -> None:
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
        was_tied = head.weight is table.weight
        for name, module in model.named_modules():
            own = self._modules.get(name, {})
            weights = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
            merged = {key: self._replaced(own.pop(key, None), each) for key, each in weights.items()}
            merged |= self._with_parameter_loras(name, module, merged)
            if "weight" in merged:
                merged |= self._with_module_lora(name, merged)
            has_tokens = _TOKENS in own
            if has_tokens:
                merged["weight"] = self._with_tokens(name, merged["weight"])
            for key, tensor in merged.items():
                if tensor is not weights[key]:
                    _put(module, key, tensor)
            if has_tokens and was_tied and module is table:  # PEFT gives a tied head the same rows
                _put(head, "weight", table.weight)
        if len(head.weight) != len(table.weight):
            raise ValueError(f"its embedding has {len(table.weight)} tokens, and its head {len(head.weight)}")
        model.config.get_text_config().vocab_size = len(table.weight)
        if was_tied and head.weight is not table.weight and torch.equal(head.weight, table.weight):
            _put(head, "weight", table.weight)

    @staticmethod
    def _replaced(new: Stored | None, old: Any) -> Any:
        """Takes a whole tensor of the adapter's. Only a table may have other rows, for added tokens."""
        if new is None:
            return old
        if new.shape[1:] != old.shape[1:]:
            raise ValueError(f"{new.label} has the shape {list(new.shape)}, not {list(old.shape)}")
        return Stored(new.source, getattr(old, "keys", frozenset()), old.dtype, old.label)

    def _with_module_lora(self, name: str, weights: Mapping[str, Stored]) -> dict[str, Any]:
        own, merged = self._modules.get(name, {}), {}
        if "lora_B.bias" in own:
            factor = scaling(self._settings, name, len(own[_A]))
            merged["bias"] = (weights["bias"].float() + factor * own.pop("lora_B.bias")).to(weights["bias"].dtype)
        return merged | {"weight": self._with_lora(name, weights["weight"])}

    def _with_lora(self, name: str, base: Stored) -> Stored:
        own = self._modules.get(name, {})
        if "lora_embedding_A" in own:
            left, right, axis = own.pop("lora_embedding_A").t(), own.pop("lora_embedding_B").t(), 0
        elif _A in own:
            left, right, axis = own.pop(_B), own.pop(_A), 1
        else:
            return base
        merged = self._merged(name, base, left, right)
        if _MAGNITUDE not in own:
            return merged
        squares = [rows.read().float().square().sum(axis, keepdim=True) for rows in slabs(merged.float())]
        norms = torch.cat(squares).sum(0, keepdim=True).sqrt() if axis == 0 else torch.cat(squares).sqrt()
        gains = own.pop(_MAGNITUDE).read().float().reshape(norms.shape) / norms
        return self._merged(name, base, left, right, gains.numpy())

    def _merged(self, target: str, base: Stored, left: Stored, right: Stored, gains: Any = None) -> Stored:
        if (*left.shape[:-1], right.shape[-1]) != base.shape or left.shape[-1] != right.shape[-2]:
            raise ValueError(f"its matrices for {target} do not give the shape {list(base.shape)}")
        factor = scaling(self._settings, target, left.shape[-1])
        return base.seen_as(View.of(Merged(base.source, left.source, right.source, factor, gains)))

    def _with_parameter_loras(self, name: str, module: Any, weights: Mapping[str, Stored]) -> dict[str, Stored]:
        """PEFT wraps a module once for each of its `target_parameters`, so the first lies deepest."""
        targets = self._settings.get("target_parameters") or ()
        chosen = [key for key in weights if any(f".{name}.{key}".endswith(f".{target}") for target in targets)]
        merged = {}
        for depth, key in enumerate(reversed(chosen)):
            own, base = self._modules.get(name + ".base_layer" * depth, {}), weights[key]
            if _A not in own:
                continue
            left, right = own.pop(_B), own.pop(_A)
            if base.ndim == 3:
                left, right = left.unflatten(1, (-1, len(base))).permute(2, 0, 1), right.unflatten(0, (len(base), -1))
                if not self._runs_from_columns(module, base, right):
                    left, right = right.mT, left.mT
            merged[key] = self._merged(f"{name}.{key}", base, left, right)
        return merged

    def _runs_from_columns(self, module: Any, stack: Stored, first: Stored) -> bool:
        """Whether A reads along a stack's last axis. For square matrices only PEFT's version tells."""
        if stack.shape[1] != stack.shape[2]:
            return first.shape[2] == stack.shape[2]
        version = Version(Version(self._settings.get("peft_version") or "0").base_version)
        is_transposed = getattr(module, "is_transposed", False)
        if version == Version("0.19.0"):
            return is_transposed
        return version > Version("0.19.0") and not is_transposed

    def _with_tokens(self, name: str, table: Stored) -> Stored:
        numbers, new = self._settings["trainable_token_indices"], self._modules[name].pop(_TOKENS)
        if isinstance(numbers, dict):
            own = [each for ending, each in numbers.items() if name.endswith(ending)]
            numbers, *_ = own or numbers.values()  # a tied head has the embedding's
        if new.shape != (len(numbers), table.shape[1]) or not 0 <= min(numbers) <= max(numbers) < len(table):
            raise ValueError(f"its trained tokens lie outside the {len(table)} rows of {name}")
        return table.seen_as(View.of(WithRows(table.source, np.array(numbers), new.source)))


def _put(module: torch.nn.Module, key: str, tensor: torch.Tensor) -> None:
    """Sets a parameter or a buffer of this module alone, whatever the old one was tied to."""
    if key in module._buffers:
        module._buffers[key] = tensor
    else:
        module._parameters[key] = tensor
