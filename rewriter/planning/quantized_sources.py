"""The precision for experts that are block-quantized already, when the user asks for none."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.stored_codes import StoredGrid
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.rules.moe.traces import listing
from onnx_qmoe.targets.formats import Precision
from onnx_qmoe.targets.target import Target


def grid_to_keep(site: Site, settings: Settings) -> StoredGrid | None:
    """Returns a site's own grid, unless the options ask for another. Naming its own format asks for no other."""
    grid = site.stored_grid
    if grid is None or settings.asked - {"format"}:
        return None
    if settings.asked and settings.precision.format != grid.precision.format:
        return None
    return grid


def expert_precision(site: Site, settings: Settings) -> Precision:
    """Returns the precision that the options ask for, or the source's own where they ask for no other."""
    grid, target, asked = site.stored_grid, settings.target, settings.precision
    if grid is None or "block_size" in settings.asked:
        return asked
    if grid_to_keep(site, settings) is not None:
        return lossless_precision(grid, target) or _no_narrower(grid, target, asked)
    in_own_blocks = dataclasses.replace(asked, block=grid.precision.block)
    if not grid.fits(asked) and grid.fits(in_own_blocks) and target.runs(in_own_blocks):
        return in_own_blocks
    return asked


def lossless_precision(grid: StoredGrid, target: Target) -> Precision | None:
    """Finds the largest block of the same width in which the target holds the same numbers."""
    own = grid.precision
    blocks = sorted(target.blocks(own.format, own.zero_points), key=lambda block: -(block or 0))
    return next(filter(grid.fits, (dataclasses.replace(own, block=block) for block in blocks)), None)


def _no_narrower(grid: StoredGrid, target: Target, usual: Precision) -> Precision:
    same_width = dataclasses.replace(usual, format=grid.precision.format)
    if not target.runs(same_width):
        same_width = dataclasses.replace(same_width, block=target.default_block(same_width.format))
    if grid.bits > usual.format.bits and target.runs(same_width):
        return same_width
    return usual


def _is_scaled(each: Replacement) -> bool:
    """Whether any of its weights are stored with scales, on whatever grid."""
    linears = [linear for projection in each.projections for linear in projection.linears[0]]
    return each.site.has_experts and any(linear.operand.scales for linear in linears)


def notes_on_sources(replacements: Sequence[Replacement]) -> list[str]:
    indices: dict[str, list[int]] = {}
    for each in filter(_is_scaled, replacements):
        grid = each.site.stored_grid
        if grid is None:
            note = f"the experts are quantized already, and are requantized to {each.precision}"
        elif grid.fits(each.precision):
            note = f"the experts are quantized already, and keep their codes and scales as {each.precision}"
        else:
            note = f"requantized from {grid.precision} to {each.precision}, which adds a second rounding error"
            if lossless_precision(grid, each.target) is None:
                note += f"; the {each.target.name} target does not run the former"
        indices.setdefault(note, []).append(each.site.index)
    return [f"layer {listing(numbers)}: {note}" for note, numbers in indices.items()]
