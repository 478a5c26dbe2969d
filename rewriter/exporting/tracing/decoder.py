"""Traces a checkpoint's language model into one decoder step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch
from transformers import PreTrainedModel

from onnx_qmoe.editing.copying import live_nodes
from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.exporting.generation import special_tokens
from onnx_qmoe.exporting.graph import LOGITS, Boundary, TracedDecoder, TracedGraph, Vision
from onnx_qmoe.exporting.tensors import patterns_for
from onnx_qmoe.exporting.tracing import models
from onnx_qmoe.exporting.tracing.hooks import hooked
from onnx_qmoe.exporting.tracing.recorder import UNTRACEABLE, Recorder, Untraceable, unused_primes
from onnx_qmoe.exporting.tracing.rotary import TABLES
from onnx_qmoe.exporting.tracing.states import States
from onnx_qmoe.exporting.tracing.tracer import Tracer
from onnx_qmoe.exporting.tracing.vision import run_tower
from onnx_qmoe.genai.model_types import vision_model_type
from onnx_qmoe.genai.samples import Expected
from onnx_qmoe.io.load import serialize_without_computed
from onnx_qmoe.rules.graph.nodes import attribute, operands
from onnx_qmoe.targets.target import Export

# A length must exceed any budget of sparse attention, or the trace would not see that.
_BATCHES, _LENGTHS = (1009, 1013, 1019, 1021), (16411, 16417, 16421, 16427)
_USUAL_CONTEXT, _LONGEST_CONTEXT = 4096, 1 << 20


@torch.inference_mode()  # type: ignore[untyped-decorator]
def trace(checkpoint: Checkpoint, how: Export, tokenizer: Expected | None = None) -> TracedDecoder:
    config, dtype = models.read_config(checkpoint), getattr(torch, how.dtype)
    tensors = models.tensors_of(checkpoint, config)
    model = models.load(checkpoint, config, tensors, dtype)
    text = model.config.get_text_config()
    context = min(getattr(text, "max_position_embeddings", None) or _USUAL_CONTEXT, _LONGEST_CONTEXT)
    sizes = {size for tensor in model.state_dict().values() for size in tensor.shape}
    batch, length = (unused_primes(candidates, [*sizes, context])[0] for candidates in (_BATCHES, _LENGTHS))
    recorder = Recorder({batch: "batch_size", length: "sequence_length"})
    states, tracer = States(recorder, batch, length, dtype, models.has_vision(config)), Tracer(recorder)
    boundaries = _Boundaries(recorder)
    models.watch_layers(model, boundaries.mark)
    with hooked(model, states, context, how), naming(model, recorder), tracer:
        logits = model(input_ids=states.ids, position_ids=states.positions, use_cache=False).logits.to(dtype)
        logits.value.name = LOGITS
        recorder.model.graph.outputs.append(logits.value)
        states.connect()
    graph = finished(recorder)
    limits = [limit for value, limit in recorder.limits.items() if value.graph is graph and limit[0] < context]
    context, why_limited = min(limits, default=(context, None))
    used, vision = tracer.used_keys(), None
    if states.is_spatial:
        vision, keys = _trace_vision(model, batch)
        used |= keys
    special = special_tokens(checkpoint, text.to_dict(), tokenizer, logits.shape[-1])
    left_out = sorted(name for name, tensor in tensors.items() if tensor.keys - used)
    return TracedDecoder(
        handed_over(recorder),
        boundaries.found,
        context,
        why_limited,
        patterns_for(left_out, tensors.keys() - left_out),
        logits.shape[-1],
        model.get_input_embeddings().weight.shape[-1],
        special,
        vision,
    )


def _trace_vision(model: PreTrainedModel, groups: int) -> tuple[Vision, set[str]]:
    recorder, config = Recorder({groups: "image_tokens"}), model.config
    with naming(model, recorder), Tracer(recorder) as tracer:
        run_tower(recorder, model, groups)
    finished(recorder)
    special = {name: getattr(config, name) for name in ("image_token_id", "video_token_id", "vision_start_token_id")}
    own, model_type = config.vision_config, vision_model_type(config.model_type) or ""
    sizes = own.patch_size, own.spatial_merge_size, own.temporal_patch_size
    return Vision(handed_over(recorder), model_type, special, *sizes), tracer.used_keys()


class _Boundaries:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._kinds: dict[tuple[Any, ...], int] = {}
        self.found: list[Boundary] = []

    def mark(self, hidden: torch.Tensor, layer: str | None) -> torch.Tensor:
        r = self._recorder
        value = r.op("Identity", r.value(hidden))
        nodes = r.take_nodes()
        r.model.graph.extend(nodes)
        kind = self._kinds.setdefault(tuple(map(_outline, nodes)), len(self._kinds))
        label = "what lies between two layers" if self.found else "the embedding"
        self.found.append(Boundary(value.name or "", layer or label, kind))
        return r.traced(value, hidden.shape, hidden.dtype)


def _outline(node: ir.Node) -> tuple[Any, ...]:
    """What a node has in common with its like in another layer of the same kind."""
    tables = [value.name for value in operands(node) if (value.name or "").startswith(TABLES)]
    settings = [repr(each.value) for name, each in node.attributes.items() if name != "why"]
    return node.op_type, *settings, *tables, *(str(value.shape) for value in operands(node))


@contextlib.contextmanager
def naming(model: PreTrainedModel, recorder: Recorder) -> Iterator[None]:
    """Names each node, and each fault, after the module that it comes from."""
    stack = [""]

    def enter(name: str) -> None:
        stack.append(f"{name}/")
        recorder.prefix = stack[-1]

    def leave() -> None:
        stack.pop()
        recorder.prefix = stack[-1]

    for name, module in list(model.named_modules())[1:]:
        module.register_forward_pre_hook(lambda *_, name=name: enter(name))
        module.register_forward_hook(lambda *_: leave())
    try:
        yield
    except Exception as error:
        why = str(error)
        if not isinstance(error, Untraceable):
            why = f"its code does not run on traced tensors ({type(error).__name__}: {error})"
        raise Untraceable(f"in {stack[-1].strip('/') or 'the model'}, {why}") from error


def finished(recorder: Recorder) -> ir.Graph:
    """Keeps what the outputs need, and raises if some of that could not be traced."""
    graph = recorder.model.graph
    graph.extend(recorder.take_nodes())
    live = live_nodes(recorder.model)
    for node in graph:
        if node in live and node.op_type == UNTRACEABLE:
            raise Untraceable(attribute(node, "why"))
    graph.remove([node for node in graph if node not in live], safe=True)
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]
    graph.sort()
    return graph


def handed_over(recorder: Recorder) -> TracedGraph:
    return TracedGraph(*serialize_without_computed(recorder.model))
