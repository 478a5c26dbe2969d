"""The one table of formats. Each provider's record says which of them it runs."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from onnx_qmoe.cupy_kernels.grids.codec import Codec

# For the public functions' type hints only. A test holds it to the table.
FormatName: TypeAlias = Literal["int4", "int8", "int3", "int2", "mxfp4", "nvfp4", "fp8", "wfp4afp8"]
Block: TypeAlias = int | None  # None: a scale a channel, or a scale an expert if the grid has tiles


@dataclasses.dataclass(frozen=True)
class Format:
    name: FormatName
    quant_type: str  # QMoE's attribute
    grid: str  # a key of cupy_kernels' GRIDS; ask `codec` for its properties
    bits: int
    default_block: Block = 32
    budget_blocks: tuple[int, ...] = ()  # what a budget may choose from: they decode as fast as each other
    in_pypi_builds: bool = True
    gated_only: bool = False  # whether its kernels have no activation but SwiGLU

    @property
    def codec(self) -> Codec:
        from onnx_qmoe.cupy_kernels.grids import GRIDS  # late, since `--help` should not wait for NumPy

        return GRIDS[self.grid](self.bits, self.default_block)


FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        Format("int4", "int", "int", 4, budget_blocks=(32, 64, 128)),
        Format("int8", "int", "int", 8, budget_blocks=(128, 64)),
        Format("int3", "int", "int", 3, budget_blocks=(32, 64, 128), gated_only=True),
        Format("int2", "int", "int", 2, budget_blocks=(32, 64, 128)),
        Format("mxfp4", "fp4", "mxfp4", 4),
        Format("nvfp4", "nvfp4", "nvfp4", 4, default_block=16, budget_blocks=(16,)),
        Format("fp8", "fp8", "fp8", 8, default_block=128, in_pypi_builds=False),
        Format("wfp4afp8", "wfp4afp8", "mxfp4", 4, in_pypi_builds=False),
    )
}


def block_name(block: Block) -> str:
    if block is None:
        return "channel"
    return str(block)


def integer_format(bits: int) -> Format | None:
    return FORMATS.get(f"int{bits}")


@dataclasses.dataclass(frozen=True)
class Precision:
    """A format with its block size."""

    format: Format
    block: Block
    zero_points: bool = False
    down: Format | None = None  # of an MoE layer's fc2, where that has another

    def __str__(self) -> str:
        text: str = self.format.name
        if self.down:
            text += f"+{self.down.name}"
        text += f" {self._granularity()}"
        if self.zero_points:
            text += " with zero points"
        return text

    def _granularity(self) -> str:
        if self.block is not None:
            return f"block {self.block}"
        if self.format.codec.has_tiles:
            return "per expert"
        return "per channel"
