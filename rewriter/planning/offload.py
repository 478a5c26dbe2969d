"""What a model takes of a GPU, and the session options that keep on the host whichever experts do not fit."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.memory import MIB
from onnx_qmoe.ops.qmoe.node import QmoeNode, readable_nodes
from onnx_qmoe.planning.sizes import loaded_bytes
from onnx_qmoe.report.records import Offload
from onnx_qmoe.rules.graph.shapes import size_along, width
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.targets.target import Target

PREFIX = "session.moe.offload."
_UNROUNDED = "session.use_device_allocator_for_initializers"  # or the arena rounds them up
LONG_PROMPT = 4096  # the tokens that one step has room for
_CUDA_CONTEXT = 700 * MIB  # which is taken before the session sees what is free
_SLACK = 400 * MIB  # libraries' workspaces, captured graphs and the arena's rounding
_LEAST_WORKING = 256 * MIB
_BYTES_A_HIDDEN_NUMBER = 48  # of one token, between the experts
_FEWEST_SLOTS = 6  # in a layer: four resident experts, and two that are being replaced
_USUAL_CACHE, _SHORTEST_CONTEXT = 1 << 30, 4096


class Use(NamedTuple):
    """How a model is going to be run."""

    context: int  # tokens
    gpu_memory: int | None = None  # None for whichever card loads it
    all_logits: bool = True  # whether every token of a prompt gets them
    other_models: int = 0  # the bytes of those that share the GPU, such as a vision model


def _cache_sizes(model: ir.Model) -> tuple[float, float]:
    """Returns the bytes that grow with each token, and those of recurrent states, which have two buffers."""
    growing = fixed = 0.0
    for value in model.graph.inputs:
        if value.shape is not None and value.dtype is not None and (value.name or "").startswith(("past", "cache")):
            sizes = [size_along(value, axis) for axis in range(1, len(value.shape))]
            nbytes = value.dtype.itemsize * math.prod(filter(None, sizes))
            if None in sizes:
                growing += nbytes
            else:
                fixed += 2 * nbytes
    return growing, fixed


def usual_context(model: ir.Model) -> int:
    """A shared cache is allocated at once, so by default it is kept to what a gigabyte holds."""
    tokens = _USUAL_CACHE / (_cache_sizes(model)[0] or _USUAL_CACHE)
    return max(1, int(tokens) // _SHORTEST_CONTEXT) * _SHORTEST_CONTEXT


def _can_move(layer: QmoeNode, model: ir.Model, target: Target) -> bool:
    first, second = (each.scheme for each in layer.projections)
    is_in_its_layout = layer.layout == target.layout(layer.precision.format) and first.bits == second.bits
    is_plain = layer.activation.is_swiglu and first.interleave and layer.node.graph is model.graph
    return is_in_its_layout and is_plain and target.offloads(layer.precision)


def _expert_bytes(layer: QmoeNode) -> int:
    return sum(each.scheme.nbytes(1, each.shape) for each in layer.projections)


def _working_bytes(layer: QmoeNode, tokens: int) -> int:
    """The rows of each token's experts, and two experts in 16 bits as they stream by."""
    hidden, inner = layer.projections[1].shape
    return _LEAST_WORKING + 2 * tokens * layer.k * (2 * hidden + 3 * inner) + 12 * hidden * inner


@remembering()
def plan_offload(model: ir.Model, target: Target, use: Use) -> Offload:
    """Estimates what lies where. Raises if the card is too small."""
    context, limit = use.context, use.gpu_memory
    layers, prompt = readable_nodes(model, has_data=False), min(context, LONG_PROMPT)
    movable = [layer for layer in layers if _can_move(layer, model, target)]
    movable_bytes = sum(layer.experts * _expert_bytes(layer) for layer in movable)
    fewest = sum(min(layer.experts, _FEWEST_SLOTS) * _expert_bytes(layer) for layer in movable)
    growing, fixed = _cache_sizes(model)
    working = max((_working_bytes(layer, prompt) for layer in layers), default=0)
    hidden = max((layer.projections[1].shape[0] for layer in layers), default=0)
    logits = model.graph.outputs[0]
    with_logits = prompt if use.all_logits and size_along(logits, 1) != 1 else 1
    activations = _SLACK + prompt * hidden * _BYTES_A_HIDDEN_NUMBER + 4 * with_logits * (width(logits) or 0)
    cache, resident = int(growing * context + fixed), loaded_bytes(model, target) - movable_bytes + use.other_models
    beside = _CUDA_CONTEXT + working + activations
    least, whole = (resident + cache + beside + experts for experts in (fewest, movable_bytes))
    plan = Offload(context, resident, movable_bytes, cache, beside, least, whole, len(layers) - len(movable), limit)
    if limit is not None and limit < least:
        raise UsageError(
            f"--gpu-memory is too small: with a context of {context} tokens, the least that works is "
            f"{math.ceil(least / MIB)}MiB"
        )
    if not movable:
        return plan
    reserved = cache + activations + use.other_models
    options = {
        "mode": "auto",
        "device_expert_bytes": "auto",
        "device_working_bytes": working,
        "reserve_device_bytes": reserved,
    }
    if limit is not None:
        plan.experts_on_gpu_bytes = min(movable_bytes, fewest + limit - least)
        if limit < whole:
            options["device_expert_bytes"] = plan.experts_on_gpu_bytes
    plan.session_options = {PREFIX + key: str(value) for key, value in options.items()}
    plan.session_options[_UNROUNDED] = "1"
    return plan


def is_offload_option(key: str) -> bool:
    """Whether a session option is one of those above, or tunes them. Those that name a path are not."""
    return key == _UNROUNDED or (key.startswith(PREFIX) and not key.endswith(("_file", "_root", "_dir")))
