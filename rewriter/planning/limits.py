"""The whole model against its target: what would not load there, and what is more than some devices take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from onnx_qmoe.io.datafile import INLINE_BELOW
from onnx_qmoe.io.staging import data_paths
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.ops.splice import sharing_weights
from onnx_qmoe.rules.graph.nodes import attribute, describe, graphs_of, nodes_of, op_of
from onnx_qmoe.targets import use_target_that
from onnx_qmoe.targets.target import Target
from onnx_qmoe.text import plural, size

_MOST_SHARDS = 100


def why_unloadable(target: Target, model: ir.Model) -> str | None:
    """Names a node outside the experts that one of the target's providers takes, and then refuses."""
    for provider in target.providers:
        for operator, name in provider.unusable_attributes:
            for node in nodes_of(model.graph):
                if op_of(node) == operator and attribute(node, name):
                    other = use_target_that(lambda each: not any(its.unusable_attributes for its in each.providers))
                    remedy = f"export the model for {provider.label}, or {other}"
                    return f"{describe(node)} sets {name}, which {provider.label} does not have; {remedy}"
    return None


def _tensor_sizes(model: ir.Model, replacements: Sequence[Replacement]) -> dict[str, int]:
    """Lists the bytes of the output's tensors: those that stay by their names, and new ones by their sites'."""
    sizes: dict[str, int] = {}
    for graph in graphs_of(model.graph):
        sizes |= {name: value.const_value.nbytes for name, value in graph.initializers.items() if value.const_value}
    for each in replacements:
        if each.site.freed_bytes:
            for name in each.site.match.aliases:
                sizes.pop(name, None)
    for each, *_ in sharing_weights(replacements):
        sizes |= {f"{each.site.name}/{name}": nbytes for name, nbytes in each.tensor_sizes().items()}
    return sizes


def limit_warnings(
    target: Target, model: ir.Model, replacements: Sequence[Replacement], max_shard_size: int | None
) -> Iterator[str]:
    limited = {provider.label: provider.limits for provider in target.providers if provider.limits}
    if not replacements or not (limited or max_shard_size):
        return
    sizes, experts = _tensor_sizes(model, replacements), max(each.experts for each in replacements)
    if max_shard_size:
        consequence = "a tensor cannot be split, so each has a larger file to itself"
        yield from _above(sizes, max_shard_size, "--max-shard-size", consequence)
    for label, limits in limited.items():
        if experts > limits.experts:
            yield (
                f"{experts} experts need a workgroup of as many threads, and {label} promises only "
                f"{limits.experts}; a smaller GPU will refuse the model"
            )
        limit = f"the buffer limit of {limits.tensor_bytes >> 20} MiB that {label} promises"
        consequence = "a GPU whose maxBufferSize is below that will refuse the model"
        yield from _above(sizes, limits.tensor_bytes, limit, consequence)
        if min(sum(sizes.values()), max_shard_size or math.inf) > limits.file_bytes:
            yield f"browsers read no file above {limits.file_bytes >> 30} GiB; use --max-shard-size 2GB for them"


def _above(sizes: Mapping[str, int], most_bytes: int, limit: str, consequence: str) -> Iterator[str]:
    large = [name for name, nbytes in sizes.items() if nbytes > max(most_bytes, INLINE_BELOW)]
    if large:
        largest = max(large, key=sizes.__getitem__)
        tensors = f"{plural(len(large), 'tensor')} above {limit}"
        yield f"{tensors}, up to '{largest}' with {size(sizes[largest])}; {consequence}"


def shard_note(model_path: Path) -> str:
    """Says how many shards a written model has."""
    count = len(data_paths(model_path, is_sharded=True))
    note = f"the data of {model_path.name} is in {plural(count, 'shard')}"
    if count > _MOST_SHARDS:
        return f"{note}, and Transformers.js takes at most {_MOST_SHARDS}"
    return f"{note}; Transformers.js needs use_external_data_format: {count}"
