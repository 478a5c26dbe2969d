"""The CPU provider."""

import dataclasses
from collections.abc import Iterator

from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Export, Kernel, NodeFacts, Provider, Serving, Support, Target

_BLOCKS = (16, 32, 64, 128, 256)
_INTEGERS = Support((*_BLOCKS, None), _BLOCKS)
_FP4_SLOW = "on a CPU without AVX-512, mxfp4 and nvfp4 take 10 times as long as int4 or more; use int4 there"


def _silent_faults(node: NodeFacts) -> Iterator[str]:
    if not node.attributes.get("normalize_routing_weights"):
        yield "normalize_routing_weights=0 is ignored on the CPU, which renormalises anyway"
    is_marked_int4 = node.precision.format.bits == 4 and node.attributes.get("weights_prepacked") == 1
    if node.layout == "n-packed" or (node.layout == "sm80" and not is_marked_int4):
        yield "the CPU misreads weights that are packed for CUDA; `onnx-qmoe repack --target cpu` converts them"


def _rejections(node: NodeFacts) -> Iterator[str]:
    if not node.precision.format.in_pypi_builds:
        yield f"it has no {node.precision.format.name}"


def _input_block(kernel: Kernel) -> int | None:
    precision = kernel.precision
    always = kernel.has_experts and precision.format.name in ("int8", "int2")
    if always or kernel.accuracy_level == 4:
        return precision.block
    return None


PROVIDER = Provider(
    name="cpu",
    label="the CPU",
    runtime_name="CPUExecutionProvider",
    accelerator="cpu",
    formats={
        **dict.fromkeys(("int4", "int2"), _INTEGERS),
        "int8": dataclasses.replace(_INTEGERS, default_block=64),  # WebGPU misreads blocks of 32
        "int3": Support((32, 64, 128), types=("float16",)),
        "mxfp4": Support((32,), slow=_FP4_SLOW, keeps_pace=False),
        "nvfp4": Support((16,), slow=_FP4_SLOW, keeps_pace=False),
    },
    types=("float32", "float16"),
    multiple=32,
    silent_faults=_silent_faults,
    rejections=_rejections,
    input_block=_input_block,
    narrows_input=lambda chosen: chosen.name != "int4",  # some CPUs take dot products in bfloat16 or through tables
    quantizes_caches=True,
    takes_unknown_reductions=True,
    packs_when_loading=True,
    takes_float16_scales=True,
    matmul_precisions=(
        *(Precision(FORMATS["int4"], block, zeros) for block in (32, 64, 128) for zeros in (False, True)),
        *(Precision(FORMATS["int8"], block) for block in (128, 32)),
    ),
    matmul_accuracy_level=4,  # without it, int8 takes over ten times as long
    serving=Serving("onnxruntime-genai"),
)
_EXPORT = Export("float32", "float32", caches_latents=True)
TARGET = Target("cpu", (PROVIDER,), accuracy_levels={"int4": 4}, auto_rank=2, exports=(_EXPORT,))
