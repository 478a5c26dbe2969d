"""A family that transformers lacks, but whose config names one of transformers' classes, as Kimi K2's does."""

from __future__ import annotations

from typing import Any

import transformers
from transformers import PreTrainedConfig

from onnx_qmoe.errors import RefusedError
from onnx_qmoe.text import some_names

_ONLY_FOR_TRAINING = ("aux_loss_alpha", "seq_aux", "ep_size", "num_nextn_predict_layers", "router_aux_loss_coef")
# Settings that the publishers' code reads, and of which transformers' has only this value.
_BUILT_IN = {"deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}}


def family_named_by(settings: dict[str, Any]) -> str | None:
    """A repository's own class stands for transformers' only if it has the same name."""
    own = dict(settings.get("auto_map") or {}).get("AutoModelForCausalLM")
    names = settings.get("architectures") or ()
    if own:
        names = [str(own).rpartition(".")[2]]
    for name in names:
        config = getattr(getattr(transformers, str(name), None), "config_class", None)
        if config is not None:
            return config.model_type
    return None


def require_the_same_model(config: PreTrainedConfig, label: str) -> None:
    """Raises for a setting that transformers' code would pass over, and the model's own may not."""
    known = {*type(config)().to_dict(), *config.attribute_map, *_ONLY_FOR_TRAINING}
    built_in = _BUILT_IN.get(config.model_type, {})
    others = [key for key, value in config.to_dict().items() if key not in known and value != built_in.get(key)]
    if others:
        raise RefusedError(
            f"{label} names transformers' {config.model_type}, but has settings that only its own code reads, and we "
            f"run no code from a model's repository: {some_names(others)}"
        )
