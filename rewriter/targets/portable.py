"""One file for both CUDA and the CPU."""

from onnx_qmoe.targets import cpu, cuda
from onnx_qmoe.targets.target import Target

TARGET = Target("portable", (cuda.PROVIDER, cpu.PROVIDER), wider=cpu.TARGET, auto_rank=1)
