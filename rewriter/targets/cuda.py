"""The CUDA provider."""

import dataclasses
from collections.abc import Iterator

from onnx_qmoe.cupy_kernels.cuda.driver import find_driver, free_gpu_memory
from onnx_qmoe.targets import cpu
from onnx_qmoe.targets.target import FLOAT16_EXPORT, DirectKernel, Export, NodeFacts, Provider, Serving, Support, Target

_CUDA_MAJOR = 13
_BLOCKS = (32, 64, 128)
_ZEROS_SLOW = "zero points take CUDA off its one-token fast path; leave them out for the fastest decoding"
_NVFP4_SLOW = "nvfp4 on CUDA takes 3 to 4 times as long as int4 from 16 tokens on; mxfp4 does not"
_INT2_KERNEL = DirectKernel(_BLOCKS, scratch_bytes=1 << 30)
_PREPACKED = Support((*_BLOCKS, 256, None), _BLOCKS, ("sm80", "raw"), slow_with_zero_points=_ZEROS_SLOW)
_CAPTURABLE = """
    Abs Add ArgMax BitmaskDropout Cast CausalConvWithState Clip Concat Constant ConstantOfShape Cos CumSum Div Equal Exp
    Expand FastGelu Gather GatherBlockQuantized GatherElements Gelu Gemm Greater GroupQueryAttention Identity
    LayerNormalization Less LessOrEqual LinearAttention Log MatMul MatMulNBits Max Min Mul Neg Not Pad QMoE
    RMSNormalization ReduceMax ReduceMean ReduceSum Relu Reshape RotaryEmbedding ScatterElements Shape Sigmoid
    SimplifiedLayerNormalization Sin SkipLayerNormalization SkipSimplifiedLayerNormalization Slice Softmax Softplus
    Split Squeeze Sub Tanh Tile TopK Transpose Unsqueeze Where
"""
_SERVING = Serving(
    "onnxruntime-genai-cuda",
    "enable_cuda_graph",
    frozenset(_CAPTURABLE.split()),
    matmul_options={
        "ep.cuda.fpa_intb_gemm": "1",
        "ep.cuda.fpa_intb_gemv_wave_aware": "1",
        "ep.cuda.fpa_intb_profile_m": "1",  # or loading times the head's kernels for prompts, which it never gets
        "ep.cuda.enable_gemm_auto_tune": "1",  # for the routers
    },
    matmul_multiple=64,
)


def _silent_faults(node: NodeFacts) -> Iterator[str]:
    if node.dtype == "float32":
        yield "CUDA has no float32 QMoE, so the node moves to the CPU"
    precision = node.precision
    if precision.format.name == "mxfp4" and node.layout == "raw":
        yield "CUDA misreads mxfp4 that is packed for the CPU; `onnx-qmoe repack --target cuda` converts it"
    if precision.zero_points and precision.block:
        for blocks in (columns // precision.block for columns in node.columns):
            if (blocks == 1 and node.layout == "raw") or (blocks % 2 and precision.format.bits == 4):
                yield f"CUDA misreads zero points when a row has an odd number of blocks, as its {blocks}"
                return


def _rejections(node: NodeFacts) -> Iterator[str]:
    chosen, attributes = node.precision.format, node.attributes
    if chosen.in_pypi_builds:
        return
    if attributes.get("expert_weight_bits", 4) != chosen.bits:
        yield f"{chosen.name} needs expert_weight_bits={chosen.bits}"
    if attributes.get("activation_type") == "geglu":
        yield "geglu needs an integer format"
    needed: dict[str, tuple[str, ...]]
    if not chosen.codec.has_tiles:
        needed = {"codes": ("uint8",), "scales": ("float8_e8m0fnu",), "global_scales": ("float32",)}
    elif node.precision.block is None:
        needed = {"codes": ("float8_e4m3fn",), "global_scales": ("float32",)}
    else:
        needed = {"codes": ("float8_e4m3fn",), "scales": ("float32", "float16", "bfloat16")}
        yield from _block_fp8_rejections(node)
    for prefix in ("fc1", "fc2"):
        for role, types in needed.items():
            if node.tensor_types.get(f"{prefix}_{role}") not in types:
                yield f"{node.precision} needs {prefix}_{role} of type {' or '.join(types)}"
        if chosen.codec.has_tiles and f"{prefix}_zero_points" in node.tensor_types:
            yield f"fp8 takes no {prefix}_zero_points"


def _block_fp8_rejections(node: NodeFacts) -> Iterator[str]:
    fusion = node.attributes.get("swiglu_fusion", 0)
    if fusion == 2 and "fc1_bias" in node.tensor_types:
        yield "block fp8 with swiglu_fusion=2 takes no fc1 bias"
    if fusion and not node.size.is_swiglu:
        yield "block fp8 takes swiglu_fusion only with swiglu"
    if node.tensor_types.keys() & {"fc1_global_scales", "fc2_global_scales"}:
        yield "block fp8 takes no global scales"
    if any(columns % 8 for columns in node.columns):
        yield "block fp8 needs H and I that are multiples of 8"


def _why_absent() -> str | None:
    driver = find_driver()
    if driver is None:
        return "this machine has no NVIDIA GPU"
    if driver.cuda_major < _CUDA_MAJOR:
        return f"ONNX Runtime needs a CUDA {_CUDA_MAJOR} driver, and this one is for CUDA {driver.cuda_major}"
    return None


PROVIDER = Provider(
    name="cuda",
    label="CUDA",
    runtime_name="CUDAExecutionProvider",
    accelerator="gpu",
    formats={
        "int4": dataclasses.replace(_PREPACKED, offloaded_blocks=(32,)),
        "int8": dataclasses.replace(_PREPACKED, default_block=64),  # so that it can be repacked for every target
        **dict.fromkeys(("mxfp4", "wfp4afp8"), Support((32,), layouts=("n-packed",))),
        "int3": Support(_BLOCKS, offloaded_blocks=_BLOCKS),
        "int2": Support((16, *_BLOCKS, 256), _BLOCKS, direct=_INT2_KERNEL),
        "nvfp4": Support((16,), slow=_NVFP4_SLOW, offloaded_blocks=(16,)),
        "fp8": Support((128, None)),
    },
    types=("float16", "bfloat16"),
    multiple=64,
    silent_faults=_silent_faults,
    rejections=_rejections,
    fallback=cpu.PROVIDER,
    experts=range(2, 513),
    largest_k=32,
    extra_activations=frozenset({"geglu", "relu2"}),
    pairs_zero_point_blocks=True,
    normalizes_heads=True,
    quantizes_caches=True,
    breaks_ties_as_top_k=True,
    widens_log=True,
    own_identity="BitmaskDropout",
    mixed_widths=frozenset({("int2", "int4")}),
    device="cuda",
    free_memory=free_gpu_memory,
    options={"use_tf32": "0", "arena_extend_strategy": "kSameAsRequested"},
    why_absent=_why_absent,
    installation="the cuda13 extra brings its libraries",
    serving=_SERVING,
)
TARGET = Target("cuda", (PROVIDER,), auto_rank=3, exports=(FLOAT16_EXPORT, Export("bfloat16", "bfloat16")))
