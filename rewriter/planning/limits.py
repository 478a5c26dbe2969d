"""The whole model against its target: what would not load there, and what is more than some devices take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.rules.graph.nodes import attribute, describe, graphs_of, nodes_of, op_of
from onnx_qmoe.targets import HOST
from onnx_qmoe.targets.target import Target
from onnx_qmoe.text import plural, size


def why_unloadable(target: Target, model: ir.Model) -> str | None:
    """A node outside the experts that one of the target's providers takes, and then refuses."""
    for provider in target.providers:
        for operator, name in provider.unusable_attributes:
            for node in nodes_of(model.graph):
                if op_of(node) == operator and attribute(node, name):
                    return (
                        f"{describe(node)} sets {name}, which {provider.label} does not have; "
                        f"export the model for {provider.label}, or use --target {HOST.name}"
                    )
    return None


def _tensor_sizes(model: ir.Model, replacements: Sequence[Replacement]) -> dict[str, int]:
    """The bytes of the output's tensors: those that stay by their names, and new ones by their sites'."""
    sizes: dict[str, int] = {}
    for graph in graphs_of(model.graph):
        sizes |= {name: value.const_value.nbytes for name, value in graph.initializers.items() if value.const_value}
    for each in replacements:
        if each.site.freed_bytes:
            for name in each.site.match.aliases:
                sizes.pop(name, None)
    for each in replacements:
        for prefix, _, shape, scheme in each.projections:
            for name, (dims, dtype) in scheme.arrays(each.experts, shape).items():
                sizes[f"{each.site.name}/{prefix}{name}"] = math.prod(dims) * dtype.itemsize
    return sizes


def limit_warnings(target: Target, model: ir.Model, replacements: Sequence[Replacement]) -> Iterator[str]:
    for provider in target.providers:
        if provider.limits is None or not replacements:
            continue
        limits, sizes = provider.limits, _tensor_sizes(model, replacements)
        if (experts := max(each.experts for each in replacements)) > limits.experts:
            yield (
                f"{experts} experts need a workgroup of as many threads, and {provider.label} promises only "
                f"{limits.experts}; a smaller GPU will refuse the model"
            )
        if large := [name for name, nbytes in sizes.items() if nbytes > limits.tensor_bytes]:
            largest = max(large, key=sizes.__getitem__)
            yield (
                f"{plural(len(large), 'tensor')} above the buffer limit of {limits.tensor_bytes >> 20} MiB that every "
                f"{provider.label} device has, up to '{largest}' with {size(sizes[largest])}; a GPU whose "
                "maxBufferSize is smaller will refuse the model"
            )
