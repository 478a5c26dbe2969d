"""The one table of formats. Each provider's record says which of them it runs."""

from __future__ import annotations

import dataclasses
from typing import Literal, TypeAlias

FormatName: TypeAlias = Literal["int4", "int8", "int3", "int2", "mxfp4", "nvfp4", "fp8", "wfp4afp8"]
Block: TypeAlias = int | None  # None: a scale a channel, or for fp8 a scale an expert


@dataclasses.dataclass(frozen=True)
class Format:
    name: FormatName
    quant_type: str  # QMoE's attribute
    grid: Literal["int", "mxfp4", "nvfp4", "fp8"]
    bits: int
    default_block: Block = 32
    budget_blocks: tuple[int, ...] = ()  # what a budget may choose from: they run as fast as each other
    in_pypi_builds: bool = True


FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        Format("int4", "int", "int", 4, budget_blocks=(32, 64, 128)),
        Format("int8", "int", "int", 8, budget_blocks=(128, 64)),
        Format("int3", "int", "int", 3, budget_blocks=(32, 128)),
        Format("int2", "int", "int", 2, budget_blocks=(32, 128)),
        Format("mxfp4", "fp4", "mxfp4", 4),
        Format("nvfp4", "nvfp4", "nvfp4", 4, default_block=16),
        Format("fp8", "fp8", "fp8", 8, default_block=128, in_pypi_builds=False),
        Format("wfp4afp8", "wfp4afp8", "mxfp4", 4, in_pypi_builds=False),
    )
}


def block_name(block: Block) -> str:
    return "channel" if block is None else str(block)


@dataclasses.dataclass(frozen=True)
class Precision:
    """A format with its block size."""

    format: Format
    block: Block
    zero_points: bool = False
    down: Format | None = None  # of an MoE layer's fc2, where that has another

    def __str__(self) -> str:
        whole = "per expert" if self.format.grid == "fp8" else "per channel"
        blocks = whole if self.block is None else f"block {self.block}"
        name = self.format.name + (f"+{self.down.name}" if self.down else "")
        return f"{name} {blocks}{' with zero points' if self.zero_points else ''}"
