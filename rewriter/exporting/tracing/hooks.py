"""Puts our functions in the places where transformers' models keep a state or compute across tokens."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from onnx_qmoe.exporting.tracing import recurrent
from onnx_qmoe.exporting.tracing.attention import attend, describe_mask, masks_from
from onnx_qmoe.exporting.tracing.experts import sorted_experts
from onnx_qmoe.exporting.tracing.latent import LatentAttention
from onnx_qmoe.exporting.tracing.rotary import Rotary
from onnx_qmoe.exporting.tracing.states import States
from onnx_qmoe.targets.target import Export

_NAME = "onnx_qmoe"  # of our implementations of attention and of experts
# Each family has its own copy of these functions, under the same names.
_STATEFUL: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": recurrent.convolution,
    "torch_chunk_gated_delta_rule": recurrent.delta_rule,
    "chunk_kimi_delta_attention": recurrent.delta_rule,
    "mamba2_scan_forward": recurrent.mamba2_scan,
    "mamba_scan_forward": recurrent.mamba_scan,
}
_ROTATES = re.compile(r"apply_rotary_(pos_)?emb(_interleave)?")
_CREATES_MASKS = re.compile(r"create_(\w*causal_mask|masks_for_generate)")


@contextlib.contextmanager
def hooked(model: PreTrainedModel, states: States, context: int, how: Export) -> Iterator[None]:
    """The model itself stays hooked afterwards, and serves nothing else."""
    rotary = Rotary(states, context)
    latent = LatentAttention(functools.partial(attend, states, getattr(torch, how.attention_dtype)))
    AttentionInterface.register(_NAME, latent.attend)
    AttentionMaskInterface.register(_NAME, functools.partial(describe_mask, context))
    ExpertsInterface.register(_NAME, functools.partial(sorted_experts, states.recorder))
    for module in model.get_decoder().modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = module.config._experts_implementation = _NAME
        if type(module).__name__.endswith("RotaryEmbedding") and not states.is_spatial:  # no one table serves those
            module.forward = functools.partial(rotary.tables, module.forward)
        if type(module).__name__.endswith("NGramEmbedding"):
            module.forward = functools.partial(recurrent.ngrams, states, module, module.forward)
        if how.caches_latents and hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj"):
            module.expand_kv = functools.partial(latent.expand, module, module.expand_kv)
    with contextlib.ExitStack() as stack:
        for source in {sys.modules[type(module).__module__] for module in model.modules()}:
            hooks = {name: _hook_for(name, function, states, rotary) for name, function in vars(source).items()}
            stack.enter_context(mock.patch.dict(vars(source), {name: hook for name, hook in hooks.items() if hook}))
        yield


def _hook_for(name: str, function: Any, states: States, rotary: Rotary) -> Callable[..., Any] | None:
    if name in _STATEFUL:
        return functools.partial(_STATEFUL[name], states)
    if _ROTATES.fullmatch(name):
        return functools.partial(rotary.apply, function)
    if _CREATES_MASKS.fullmatch(name):
        return masks_from(function)
    return None
