"""Where mobius 0.1 departs from transformers, and how to bring it back. The rehearsal checks each."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

# transformers has these built in, and so does not save them; mobius then takes another router.
_IMPLIED = {"deepseek_v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}}


def settings_for_mobius(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without any pointer to code, and without a quantization that is undone on loading."""
    kept = {key: value for key, value in config.items() if key not in ("auto_map", "quantization_config")}
    return _IMPLIED.get(config["model_type"], {}) | kept


def initializers(package: Any) -> list[ir.Value]:
    return [value for model in package.values() for value in model.graph.initializers.values()]


def unset_weights(package: Any) -> list[str]:
    return [value.name or "" for value in initializers(package) if value.const_value is None]


def add_single_experts(package: Any, weights: Mapping[str, Any]) -> None:
    """It finds DeepSeek's experts only where they are stacked, and they are published one by one."""
    stored = {name: name.replace(".moe.experts.", ".experts.") for name in unset_weights(package)}
    if found := {name: weights[other] for name, other in stored.items() if other in weights}:
        package.apply_weights(found)


def unround_yarn(package: Any, config: Any) -> None:
    """It rounds the ends of YaRN's ramp even where the model does not, so GPT-OSS would drift with the position."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn" or rope.get("truncate", True):
        return
    frequencies, scale = ROPE_INIT_FUNCTIONS["yarn"](config)
    for value in initializers(package):
        function = {"cos_cache": torch.cos, "sin_cache": torch.sin}.get((value.name or "").rpartition(".")[2])
        table = value.const_value
        if function is not None and table is not None and table.shape[1] == len(frequencies):
            angles = torch.outer(torch.arange(table.shape[0], dtype=torch.float32), frequencies)
            value.const_value = ir.Tensor(
                (scale * function(angles)).numpy().astype(table.dtype.numpy()), name=value.name
            )


def scale_latent_attention(package: Any, config: Any) -> None:
    """With YaRN, DeepSeek's attention also has a larger scale, which it leaves out."""
    rope = getattr(config, "rope_parameters", None) or {}
    if not getattr(config, "kv_lora_rank", None) or not rope.get("mscale_all_dim") or rope.get("factor", 1) <= 1:
        return
    factor = (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    for node in (node for model in package.values() for node in model.graph):
        if node.op_type.endswith("Attention") and "scale" in node.attributes:
            node.attributes["scale"] = ir.AttrFloat32("scale", factor * node.attributes["scale"].as_float())


def widen_value_caches(package: Any) -> None:
    """onnxruntime-genai has one head size, and DeepSeek's values are narrower than its keys. Zeros make up the rest."""
    for graph in (model.graph for model in package.values()):
        for node in [node for node in graph if node.op_type == "Attention" and len(node.inputs) > 5]:
            sizes = [cache.shape[-1] for cache in node.inputs[4:6] if cache is not None and cache.shape]
            if len(sizes) < 2 or not all(isinstance(size, int) for size in sizes) or sizes[1] >= sizes[0]:
                continue
            wide, narrow = sizes
            padding = _resized_heads(node.inputs[2], narrow, wide)
            graph.insert_before(node, padding)
            node.replace_input_with(2, padding[-1].outputs[0])
            result, users = node.outputs[0], list(node.outputs[0].uses())
            cutting = _resized_heads(result, wide, narrow)
            graph.insert_after(node, cutting)
            for user, index in users:
                user.replace_input_with(index, cutting[-1].outputs[0])
            result.shape = None
            for cache in (node.inputs[5], node.outputs[2]):
                cache.shape = cache.shape and ir.Shape([*cache.shape[:-1], wide])


def _resized_heads(value: ir.Value, old: int, new: int) -> list[ir.Node]:
    """[batch, tokens, heads * old] -> [batch, tokens, heads * new]. A negative padding cuts."""
    nodes = []
    steps = [("Reshape", [0, 0, -1, old]), ("Pad", [0] * 7 + [new - old]), ("Reshape", [0, 0, -1])]
    name = f"{value.name}_heads_of_{new}"
    for index, (operator, numbers) in enumerate(steps):
        constant = ir.node("Constant", [], {"value_ints": numbers}, name=f"{name}_sizes_{index}")
        step = ir.node(operator, [value, constant.outputs[0]], name=f"{name}_{index}")
        constant.outputs[0].name, step.outputs[0].name = constant.name, step.name
        nodes += [constant, step]
        value = step.outputs[0]
    return nodes


def set_image_statistics(file: Path, original: Mapping[str, Any]) -> None:
    """It writes CLIP's, unless it can load the model's processor, which takes torchvision."""
    limits = original.get("size") or {}
    wanted = {"mean": original.get("image_mean"), "std": original.get("image_std")}
    wanted |= {"min_pixels": limits.get("shortest_edge"), "max_pixels": limits.get("longest_edge")}
    content = json.loads(file.read_bytes())
    for step in content["processor"]["transforms"]:
        attributes = step["operation"].get("attrs", {})
        attributes |= {key: value for key, value in wanted.items() if key in attributes and value}
    file.write_text(json.dumps(content, indent=4), encoding="utf-8")
