"""Schemes and weights that the tests of the NumPy reference and of the kernels share."""

import numpy as np

from onnx_qmoe.cupy_kernels.arrays import BFLOAT16, FLOAT32
from onnx_qmoe.cupy_kernels.scheme import Scheme

SCHEMES = {
    "int4-32-sm80": Scheme(layout="sm80"),
    "int4-64": Scheme(block=64, scale_type=FLOAT32),
    "int4-128-sm80": Scheme(block=128, layout="sm80", scale_type=BFLOAT16),
    "int4-256": Scheme(block=256),
    "int4-channel-sm80": Scheme(block=None, layout="sm80"),
    "int4-16": Scheme(block=16, scale_type=FLOAT32),
    "int8-32-sm80": Scheme(bits=8, layout="sm80"),
    "int8-128": Scheme(bits=8, block=128, scale_type=BFLOAT16),
    "int8-channel": Scheme(bits=8, block=None),
    "int3-64": Scheme(bits=3, block=64),
    "int2-32": Scheme(bits=2),
    "int4-32-zeros-sm80": Scheme(zero_points=True, layout="sm80"),
    "int2-16-zeros": Scheme(bits=2, block=16, zero_points=True),
    "int8-channel-zeros": Scheme(bits=8, block=None, zero_points=True),
    "mxfp4": Scheme("mxfp4"),
    "mxfp4-n-packed": Scheme("mxfp4", layout="n-packed"),
    "nvfp4": Scheme("nvfp4", block=16),
    "fp8-128": Scheme("fp8", 8, 128, interleave=False),
    "fp8-expert": Scheme("fp8", 8, None),
}


def gaussian(shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * 0.02).astype(dtype)


def awkward(shape, dtype):
    """Draw weights with an all-zero row, a tiny one, an outlier, and peaks that tie."""
    weights = gaussian(shape, np.float32)
    weights[..., 1, :] = 0
    weights[..., 2, :] *= 1e-5
    weights[..., 3, 5] = 3
    weights[..., 4, :2] = 0.25, -0.25
    return weights.astype(dtype)


def relative_error(got, expected):
    expected = expected.astype(np.float64)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)
