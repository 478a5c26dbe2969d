"""Traces a vision tower of the kind that onnxruntime-genai feeds for Qwen: one image's patches in, its features out."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel
from transformers.vision_utils import _interpolation_axis_taps_weights

from onnx_qmoe.editing.builder import MICROSOFT
from onnx_qmoe.exporting.graph import IMAGE_FEATURES, IMAGE_GRID, PIXELS, Image
from onnx_qmoe.exporting.tracing.recorder import Recorder

_NAME = "onnx_qmoe_vision"
_GRID = (1, 4, 6)  # frames, rows and columns of the patches that are compared


def tower_of(model: PreTrainedModel) -> Any:
    return model.base_model.visual


def _patch_numbers(tower: Any) -> int:
    return tower.patch_embed.proj.weight.shape[1:].numel()


def run_tower(r: Recorder, model: PreTrainedModel, groups: int) -> None:
    """Runs the tower under the tracer. The recorder's one open axis counts the groups of patches that are merged."""
    tower = tower_of(model)
    count, merge = groups * tower.spatial_merge_size**2, tower.spatial_merge_size
    shape = (count, _patch_numbers(tower))
    pixels = r.traced(r.input(PIXELS, shape, torch.float32), shape, torch.float32)
    grid = r.traced(r.input(IMAGE_GRID, (1, 3), torch.int64), (1, 3), torch.int64)
    height, width = grid[:, 1], grid[:, 2]
    size = r.op("Gather", r.op("Shape", pixels.value), r.constant(0))
    places = r.traced(r.op("Range", r.constant(0), size, r.constant(1)), [count], torch.int64)
    group, within = places // merge**2, places % merge**2
    rows = group // (width // merge) * merge + within // merge
    columns = group % (width // merge) * merge + within % merge

    settings = tower.num_grid_per_side, tower.interpolation_mode, tower.interpolation_align_corners
    row_taps, row_weights = _interpolation_axis_taps_weights(rows, height, *settings)
    column_taps, column_weights = _interpolation_axis_taps_weights(columns, width, *settings)
    AttentionInterface.register(_NAME, functools.partial(_attend, r))
    tower.config._attn_implementation = _NAME
    tower.patch_embed.proj.forward = functools.partial(_embed_patches, tower.patch_embed.proj)
    features = tower(
        pixels,
        grid,
        interp_indices=(row_taps[:, :, None] * tower.num_grid_per_side + column_taps[:, None]).flatten(1),
        interp_weights=(row_weights[:, :, None] * column_weights[:, None]).flatten(1),
        position_ids=torch.stack([rows, columns], dim=-1),
        cu_seqlens=torch.tensor([0, count]),
    ).pooler_output
    features.value.name = IMAGE_FEATURES
    r.model.graph.outputs.append(features.value)


def _embed_patches(convolution: Any, patches: Tensor) -> Tensor:
    """Its kernel is as large as a patch."""
    return torch.nn.functional.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def _attend(r: Recorder, _: Any, query: Tensor, key: Tensor, value: Tensor, scaling: float, **__: Any) -> Any:
    rows = [each.transpose(1, 2).flatten(2) for each in (query, key, value)]
    result = r.op("MultiHeadAttention", *map(r.value, rows), domain=MICROSOFT, num_heads=query.shape[1], scale=scaling)
    return r.traced(result, rows[0].shape, query.dtype).unflatten(2, (query.shape[1], -1)), None


def drawn_image(model: PreTrainedModel) -> Image:
    """Returns a small image, and what transformers makes of it."""
    tower, grid = tower_of(model), torch.tensor([_GRID])
    pixels = torch.randn(int(grid.prod()), _patch_numbers(tower), generator=torch.Generator().manual_seed(0))
    return Image(pixels.numpy(), grid.numpy(), tower(pixels, grid).pooler_output.numpy())
