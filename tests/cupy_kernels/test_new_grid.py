"""A grid is one class and one line of `GRIDS`: this one is known to no other code."""

import numpy as np
import pytest
from kernel_cases import gaussian, relative_error

import onnx_qmoe
from onnx_qmoe.cupy_kernels import fitting
from onnx_qmoe.cupy_kernels.arrays import E4M3, FLOAT16, to_host, values_of
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.cupy_kernels.cuda.source import FeedbackVariant, Variant
from onnx_qmoe.cupy_kernels.grids import GRIDS
from onnx_qmoe.cupy_kernels.grids.fp4 import Fp4Codec
from onnx_qmoe.cupy_kernels.grids.minifloat import FP4, FP8
from onnx_qmoe.cupy_kernels.layout import decode, rearranged
from onnx_qmoe.cupy_kernels.scheme import Scheme
from onnx_qmoe.targets import PROVIDERS
from onnx_qmoe.targets.formats import FORMATS, Format
from onnx_qmoe.targets.target import Support

SCHEME, SHAPE = Scheme("plain-fp4", 4, 32), (64, 128)
WEIGHTS = gaussian(SHAPE) * 50


class PlainFp4Codec(Fp4Codec):
    """e2m1 codes with an e4m3 scale for each block of 32, and no scale for the matrix."""

    stored_scale_type = E4M3
    scale_codes = (1, 126)
    offsets = (0, -1, 1)
    cuda_scales = """
struct Scales {
  static constexpr int OWNED = 32;
  __device__ static float global_scale(u32) { return 1.f; }
  __device__ static int first_code(u32 peak, float) { return Fp8::encode(__uint_as_float(peak) * (1 / Fp4::largest)); }
  __device__ static float value(int code, float) {
    return code < 8 ? code * 0x1p-9f : __uint_as_float((code + (120 << 3)) << 20);
  }
};
"""

    def global_scales(self, matrices):
        return np.ones_like(matrices[:, 0, 0])

    def first_scale_code(self, peak, global_scale):
        return FP8.encode(peak * np.float32(1 / FP4.largest)).astype(np.int32)

    def scale_value(self, code, global_scale):
        return np.asarray(values_of(E4M3), like=code)[code]

    def stored_scales(self, scales, global_scales):
        return to_host(FP8.encode(scales)).view(E4M3)


@pytest.fixture(autouse=True)
def new_grid(monkeypatch):
    monkeypatch.setitem(GRIDS, "plain-fp4", PlainFp4Codec)


def test_it_is_encoded_decoded_and_repacked():
    packed = NumpyEncoder().quantize([[WEIGHTS]], SHAPE, SCHEME)
    decoded = decode(packed, SHAPE, SCHEME)
    assert relative_error(decoded[0], WEIGHTS) < 0.11
    along_n = Scheme("plain-fp4", 4, 32, layout="n-packed")
    assert (decode(rearranged(packed, 1, SCHEME, SHAPE, along_n, SHAPE), SHAPE, along_n) == decoded).all()


def test_it_is_calibrated():
    x = gaussian((400, 8), seed=1) @ gaussian((8, 128), seed=2)
    statistics = fitting.learn((x.T @ x)[None], [len(x)], [x], SCHEME)
    fitted = fitting.best_rounding(WEIGHTS.T[None].copy(), SCHEME, statistics)
    assert fitted.beats_plain_search.all()
    assert (decode(fitted.rounded.packed(SCHEME), SHAPE, SCHEME)[0] == fitted.decoded[0].T).all()


def test_the_kernels_include_its_cuda_code():
    assert PlainFp4Codec.cuda_scales in Variant(SCHEME, FLOAT16, transposed=False).source()
    assert PlainFp4Codec.cuda_nearest_step in FeedbackVariant(SCHEME).source()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_format_can_use_it(device, monkeypatch):
    monkeypatch.setitem(FORMATS, "plain", Format("plain", "plain", "plain-fp4", 4))
    monkeypatch.setitem(PROVIDERS["cpu"].formats, "plain", Support((32,)))
    quantized = onnx_qmoe.quantize(WEIGHTS, format="plain", device=device)
    assert quantized.attributes["quant_type"] == "plain"
    assert relative_error(quantized.dequantize(), WEIGHTS) < 0.11
