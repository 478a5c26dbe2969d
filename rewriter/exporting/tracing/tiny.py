"""A model's own config at a size that is checked in seconds, with drawn weights."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig

from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.exporting.graph import Reference
from onnx_qmoe.exporting.tracing import models
from onnx_qmoe.text import quantity

_VOCABULARY, _TOKENS = 136, 48
_HEADS, _WIDTH, _EXPERTS = 4, 64, 8
_WINDOW, _THRESHOLD = 8, 32  # tokens, so that the check runs past both
_MOST_PARAMETERS = 60_000_000
# The most of each size, by the ends of the names that configs have for it.
_LIMITS = {
    r"(intermediate_size\w*|ffn_hidden_size|lora_rank|latent_size|lowrank|mlp_dim)": _WIDTH,
    r"(vocab_size\w*)": _VOCABULARY,
    r"(num_experts|num_local_experts|n_routed_experts|zero_expert_num)": _EXPERTS,
    r"(experts_per_tok|experts_per_token|moe_k|moe_topk|top_k_experts|n_group|num_expert_group)": 2,
    r"(topk_group)": 1,
    r"(sliding_window|sliding_window_size)": _WINDOW,
    r"(attention_chunk_size|floor_scale|index_topk|indexer_budget|original_max_position_embeddings)": _THRESHOLD,
    r"(max_position_embeddings)": 4 * _TOKENS,
    r"(token_id|token_index)": 0,
}
_HEAD_COUNTS = re.compile(r"(.*_)?(num|n)_(\w+_)?heads")
_NOT_BY_LAYER = re.compile("architectures|token_id|factor$|section")
_FOLLOW_HEADS = ("hidden_size", "ple_embed_dim")


def _limited(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _limited(str(name), each) for name, each in value.items()}
    if isinstance(value, list):
        return [_limited(key, each) for each in value]
    if type(value) is not int:
        return value
    return min([value, *(most for ending, most in _LIMITS.items() if re.search(f"{ending}$", key))])


def _narrowed(settings: dict[str, Any]) -> dict[str, Any]:
    """Divides the number of heads, and the width with it. A head keeps its size, which rotary settings depend on."""
    heads, hidden = settings["num_attention_heads"], settings["hidden_size"]
    factor = max(each for each in range(1, max(1, heads // _HEADS) + 1) if heads % each == 0 and hidden % each == 0)

    def narrowed(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: narrowed(str(name), each) for name, each in value.items()}
        if isinstance(value, list):
            return [narrowed(key.removesuffix("_per_layer"), each) for each in value]
        if type(value) is int and (key in _FOLLOW_HEADS or _HEAD_COUNTS.fullmatch(key)):
            return max(1, value // factor)
        return value

    return narrowed("", settings)


def _shortened(settings: dict[str, Any], depth: int, count: int) -> dict[str, Any]:
    """Keeps the first `count` layers."""
    short = dict(settings)
    for key, value in settings.items():
        if key in ("num_hidden_layers", "num_layers", "n_layers"):
            short[key] = count
        elif key == "per_layer_config" and value:
            short[key] = {index: own for index, own in value.items() if int(index) < count}
        elif isinstance(value, list) and len(value) == depth and not _NOT_BY_LAYER.search(key):
            short[key] = value[:count]
    return short


def _layers_with_every_kind(config: PreTrainedConfig) -> tuple[int, int]:
    """Returns the model's depth, and how many of its first layers have one of each kind."""
    with torch.device("meta"):
        layers = list(models.layers_of(models.untrained(config)).values())
    lists = [each for each in config.get_text_config().to_dict().values() if isinstance(each, list)]
    lists = [each for each in lists if len(each) == len(layers) and len(set(map(str, each))) < len(each) / 2]
    kinds = [[str(layer) for layer in layers], *lists]
    return len(layers), min(len(layers), max(2, *(1 + each.index(kind) for each in kinds for kind in each)))


def _candidates(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """Lists ever larger settings, since a config may tie its sizes in ways that we do not know."""
    text = _limited("", config.get_text_config().to_dict())
    layers = _layers_with_every_kind(config)
    return [_shortened(_narrowed(text), *layers), _narrowed(text), _shortened(text, *layers)]


def _with_text(config: PreTrainedConfig, text: dict[str, Any]) -> PreTrainedConfig:
    if config.get_text_config() is config:
        return type(config).from_dict(text)
    settings = config.to_dict() | {"text_config": text}
    ids = [key for key, value in settings.items() if key.endswith(("token_id", "token_index")) and value is not None]
    settings |= {key: _VOCABULARY - 1 - number for number, key in enumerate(ids)}
    for name in config.sub_configs.keys() - {"text_config"}:
        if settings.get(name):
            changes = {"depth": 1, "num_hidden_layers": 1, "out_hidden_size": text["hidden_size"]}
            settings[name] = _limited("", settings[name]) | {k: v for k, v in changes.items() if k in settings[name]}
    return type(config).from_dict(settings)


def _drawn(config: PreTrainedConfig) -> Any:
    with torch.device("meta"):
        count = sum(map(torch.numel, models.untrained(config).parameters()))
    if count > _MOST_PARAMETERS:
        raise ValueError(f"it would still have {quantity(count)} parameters")
    torch.manual_seed(0)
    model = models.untrained(config).eval().requires_grad_(False)
    for tensor in filter(torch.is_floating_point, model.parameters()):
        if tensor.ndim > 1:
            tensor.normal_(0, max(tensor.shape[1:]) ** -0.5)
        else:  # so that a forgotten norm or bias shows
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model


def write_tiny(checkpoint: Checkpoint, folder: Path) -> Reference:
    """Saves a tiny checkpoint, and returns what transformers computes with it."""
    config, faults = models.read_config(checkpoint), []
    tokens = np.random.default_rng(0).integers(1, _VOCABULARY // 2, _TOKENS)
    for text in _candidates(config):
        try:
            model = _drawn(_with_text(config, text))
            # Longer tokens may change the shorter ones' rotary embedding, so those are also run alone.
            whole, start = (
                model(torch.tensor(tokens[None, :count]), use_cache=False).logits[0] for count in (_TOKENS, _THRESHOLD)
            )
        except Exception as error:
            faults.append(error)
            continue
        model.save_pretrained(folder)
        return Reference(tokens.tolist(), torch.cat([start, whole[_THRESHOLD:]]).numpy())
    raise faults[0]
