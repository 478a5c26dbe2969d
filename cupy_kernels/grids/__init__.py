"""One module a grid: the values that codes stand for, their scales, and the search for those, in NumPy and CUDA."""

from onnx_qmoe.cupy_kernels.grids.codec import Codec
from onnx_qmoe.cupy_kernels.grids.fp8 import Fp8Codec
from onnx_qmoe.cupy_kernels.grids.integer import IntegerCodec
from onnx_qmoe.cupy_kernels.grids.mxfp4 import Mxfp4Codec
from onnx_qmoe.cupy_kernels.grids.nvfp4 import Nvfp4Codec

GRIDS: dict[str, type[Codec]] = {
    "int": IntegerCodec,
    "mxfp4": Mxfp4Codec,
    "nvfp4": Nvfp4Codec,
    "fp8": Fp8Codec,
}
