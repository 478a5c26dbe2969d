"""A model with vision as onnxruntime-genai lays it out: the tower, the embedding and the decoder, each a model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.editing.copying import ModelCopy, live_nodes, remove_made_dead
from onnx_qmoe.exporting.checkpoint import PREPROCESSOR, PROCESSOR, Checkpoint
from onnx_qmoe.exporting.graph import IMAGE_FEATURES, IMAGE_GRID, PIXELS, Vision
from onnx_qmoe.rules.graph.nodes import operand
from onnx_qmoe.rules.graph.shapes import width

FILES = {"decoder": "decoder/model.onnx", "embedding": "embedding/model.onnx", "vision": "vision_encoder/model.onnx"}
_EMBEDDINGS = "inputs_embeds"
_NO_PADDING = "a model with vision takes no padded prompts: give them one at a time"  # the runtime quotes this name
# transformers' defaults for this kind of image processor.
_USUAL = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "rescale_factor": 1 / 255,
}
_USUAL_PIXELS = {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}


def split_off_embedding(model: ir.Model, first_boundary: ir.Node, image_token: int, pad: int | None) -> ir.Model:
    """Makes the decoder start from the hidden states at that boundary, and returns a model that computes them."""
    copy = ModelCopy(model, {})
    embedding = _with_images(copy.model, copy.values[operand(first_boundary, 0)], image_token, pad)
    were_live, ids, hidden = live_nodes(model), model.graph.inputs[0], first_boundary.outputs[0]
    given = ir.Value(name=_EMBEDDINGS, type=hidden.type, shape=hidden.shape)
    first_boundary.replace_input_with(0, given)
    model.graph.inputs[0] = given
    remove_made_dead(model, were_live)
    ids.replace_all_uses_with(given)  # what is left measures its first two axes
    return embedding


def _with_images(model: ir.Model, embedded: ir.Value, image_token: int, pad: int | None) -> ir.Model:
    """The n-th image token takes the n-th row of features. A decode step has no features, and may have such a token."""
    graph, build, were_live = model.graph, Builder(model, "images/"), live_nodes(model)
    ids, size = graph.inputs[0], width(embedded)
    features = ir.Value(name=IMAGE_FEATURES, type=embedded.type, shape=ir.Shape(["image_tokens", size]))
    is_image = build.op("Equal", build.op("Reshape", ids, build.constant([-1])), build.constant(image_token))
    places = build.op("Transpose", build.op("NonZero", is_image))
    zero = build.constant([0])
    count = build.op("Min", *(build.op("Shape", each, end=1) for each in (places, features)))
    updates = [build.op("Slice", each, zero, count, zero) for each in (places, features)]
    rows = build.op("ScatterND", build.op("Reshape", embedded, build.constant([-1, size])), *updates)
    shape = build.op("Shape", embedded)
    if pad is not None:
        shape = build.op("Add", shape, _has_padding(build, ids, pad))
    result = build.op("Reshape", rows, shape)
    producer = result.producer()
    assert producer is not None
    producer.name = _NO_PADDING
    result.name, result.type, result.shape = _EMBEDDINGS, embedded.type, embedded.shape
    graph.extend(build.take_nodes())
    graph.outputs[:] = [result]
    remove_made_dead(model, were_live)
    graph.inputs[:] = [ids, features]
    return model


def _has_padding(build: Builder, ids: ir.Value, pad: int) -> ir.Value:
    """One for a prompt with padding, which then fails. onnxruntime-genai forgets it after such a model's first step."""
    is_prompt = build.op("Greater", build.op("Shape", ids, start=1), build.constant(1))
    is_padding = build.op("And", build.op("Equal", ids, build.constant(pad)), is_prompt)
    return build.op("ReduceMax", build.op("Cast", is_padding, to=int(ir.DataType.INT64)), keepdims=0)


def add_settings(model: dict[str, Any], vision: Vision) -> None:
    """Adds the two other parts to the `model` of a genai_config.json."""

    def part(name: str, inputs: tuple[str, ...], output: str) -> dict[str, Any]:
        return {"filename": FILES[name], "inputs": {each: each for each in inputs}, "outputs": {output: output}}

    model["decoder"]["filename"] = FILES["decoder"]
    model["embedding"] = part("embedding", ("input_ids", IMAGE_FEATURES), _EMBEDDINGS)
    model["vision"] = part("vision", (PIXELS, IMAGE_GRID), IMAGE_FEATURES)
    model["vision"] |= {"config_filename": PROCESSOR, "spatial_merge_size": vision.merge, "patch_size": vision.patch}
    model |= {"type": vision.model_type, **vision.special_tokens}


def write_processor(checkpoint: Checkpoint, vision: Vision, folder: Path) -> None:
    """Writes the steps by which onnxruntime-genai turns an image into patches, as transformers' processor does."""
    own = checkpoint.read(PROCESSOR).get("image_processor") or checkpoint.read(PREPROCESSOR)
    settings, pixels = _USUAL | own, _USUAL_PIXELS | (own.get("size") or {})
    least, most = (own.get("min_pixels") or pixels["shortest_edge"], own.get("max_pixels") or pixels["longest_edge"])
    sizes = {"patch_size": vision.patch, "merge_size": vision.merge}
    steps = {
        "DecodeImage": {"color_space": "RGB"},
        "ConvertRGB": {},
        "Resize": {"height": 448, "width": 448, "smart_resize": 1, "min_pixels": least, "max_pixels": most, **sizes},
        "Rescale": {"rescale_factor": settings["rescale_factor"]},
        "Normalize": {"mean": settings["image_mean"], "std": settings["image_std"], "qwen2_5_vl": 1},
        "PatchImage": {"temporal_patch_size": vision.frames, **sizes},
    }
    transforms = [{"operation": {"name": name.lower(), "type": name, "attrs": each}} for name, each in steps.items()]
    content = {"processor": {"name": "image_processor", "transforms": transforms}}
    (folder / PROCESSOR).write_text(json.dumps(content, indent=4) + "\n", encoding="utf-8")
