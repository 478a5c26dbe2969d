"""The WebGPU provider: what both its native plugin and onnxruntime-web run."""

import importlib.util
from collections.abc import Iterator

from onnx_qmoe.targets import cpu
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import (
    FLOAT16_EXPORT,
    FLOAT32_EXPORT,
    Kernel,
    Limits,
    NodeFacts,
    Provider,
    Serving,
    Support,
    Target,
)

_PLUGIN = "onnxruntime_ep_webgpu"
_WORKGROUP = 64  # threads, each of which mixes an equal share of a row

_INPUT_BLOCK = 128
# Without int8 dot products, block 32 gets a tiled prefill kernel that reads the int8 weights of every expert but the
# first as zeros. Whether it has them depends on K and on the GPU, so no padding makes that block safe.
_MISREAD = Precision(FORMATS["int8"], 32)


def _silent_faults(node: NodeFacts) -> Iterator[str]:
    if node.layout != "raw":
        yield "WebGPU misreads weights that are packed for CUDA; `onnx-qmoe repack --target webgpu` converts them"
    if (node.precision.format, node.precision.block) == (_MISREAD.format, _MISREAD.block):  # with zero points too
        yield "WebGPU's prefill misreads int8 in blocks of 32, on some GPUs at every size; use blocks of 64"
    if node.size.is_swiglu and node.attributes.get("swiglu_fusion") != 1:
        yield "WebGPU reads gate and up rows as interleaved, whatever swiglu_fusion says"
    if not node.attributes.get("normalize_routing_weights"):
        yield "normalize_routing_weights=0 is ignored on WebGPU, which renormalises anyway"
    if (hidden := node.columns[0]) % _WORKGROUP:
        yield f"WebGPU's prefill drops the end of each row unless H is a multiple of {_WORKGROUP}, and it is {hidden}"


def _rejections(node: NodeFacts) -> Iterator[str]:
    if not TARGET.runs(node.precision) and node.precision != _MISREAD:
        yield f"it has no {node.precision}"
    if node.dtype not in PROVIDER.types:
        yield f"it has no {node.dtype}"
    if not node.size.is_swiglu:
        yield "it has no activation but SwiGLU"
    hidden, inner = node.columns
    if hidden == node.precision.block and inner > hidden:
        yield "it takes an H of one block for a scale a channel"


def _input_block(kernel: Kernel) -> int | None:
    # Its QMoE takes int8 dot products whatever the node says, but they need weights in blocks of 32 or more.
    may_round = kernel.has_experts or kernel.accuracy_level == 4
    if may_round and kernel.precision.block != 16:
        return _INPUT_BLOCK
    return None


def _why_absent() -> str | None:
    if importlib.util.find_spec(_PLUGIN) is None:
        return "its plugin is not installed; the webgpu extra brings it"
    return None


PROVIDER = Provider(
    name="webgpu",
    label="WebGPU",
    runtime_name="WebGpuExecutionProvider",
    accelerator="gpu",
    formats={
        "int4": Support((16, 32, 64, 128, 256, None)),
        "int8": Support((16, 64, 128, 256, None), default_block=64),
    },
    types=("float16", "float32"),
    multiple=_WORKGROUP,
    silent_faults=_silent_faults,
    rejections=_rejections,
    fallback=cpu.PROVIDER,
    experts=range(1, 1025),  # the router is one workgroup, with a thread for each expert
    largest_k=1024,
    plain_activations=False,
    unusable_types=frozenset({"bfloat16"}),
    unusable_attributes=frozenset({("com.microsoft.GroupQueryAttention", "sliding_window_cache")}),
    fewest_hidden_blocks=2,
    breaks_ties_as_top_k=True,
    has_constant_of_shape=False,
    input_block=_input_block,
    refuses_column_major_pooling=True,
    limits=Limits(experts=256, tensor_bytes=256 << 20, file_bytes=2 << 30),
    # The plugin's router clears its counts in one workgroup while the others add to them. On Mesa's software driver
    # a second thread sometimes gets there first, and its tokens come out as zeros.
    environment={"LP_NUM_THREADS": "1"},
    plugin=_PLUGIN,
    why_absent=_why_absent,
    installation="it needs a GPU, and on Linux a Vulkan driver",
    serving=Serving(graph_capture="enableGraphCapture"),  # no whole model has been captured, so it stays off
)
TARGET = Target("webgpu", (PROVIDER,), exports=(FLOAT16_EXPORT, FLOAT32_EXPORT))
