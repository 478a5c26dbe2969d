"""The files that go with a traced model: the config of onnxruntime-genai, the tokenizer and the licences."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_qmoe.exporting.checkpoint import CONFIG, GENERATION, Checkpoint
from onnx_qmoe.exporting.generation import sampling
from onnx_qmoe.exporting.graph import LOGITS, TracedDecoder
from onnx_qmoe.exporting.multimodal import add_settings, write_processor
from onnx_qmoe.genai.config import NAME
from onnx_qmoe.genai.model_types import text_model_type
from onnx_qmoe.planning.offload import usual_context
from onnx_qmoe.rules.fusions.attention import ATTENTION
from onnx_qmoe.rules.graph.nodes import attribute, op_of
from onnx_qmoe.rules.graph.shapes import size_along, width

DECODER = "model.onnx"
_STATES = {"key": "past_key_values", "value": "past_key_values", "conv": "past", "recurrent": "past"}


def copy_companions(checkpoint: Checkpoint, folder: Path) -> None:
    files = checkpoint.tokenizer_files()
    files |= {name: checkpoint.folder / name for name in checkpoint.licences()}
    if checkpoint.holder_of(GENERATION).has(GENERATION):
        files[GENERATION] = checkpoint.holder_of(GENERATION).folder / GENERATION
    if checkpoint.adapter is not None:
        adapter = checkpoint.adapter
        files |= {f"licenses/adapter-{Path(name).name}": adapter.folder / name for name in adapter.licences()}
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


def _genai_settings(checkpoint: Checkpoint, traced: TracedDecoder, decoder: ir.Model) -> dict[str, Any]:
    """Describes a decoder to onnxruntime-genai. It selects no provider."""
    graph = decoder.graph
    names = [value.name or "" for value in graph.inputs]
    states = [kind for kind in _STATES if any(name.endswith(f".{kind}") for name in names)]
    keys = [value for value in graph.inputs if (value.name or "").endswith(".key")]
    first_attention = next(node for node in graph if op_of(node) == ATTENTION)
    part = {
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        "filename": DECODER,
        "head_size": width(keys[0]),
        "hidden_size": traced.hidden_size,
        "inputs": {name: name for name in names if not name.startswith("past")}
        | {f"past_{kind}_names": f"{_STATES[kind]}.%d.{kind}" for kind in states},
        "outputs": {LOGITS: LOGITS} | {f"present_{kind}_names": f"present.%d.{kind}" for kind in states},
        "num_attention_heads": attribute(first_attention, "num_heads"),
        "num_hidden_layers": (len(graph.outputs) - 1) // 2,
        "num_key_value_heads": size_along(keys[0], 1),
    }
    model = {
        "type": text_model_type(checkpoint.read(CONFIG)["model_type"]),
        "vocab_size": traced.vocabulary,
        "context_length": traced.context,
        "decoder": part,
        **traced.special_tokens,
    }
    if traced.vision is not None:
        add_settings(model, traced.vision)
    search = {"max_length": min(traced.context, usual_context(decoder)), "past_present_share_buffer": True}
    return {"model": model, "search": search | sampling(checkpoint, traced.vocabulary)}


def write_settings(checkpoint: Checkpoint, traced: TracedDecoder, decoder: ir.Model, folder: Path) -> None:
    settings = _genai_settings(checkpoint, traced, decoder)
    (folder / NAME).write_text(json.dumps(settings, indent=4) + "\n", encoding="utf-8")
    config = checkpoint.plain_config()  # by which the Hub knows a model
    config.get("text_config", config)["vocab_size"] = traced.vocabulary
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    if traced.vision is not None:
        write_processor(checkpoint, traced.vision, folder)
