"""The precision for weights that are quantized already, when the user asks for none."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.stored_codes import StoredGrid
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.moe.traces import listing
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Target
from onnx_qmoe.text import plural

_MATMUL_BLOCKS = (128, 64, 32)  # which every provider runs fast
_SHORTEST_BLOCK = 16  # columns in another order look like shorter ones


def grid_to_keep(site: Site, settings: Settings) -> StoredGrid | None:
    """Returns a site's own grid, unless the options ask for another. Naming its own format asks for no other."""
    grid = site.stored_grid
    if grid is None or settings.asked - {"format"}:
        return None
    if settings.asked and settings.precision.format != grid.format:
        return None
    return grid


def expert_precision(site: Site, settings: Settings) -> Precision:
    """Returns the precision that the options ask for, or the source's own where they ask for no other."""
    grid, target, asked = site.stored_grid, settings.target, settings.precision
    if grid is None or "block_size" in settings.asked:
        return asked
    if grid_to_keep(site, settings) is not None:
        lossless = lossless_precision(site, settings)
        if lossless is None and settings.must_offload:
            return asked
        return lossless or _no_narrower(grid, target, asked)
    in_own_blocks = dataclasses.replace(asked, block=grid.block)
    if not grid.fits(asked) and grid.fits(in_own_blocks) and target.runs(in_own_blocks):
        return in_own_blocks
    return asked


def lossless_precision(site: Site, settings: Settings) -> Precision | None:
    """Finds the largest block in which the target runs a layer's own format fast, or one that can be offloaded."""
    grid, target = site.stored_grid, settings.target
    assert grid is not None
    blocks = sorted(target.blocks(grid.format, grid.zero_points), key=lambda block: -(block or 0))
    options = [dataclasses.replace(grid.precision, block=block) for block in blocks]
    if settings.must_offload and not settings.asked:
        restated = [
            Precision(each, target.default_block(each)) for each in FORMATS.values() if each.bits == grid.format.bits
        ]
        options = list(filter(target.offloads, [*options, *restated]))
    elif settings.may_offload:
        options.sort(key=lambda each: not target.offloads(each))
    for precision in filter(grid.fits, options):
        with contextlib.suppress(Mismatch):
            if site.plan(target, precision).keeps_pace or settings.asked:
                return precision
    return None


def _no_narrower(grid: StoredGrid, target: Target, usual: Precision) -> Precision:
    same_width = dataclasses.replace(usual, format=grid.format)
    if not target.runs(same_width):
        same_width = dataclasses.replace(same_width, block=target.default_block(same_width.format))
    if grid.format.bits > usual.format.bits and target.runs(same_width):
        return same_width
    return usual


def kept_matmul_precision(site: Site, settings: Settings) -> Precision | None:
    """Finds the precision in which a linear layer keeps its codes, unless the options ask for another."""
    grid, asked = site.stored_grid, settings.matmul_precision
    if grid is None or not grid.format.codec.is_integer:
        return None
    chosen = FORMATS["int4" if grid.format.bits <= 4 else "int8"]
    if asked is not None and (asked.format != chosen or asked.block):
        return None
    zero_points = grid.zero_points and chosen == grid.format
    options = [Precision(chosen, block, zero_points) for block in _MATMUL_BLOCKS if not site.columns % block]
    return next(filter(grid.fits, options), None)


def _fate(each: Replacement) -> str:
    grid = each.site.stored_grid
    if each.is_exact:
        return f"quantized already, and keep their codes and scales as {each.precision}"
    if each.keeps_codes:
        return (
            f"quantized already, and keep their codes as {each.precision}; gate and up must share a global scale, "
            "so their blocks' scales are rounded again"
        )
    source: Precision | str | None = each.source_format
    if grid is not None and (grid.block is None or grid.block >= _SHORTEST_BLOCK):
        source = grid.precision
    fate = f"requantized from {source} to {each.precision}, which adds a second rounding error"
    if grid is None or not each.site.has_experts:
        return fate
    if not each.target.runs(grid.precision):
        return f"{fate}; the {each.target.name} target does not run the former"
    if not each.target.keeps_pace(grid.format):
        return f"{fate}; the former is slow on the {each.target.name} target, and --format {grid.format.name} keeps it"
    return fate


def notes_on_sources(replacements: Sequence[Replacement]) -> list[str]:
    groups: dict[tuple[bool, str], list[int]] = {}
    for each in replacements:
        if each.source_format:
            groups.setdefault((each.site.has_experts, _fate(each)), []).append(each.site.index)
    notes = []
    for (has_experts, fate), numbers in groups.items():
        whose = f"{plural(len(numbers), 'linear')} outside the experts: the weights"
        if has_experts:
            whose = f"layer {listing(numbers)}: the experts"
        notes.append(f"{whose} are {fate}")
    return notes
