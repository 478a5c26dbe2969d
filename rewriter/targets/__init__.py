"""One module a target. Other packages ask a target what it can do. Importing this needs neither NumPy nor ONNX."""

from __future__ import annotations

import typing
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from onnx_qmoe.targets import cpu, cuda, portable, webgpu
from onnx_qmoe.targets.formats import Format, Precision, block_name
from onnx_qmoe.targets.target import Target

TARGETS = {
    target.name: target
    for target in (
        cuda.TARGET,
        portable.TARGET,
        cpu.TARGET,
        webgpu.TARGET,
    )
}
PROVIDERS = {provider.name: provider for target in TARGETS.values() for provider in target.providers}

# For the public functions' type hints only. A test holds them to the tables.
TargetName: TypeAlias = Literal["cuda", "portable", "cpu", "webgpu"]
ProviderName: TypeAlias = Literal["cuda", "cpu", "webgpu"]
LayoutName: TypeAlias = Literal["raw", "cuda"]  # as users say it
LAYOUT_NAMES = typing.get_args(LayoutName)


def default_target(precisions: Sequence[Precision], gpu_runs: bool = False) -> Target:
    """Choose the best-ranked target that runs all the precisions, or else the best-ranked one."""
    ranked = sorted((each for each in TARGETS.values() if each.auto_rank), key=lambda each: each.auto_rank)
    if gpu_runs:
        ranked = [target for target in ranked if target.needs_device]
    for target in ranked:
        if all(map(target.runs, precisions)):
            return target
    return ranked[0]


def target_that(can: Callable[[Target], bool]) -> Target:
    """Choose among the targets that can do something, preferring one that asks for no device."""
    return min(filter(can, TARGETS.values()), key=lambda target: any(each.needs_device for each in target.providers))


def plain_target() -> Target:
    """Choose the target that needs no device at all, for work that may run anywhere."""
    return target_that(lambda target: not target.needs_device)


def prepacking_target() -> Target:
    """Choose the target whose weights have a layout of their own."""
    return target_that(lambda target: all(provider.prepacks for provider in target.providers))


def use_target_that(can: Callable[[Target], bool]) -> str:
    """Word the remedy for a refusal: a target that can do what the chosen one cannot."""
    return f"use --target {target_that(can).name}"


def target_for_layout(chosen: Format, layout: LayoutName) -> Target:
    """Choose the target whose weights have this layout. A format that has no raw layout comes prepacked."""

    def is_raw(target: Target) -> bool:
        return target.layout(chosen) == "raw"

    if layout == "raw" and any(map(is_raw, TARGETS.values())):
        return target_that(is_raw)
    return prepacking_target()


def objection(target: Target, precision: Precision) -> str | None:
    """Say that the target cannot run the precision, and what works instead. Return None if it can."""
    if target.runs(precision):
        return None
    elsewhere = [f"--target {other.name}" for other in TARGETS.values() if other.runs(precision)]
    remedies = ", or ".join([_nearest_option(target, precision), *elsewhere])
    return f"the {target.name} target cannot run {precision}; {remedies}"


def _nearest_option(target: Target, precision: Precision) -> str:
    chosen = precision.format
    blocks = target.blocks(chosen, precision.zero_points)
    if precision.block == chosen.default_block and target.default_block(chosen) in blocks:
        return f"use --block-size {block_name(target.default_block(chosen))}"
    if blocks:
        nearest = min(blocks, key=lambda block: abs((block or 1024) - (precision.block or 1024)))
        return f"use --block-size {block_name(nearest)}"
    if target.blocks(chosen):
        return "leave out --zero-points"
    if chosen.bits == 8:
        return "use --format int8"
    return "use --format int4"
