"""One file for both CUDA and the CPU."""

from onnx_qmoe.targets import cpu, cuda
from onnx_qmoe.targets.target import FLOAT32_EXPORT, Export, Target

_EXPORTS = Export("float32", attention_dtype="float16"), FLOAT32_EXPORT  # CUDA has no attention in float32
TARGET = Target("portable", (cuda.PROVIDER, cpu.PROVIDER), wider=cpu.TARGET, auto_rank=1, exports=_EXPORTS)
