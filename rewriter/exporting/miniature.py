"""A model's own config at a size that exports in seconds, with random weights. Runs in the exporter's process."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from onnx_qmoe.text import quantity

VOCABULARY = 136  # unlike any other size
_HEADS, _WIDTH, _WINDOW = 4, 64, 8
_MOST_PARAMETERS = 100_000_000
_WIDTHS = ("intermediate_size", "ffn_hidden_size", "lora_rank", "moe_latent_size")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN_COUNTS = ("num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts")
_DENSE_FIRST = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")


def _layer_count(settings: dict[str, Any], lists: dict[str, list[Any]]) -> int:
    """The shortest start of the model that has every kind of layer."""
    firsts = [values.index(value) for values in lists.values() for value in values]
    firsts += [settings.get(key) or 0 for key in (*_DENSE_FIRST, "attn_layer_offset", "expert_layer_offset")]
    return max(1, *firsts) + 1


def _shrunk_text(original: dict[str, Any], depth: int, keeps_window: bool) -> dict[str, Any]:
    """Only sizes change. A head keeps its own, which rotary settings and scales depend on."""
    settings = dict(original)
    heads = settings["num_attention_heads"]
    lists = {key: value for key, value in settings.items() if isinstance(value, list) and len(value) == depth}
    lists = {key: value for key, value in lists.items() if key != "architectures" and not key.endswith("token_id")}
    count = min(depth, _layer_count(settings, lists))
    settings |= {key: values[:count] for key, values in lists.items()}
    if by_layer := settings.get("per_layer_config"):
        settings["per_layer_config"] = {index: own for index, own in by_layer.items() if int(index) < count}
    settings |= {"num_hidden_layers": count, "vocab_size": VOCABULARY}

    if heads > _HEADS:
        hidden = settings["hidden_size"]
        settings["num_attention_heads"] = _HEADS
        settings["hidden_size"] = hidden // heads * _HEADS if not settings.get("head_dim") else _HEADS * _WIDTH
        if shared := settings.get("num_key_value_heads"):
            settings["num_key_value_heads"] = _HEADS if shared == heads else _HEADS // 2
        if settings.get("mamba_n_heads"):
            settings["mamba_n_heads"] = settings["mamba_n_heads"] * settings["hidden_size"] // hidden

    groups = settings.get("n_group") or 1
    for key, value in settings.items():
        if key.endswith("token_id") and value is not None:
            settings[key] = 0
        elif not isinstance(value, int) or isinstance(value, bool):
            continue
        elif key.endswith(_WIDTHS):
            settings[key] = min(value, _WIDTH)
        elif key in _EXPERT_COUNTS:
            settings[key] = min(value, max(4, 2 * groups))
        elif key in _CHOSEN_COUNTS:
            settings[key] = min(value, 2)
        elif key == "sliding_window" and not keeps_window and value < settings.get("max_position_embeddings", 1 << 62):
            settings[key] = min(value, _WINDOW)
    return settings


def _shrunk_vision(original: dict[str, Any], hidden: int) -> dict[str, Any]:
    changes = {"depth": 1, "num_hidden_layers": 1, "out_hidden_size": hidden, "deepstack_visual_indexes": []}
    return original | {key: value for key, value in changes.items() if key in original}


def untrained(config: Any) -> Any:
    """Of the class that a checkpoint with this config has."""
    has_vision = getattr(config, "vision_config", None) is not None
    family = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    return family.from_config(config, dtype=torch.float32, trust_remote_code=False)


def miniature(config: Any, keeps_window: bool = False) -> Any:
    settings = config.to_dict()
    if settings.get("text_config"):
        text = settings["text_config"] = _shrunk_text(
            settings["text_config"], config.text_config.num_hidden_layers, keeps_window
        )
        special = [key for key, value in settings.items() if key.endswith("token_id") and value is not None]
        settings |= {key: VOCABULARY - 1 - index for index, key in enumerate(special)}
        if settings.get("vision_config"):
            settings["vision_config"] = _shrunk_vision(settings["vision_config"], text["hidden_size"])
    else:
        text = settings = _shrunk_text(settings, config.num_hidden_layers, keeps_window)
    small = type(config).from_dict(settings)
    with torch.device("meta"):
        if (count := sum(map(torch.numel, untrained(small).parameters()))) > _MOST_PARAMETERS:
            raise ValueError(f"it would still have {quantity(count)} parameters")
    torch.manual_seed(0)
    model = untrained(small)
    for tensor in filter(torch.is_floating_point, model.state_dict().values()):
        if tensor.ndim > 1:
            tensor.normal_(0, text["hidden_size"] ** -0.5)
        else:  # so that a forgotten norm or bias shows
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval()
