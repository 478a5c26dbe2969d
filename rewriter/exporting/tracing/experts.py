"""transformers' experts hook -> the rows sorted by expert, and one Gemm for each expert's run of them.

Unlike a gather of the matrices, this copies no weights, and computes only what the router chose.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from onnx_qmoe.exporting.tracing.recorder import Recorder, Traced
from onnx_qmoe.exporting.tracing.stored import Stored


def sorted_experts(
    r: Recorder, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    (tokens, k), ids = top_k_index.shape, top_k_index.reshape(-1)
    first = "gate_up_proj" if module.has_gate else "up_proj"
    chosen = (ids[:, None] == torch.arange(len(getattr(module, first)))).long()
    counts = r.sum(chosen.value, 0, keepdims=False)
    order = _argsort(r, ids)

    def projected(rows: Tensor, name: str) -> Tensor:
        biases = getattr(module, f"{name}_bias") if module.has_bias else None
        return _grouped(r, rows, counts, getattr(module, name), biases, module.is_transposed)

    rows = projected(_rows(r, hidden_states, order.div(k, rounding_mode="trunc")), first)
    rows = projected(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), "down_proj")
    if module.has_post_expert_norm:
        rows = module._apply_post_expert_norm(rows, _rows(r, ids, order))
    rows = _rows(r, rows, _argsort(r, order)).view(tokens, k, -1)
    return (rows * top_k_weights.view(tokens, k, 1)).sum(dim=1).to(hidden_states.dtype)


def _argsort(r: Recorder, keys: Tensor) -> Traced:
    _, order = r.ops("TopK", r.value(keys), r.op("Shape", r.value(keys)), outputs=2, axis=0, largest=0)
    return r.traced(order, keys.shape, torch.int64)


def _rows(r: Recorder, x: Tensor, indices: Tensor) -> Traced:
    return r.traced(r.op("Gather", r.value(x), r.value(indices), axis=0), (*indices.shape, *x.shape[1:]), x.dtype)


def _grouped(
    r: Recorder, rows: Tensor, counts: ir.Value, weights: Stored, biases: Stored | None, is_transposed: bool
) -> Traced:
    runs = r.ops("Split", r.value(rows), counts, outputs=len(weights), axis=0)
    results = []
    for expert, run in enumerate(runs):
        operands = [_of_expert(r, stack, expert) for stack in (weights, biases) if stack is not None]
        results.append(r.op("Gemm", run, *operands, transB=int(not is_transposed)))
    width = weights.shape[2] if is_transposed else weights.shape[1]
    return r.traced(r.op("Concat", *results, axis=0), (rows.shape[0], width), rows.dtype)


def _of_expert(r: Recorder, stack: Stored, expert: int) -> ir.Value:
    return r.weight(Stored(stack.source.taken(0, expert), stack.keys, stack.dtype, f"{stack.label}.{expert}"))
