"""The one table of formats and of what each provider runs. The plan, the decoder and the docs follow it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal, TypeAlias

from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.errors import UsageError

Provider: TypeAlias = Literal["cuda", "cpu"]
Block: TypeAlias = int | None  # None: a scale a channel, or for fp8 a scale an expert

PROVIDERS: dict[str, tuple[Provider, ...]] = {"cuda": ("cuda",), "portable": ("cuda", "cpu"), "cpu": ("cpu",)}
CUDA_MULTIPLE = 64  # of H and I
CUDA_EXPERTS = range(2, 513)
CUDA_LARGEST_K = 32


@dataclasses.dataclass(frozen=True)
class Support:
    blocks: tuple[Block, ...]
    zero_point_blocks: tuple[Block, ...] = ()
    layouts: tuple[Literal["raw", "sm80", "n-packed"], ...] = ("raw",)  # the best one first
    slow: str | None = None


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    quant_type: str  # the node's attribute
    grid: Literal["int", "mxfp4", "nvfp4", "fp8"]
    bits: int
    support: Mapping[Provider, Support]
    default_block: Block = 32
    in_pypi_builds: bool = True

    def layout(self, target: str) -> Literal["raw", "sm80", "n-packed"] | None:
        """The best layout that all of the target's providers read."""
        if any(provider not in self.support for provider in PROVIDERS[target]):
            return None
        first, *others = (self.support[provider].layouts for provider in PROVIDERS[target])
        return next((layout for layout in first if all(layout in other for other in others)), None)

    def blocks(self, target: str, zero_points: bool = False) -> list[Block]:
        if self.layout(target) is None:
            return []
        supports = [self.support[provider] for provider in PROVIDERS[target]]
        first, *others = (support.zero_point_blocks if zero_points else support.blocks for support in supports)
        return [block for block in first if all(block in other for other in others)]


_USUAL = (32, 64, 128)
_EVERY = (16, *_USUAL, 256)
_ON_CPU = Support((*_EVERY, None), _EVERY)
_ON_CUDA = Support((*_USUAL, 256, None), _USUAL, ("sm80", "raw"))
_MXFP4_ON_CUDA = Support((32,), layouts=("n-packed",))
_FP4_SLOW = "on a CPU without AVX-512, mxfp4 and nvfp4 take 10 times as long as int4 or more; use int4 there"
_NVFP4_SLOW = "nvfp4 on CUDA takes 3 to 4 times as long as int4 from 16 tokens on; mxfp4 does not"
_NVFP4_SUPPORT: dict[Provider, Support] = {
    "cuda": Support((16,), slow=_NVFP4_SLOW),
    "cpu": Support((16,), slow=_FP4_SLOW),
}

FORMATS = {
    found.name: found
    for found in (
        Format("int4", "int", "int", 4, {"cuda": _ON_CUDA, "cpu": _ON_CPU}),
        Format("int8", "int", "int", 8, {"cuda": _ON_CUDA, "cpu": _ON_CPU}),
        Format("int3", "int", "int", 3, {"cuda": Support(_USUAL), "cpu": Support(_USUAL)}),
        Format("int2", "int", "int", 2, {"cuda": Support(_EVERY, _USUAL), "cpu": _ON_CPU}),
        Format("mxfp4", "fp4", "mxfp4", 4, {"cuda": _MXFP4_ON_CUDA, "cpu": Support((32,), slow=_FP4_SLOW)}),
        Format("nvfp4", "nvfp4", "nvfp4", 4, _NVFP4_SUPPORT, 16),
        Format("fp8", "fp8", "fp8", 8, {"cuda": Support((128, None))}, 128, in_pypi_builds=False),
        Format("wfp4afp8", "wfp4afp8", "mxfp4", 4, {"cuda": _MXFP4_ON_CUDA}, in_pypi_builds=False),
    )
}


def accuracy_level(target: str, scheme: Scheme) -> dict[str, int]:
    """The attribute that lets the CPU use int8 dot products: far faster, and their error vanishes beside int4's."""
    return {"accuracy_level": 4} if (target, scheme.grid, scheme.bits) == ("cpu", "int", 4) and scheme.block else {}


def block_name(block: Block) -> str:
    return "channel" if block is None else str(block)


@dataclasses.dataclass(frozen=True)
class Precision:
    """A format with its block size."""

    format: Format
    block: Block
    zero_points: bool = False

    def __str__(self) -> str:
        whole = "per expert" if self.format.grid == "fp8" else "per channel"
        blocks = whole if self.block is None else f"block {self.block}"
        return f"{self.format.name} {blocks}{' with zero points' if self.zero_points else ''}"

    def runs_on(self, target: str) -> bool:
        return self.block in self.format.blocks(target, self.zero_points)

    def check(self, target: str) -> None:
        """Raise, naming the nearest combination that works, if the target cannot run this one."""
        if self.runs_on(target):
            return
        elsewhere = [f"--target {other}" for other in PROVIDERS if self.runs_on(other)]
        blocks = self.format.blocks(target, self.zero_points)
        if blocks:
            nearest = min(blocks, key=lambda block: abs((block or 1024) - (self.block or 1024)))
            remedies = [f"use --block-size {block_name(nearest)}", *elsewhere]
        elif self.format.blocks(target):
            remedies = ["leave out --zero-points", *elsewhere]
        else:
            remedies = [f"use --format {'int8' if self.format.bits == 8 else 'int4'}", *elsewhere]
        raise UsageError(f"the {target} target cannot run {self}; {', or '.join(remedies)}")

    def warnings(self, target: str) -> list[str]:
        found = [slow for provider in PROVIDERS[target] if (slow := self.format.support[provider].slow)]
        if self.zero_points and "cuda" in PROVIDERS[target]:
            found.append("zero points take CUDA off its one-token fast path; leave them out for the fastest decoding")
        if not self.format.in_pypi_builds:
            found.append(f"ONNX Runtime's PyPI builds cannot run {self.format.name}: it needs a build from source")
        return found
