"""Stacks experts that a quantizer has made linear layers of, for a family that transformers knows only fused."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from onnx_qmoe.errors import InputError
from onnx_qmoe.exporting.tracing.stored import Stored

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(weight|bias)")
_ROLES = ("gate", "up", "down")


def restacked(tensors: Mapping[str, Stored], model: PreTrainedModel) -> dict[str, Stored]:
    result, separate = dict(tensors), list(filter(None, map(_ONE_EXPERT.fullmatch, tensors)))
    module = next((each for each in model.modules() if "gate_up_proj" in each._parameters), None)
    if not separate or module is None or _stacks_itself(model):
        return result
    experts: dict[tuple[str, str], dict[tuple[str, int], Stored]] = defaultdict(dict)
    for found in separate:
        experts[found[1], found[4]][found[3], int(found[2])] = result.pop(found[0])
    count, is_transposed = len(module.gate_up_proj), module.gate_up_proj.shape[1] == module.down_proj.shape[2]
    for (scope, kind), parts in experts.items():
        if parts.keys() != {(role, number) for role in _ROLES for number in range(count)}:
            raise InputError(f"{scope} does not have the {count} whole experts that the config asks for")
        gate, up, down = (torch.stack([parts[role, number] for number in range(count)]) for role in _ROLES)
        both = torch.cat([gate, up], 1)
        if not getattr(module, "is_concatenated", True):
            both = both.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
        for name, stack in (("gate_up_proj", both), ("down_proj", down)):
            if kind == "bias":
                result[f"{scope}.{name}_bias"] = stack
            else:
                result[f"{scope}.{name}"] = stack.mT if is_transposed else stack
    return result


def _stacks_itself(model: PreTrainedModel) -> bool:
    patterns = (pattern for rule in get_model_conversion_mapping(model) for pattern in rule.source_patterns)
    return any("experts.*." in pattern.replace("\\", "") for pattern in patterns)
