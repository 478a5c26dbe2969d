"""What a checkpoint's config says of its quantization. The tensors say which weight has which format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from onnx_qmoe.exporting.quantized.parts import MXFP4, NVFP4, Announced, Settings, integers

_METHODS = ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", "modelopt", "compressed-tensors", "gptq", "awq", "bitsandbytes")
_COMPRESSED = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "mixed_precision"),
    *("nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8"),
)
# For each method, the settings that name a variant, and the variants that we read.
_VARIANTS: dict[str, dict[str, tuple[str, ...]]] = {
    "modelopt": {"quant_algo": _MODELOPT},
    "compressed-tensors": {"format": (*_COMPRESSED, "dense"), "location": ("weight_input", "weight_output")},
    "gptq": {**dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2")), "rotation": ()},
    "awq": {**dict.fromkeys(("version", "format", "checkpoint_format"), ("gemm",)), "bits": ("4",)},
    "bitsandbytes": {"load_in_8bit": ()},
}


def entries(settings: Any) -> Iterator[tuple[str, Any]]:
    """Yields each key of a config with its value, at any depth."""
    if isinstance(settings, list):
        for each in settings:
            yield from entries(each)
    elif isinstance(settings, dict):
        for key, value in settings.items():
            yield key, value
            yield from entries(value)


def method_of(settings: Settings) -> str:
    """Older files name no method, but have keys of their own."""
    for key, method in (("quant_algo", "modelopt"), ("load_in_4bit", "bitsandbytes"), ("desc_act", "gptq")):
        if key in settings and "quant_method" not in settings:
            return method
    return str(settings.get("quant_method", "an unnamed method")).lower()


def unknown_method(settings: Settings) -> str | None:
    """Names the method, with its variant, if we cannot read it."""
    method = method_of(settings)
    if method not in _METHODS:
        return method
    if settings.get("format") == "dense" and any(key == "weights" and value for key, value in entries(settings)):
        return f"{method}, but saved before its weights were rounded"
    variants = _VARIANTS.get(method, {})
    for key, value in entries({key: value for key, value in settings.items() if key != "meta"}):
        if value and key in variants and str(value).lower() not in variants[key]:
            return f"{method} with {key} {value}"
    return None


def named_blocks(settings: Settings) -> set[int]:
    """Lists every size that the config gives a group or a side of a block."""
    keys = ("weight_block_size", "block_structure", "group_size", "q_group_size")
    found = [value if isinstance(value, list) else [value] for key, value in entries(settings) if key in keys]
    return {size for sizes in found for size in sizes if isinstance(size, int)}


def lowers_zero_points(settings: Settings) -> bool:
    return str(settings.get("checkpoint_format") or settings.get("format")).lower() != "gptq_v2"


def announced(settings: Settings) -> Announced | None:
    """Returns the grid of the config's first group, if it is one whose codes can be kept."""
    first = dict(reversed(list(entries(settings))))
    weights = first.get("weights") or settings
    names = f"{method_of(settings)} {first.get('format')} {first.get('quant_algo')}".lower()
    if "nvfp4" in names:
        return Announced(NVFP4, 16)
    if "mxfp4" in names:
        return Announced(MXFP4, 32)
    bits, block = weights.get("bits", weights.get("num_bits")), weights.get("group_size")
    if bits not in (2, 3, 4, 8) or weights.get("type", "int") != "int" or settings.get("desc_act"):
        return None
    is_symmetric = weights.get("sym", weights.get("symmetric", method_of(settings) != "awq"))
    return Announced(
        integers(bits, is_centred=True), block if isinstance(block, int) and block > 0 else None, not is_symmetric
    )
