"""A model type that onnxruntime-genai has. For a text model the type picks little but its special tokens."""

from __future__ import annotations

from collections.abc import Callable

from onnx_qmoe.genai.config import GenaiConfig

_ANY_DECODER = "decoder"
# Exporters write the Hugging Face type. onnxruntime-genai 0.18 lacks these, or expects more models under them.
_FOR_TEXT = {
    **dict.fromkeys(("granitemoe", "granitemoeshared"), "granite"),
    **dict.fromkeys(("olmoe", "flex_olmo"), "olmo"),
    "ernie4_5_moe": "ernie4_5",
    "gpt_oss": "gptoss",
    "mixtral": "mistral",
    "qwen2_moe": "qwen2",
    "qwen3_moe": "qwen3",
    **dict.fromkeys(("arctic", "dbrx", "deepseek_v2", "deepseek_v3", "dots1", "glm4_moe"), _ANY_DECODER),
    **dict.fromkeys(("hunyuan_v1_moe", "jetmoe"), _ANY_DECODER),
}
_WITHOUT_VISION = {"gemma4": "gemma4_text", "qwen3_5_moe": "qwen3_5_moe_text"}
_WITH_VISION = {"qwen3_vl_moe": "qwen3_vl", "qwen3_5_moe_vl": "qwen3_5_moe"}
_FED_IMAGES = {"qwen3_5_moe": "qwen3_5_moe"}


def fix_model_type(config: GenaiConfig, is_known: Callable[[str], bool] | None) -> None:
    """Replaces a model type that onnxruntime-genai lacks.

    `is_known` asks the installed package. Without it, only the types that are listed here change.
    """
    own = config.model.get("type")
    if not isinstance(own, str):
        return
    if "embedding" in config.parts:
        with_vision = {text: full for full, text in _WITHOUT_VISION.items()}
        candidates = [with_vision.get(own, own), _WITH_VISION.get(own)]
    elif list(config.parts) == ["decoder"]:
        candidates = [_WITHOUT_VISION.get(own, own), _FOR_TEXT.get(own)]
        if is_known is not None:
            candidates.append(_ANY_DECODER)
    else:
        return
    listed = [name for name in candidates if name]
    chosen = listed[-1]
    if is_known is not None:
        chosen = next(filter(is_known, listed), own)
    config.put(config.model, "type", chosen, "model", f"since onnxruntime-genai cannot load it as {own}")


def text_model_type(family: str) -> str:
    """Returns the type for a decoder of ours. Those of other families would expect other inputs than it has."""
    return _FOR_TEXT.get(family, _ANY_DECODER)


def vision_model_type(family: str) -> str | None:
    """Returns the type under which onnxruntime-genai feeds images to a tower that we trace, if there is one."""
    return _FED_IMAGES.get(family)
