"""One record a target. Nothing outside this package names a provider. It imports neither NumPy nor ONNX."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Literal, TypeAlias

from onnx_qmoe.targets import cpu, cuda, webgpu
from onnx_qmoe.targets.formats import Precision, block_name
from onnx_qmoe.targets.target import Target

TargetName: TypeAlias = Literal["cuda", "portable", "cpu", "webgpu"]
ProviderName: TypeAlias = Literal["cuda", "cpu", "webgpu"]
LayoutName: TypeAlias = Literal["raw", "cuda"]  # as users say it
LAYOUT_NAMES = typing.get_args(LayoutName)

PORTABLE = Target("portable", (cuda.PROVIDER, cpu.PROVIDER), wider=cpu.TARGET)
TARGETS = {target.name: target for target in (cuda.TARGET, PORTABLE, cpu.TARGET, webgpu.TARGET)}
PROVIDERS = {provider.name: provider for target in TARGETS.values() for provider in target.providers}
HOST = cpu.TARGET  # runs on every machine, so it stands in for the others
PREPACKING = cuda.TARGET  # the one whose weights have a layout of their own


def default_target(precisions: Sequence[Precision], gpu_runs: bool = False) -> Target:
    order = (cuda.TARGET,) if gpu_runs else (PORTABLE, cpu.TARGET, cuda.TARGET)
    return next((target for target in order if all(map(target.runs, precisions))), order[0])


def objection(target: Target, precision: Precision) -> str | None:
    """If the target cannot run it: that, and the nearest combination that works."""
    if target.runs(precision):
        return None
    elsewhere = [f"--target {other.name}" for other in TARGETS.values() if other.runs(precision)]
    if blocks := target.blocks(precision.format, precision.zero_points):
        nearest = min(blocks, key=lambda block: abs((block or 1024) - (precision.block or 1024)))
        if precision.block == precision.format.default_block and target.default_block(precision.format) in blocks:
            nearest = target.default_block(precision.format)
        remedy = f"use --block-size {block_name(nearest)}"
    elif target.blocks(precision.format):
        remedy = "leave out --zero-points"
    else:
        remedy = f"use --format {'int8' if precision.format.bits == 8 else 'int4'}"
    return f"the {target.name} target cannot run {precision}; {', or '.join([remedy, *elsewhere])}"
