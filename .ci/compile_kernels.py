"""Compile a spread of kernel variants with NVRTC, which needs no GPU.

python .ci/compile_kernels.py FOLDER    # a folder that holds libnvrtc somewhere below it
"""

import ctypes
import itertools
import sys
from pathlib import Path

from onnx_qmoe.cupy_kernels.cuda.source import OPTIONS, FactorVariant, FeedbackVariant, SearchVariant, Variant
from onnx_qmoe.cupy_kernels.grids.codec import cuda_file
from onnx_qmoe.cupy_kernels.scheme import BFLOAT16, FLOAT16, FLOAT32, Scheme

VARIANTS = [
    Variant(Scheme(layout="sm80"), FLOAT16, transposed=False),
    Variant(Scheme(layout="sm80", search=False), FLOAT16, transposed=True),
    Variant(Scheme(bits=8, block=256, layout="sm80", scale_type=BFLOAT16), BFLOAT16, transposed=True),
    Variant(Scheme(block=None, scale_type=FLOAT32), FLOAT32, transposed=True),
    Variant(Scheme(block=None, search=False), FLOAT16, transposed=False, long_rows=True),
    Variant(Scheme(bits=3, block=64), FLOAT32, transposed=False),
    Variant(Scheme(bits=2, block=16, zero_points=True), FLOAT16, transposed=False),
    Variant(Scheme(grid="mxfp4", layout="n-packed"), BFLOAT16, transposed=True),
    Variant(Scheme(grid="nvfp4", block=16), FLOAT16, transposed=False),
    Variant(Scheme(grid="fp8", bits=8, block=128), FLOAT32, transposed=False),
    Variant(Scheme(grid="fp8", bits=8, block=None, search=False), FLOAT16, transposed=True),
    FeedbackVariant(Scheme(zero_points=True)),
    FeedbackVariant(Scheme(grid="nvfp4", block=16)),
    SearchVariant(Scheme(bits=2, scale_type=BFLOAT16)),
    SearchVariant(Scheme(zero_points=True)),
    FactorVariant(),
]


def compile_source(nvrtc: ctypes.CDLL, name: object, source: str, architecture: str) -> None:
    """Compile the source, and exit with the compiler's log if that fails."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={architecture}")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if status:
        sys.exit(f"{name} does not compile (status {status}):\n{log.value.decode()}")


def main() -> None:
    library = next(Path(sys.argv[1]).rglob("libnvrtc.so.*"))
    ctypes.CDLL(str(next(library.parent.glob("libnvrtc-builtins.so.*"))), ctypes.RTLD_GLOBAL)
    nvrtc = ctypes.CDLL(str(library))
    for variant, architecture in zip(VARIANTS, itertools.cycle(("sm_75", "sm_90"))):
        compile_source(nvrtc, variant, variant.source(), architecture)
    for file in ("cuda/decode.cu", "cuda/expand.cu", "cuda/transpose.cu"):
        compile_source(nvrtc, file, cuda_file(file), "sm_75")
    print(f"{library.name}: {len(VARIANTS)} kernel variants compile")


if __name__ == "__main__":
    main()
