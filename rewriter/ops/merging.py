"""Sibling linears in one format become one MatMulNBits and a Split. Each stays a site of its own."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import onnx_ir as ir

from onnx_qmoe.editing.builder import Builder
from onnx_qmoe.ops.matmul_nbits import MatMulReplacement
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.rules.fusions.siblings import find_siblings


@dataclasses.dataclass(eq=False)
class Merged:
    members: list[MatMulReplacement]  # in the order of the graph, and of their rows
    _outputs: dict[Replacement, ir.Value] = dataclasses.field(default_factory=dict)

    def emit(self, build: Builder, tensors: Sequence[Mapping[str, ir.Value]], member: Replacement) -> ir.Value:
        """Write one member's nodes. The first also writes the shared ones, and each adds its own bias."""
        assert isinstance(member, MatMulReplacement)
        if not self._outputs:
            widths = [each.width for each in self.members]
            whole = member.linear(build, tensors, sum(widths))
            parts = build.ops("Split", whole, build.constant(widths), outputs=len(widths), axis=-1)
            for each, part in zip(self.members, parts, strict=True):
                part.dtype = each.dtype
                self._outputs[each] = part
        return member.with_bias(build, self._outputs[member])


def merged_siblings(
    replacements: Sequence[Replacement], first_of: Mapping[Replacement, Replacement]
) -> dict[Replacement, Merged]:
    """Find the replacements that can share a node.

    `first_of` names the owner of each one's weights. Shared weights are merged alike everywhere, or not at all.
    """
    linears = {each.site.match: each for each in replacements if isinstance(each, MatMulReplacement)}
    groups: dict[Hashable, list[MatMulReplacement]] = {}
    for number, siblings in enumerate(find_siblings(linears)):
        for each in (linears[match] for match in siblings):
            groups.setdefault((number, each.precision, each.dtype, each.accuracy_level), []).append(each)

    company: dict[Replacement, Sequence[Replacement]] = {each: group for group in groups.values() for each in group}
    arrangements: dict[Replacement, set[tuple[Replacement, ...]]] = {}
    for replacement in replacements:
        owners = tuple(first_of[other] for other in company.get(replacement, [replacement]))
        arrangements.setdefault(first_of[replacement], set()).add(owners)

    merged: dict[Replacement, Merged] = {}
    for group in groups.values():
        are_distinct = len({first_of[each] for each in group}) == len(group)
        if len(group) > 1 and are_distinct and all(len(arrangements[first_of[each]]) == 1 for each in group):
            merged |= dict.fromkeys(group, Merged(group))
    return merged
