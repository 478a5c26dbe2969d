import dataclasses

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import SCHEMES, awkward, gaussian, relative_error

from onnx_qmoe.cupy_kernels.arrays import SOURCE_TYPES, pack_bits, unpack_bits
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.cupy_kernels.grids.minifloat import FP4, FP8
from onnx_qmoe.cupy_kernels.layout import decode, pack, unpack
from onnx_qmoe.cupy_kernels.scheme import Scheme


def round_trip(weights, scheme):
    return decode(NumpyEncoder().quantize([[weights]], weights.shape, scheme), weights.shape, scheme)[0]


def test_int4_errors_on_gaussian_weights():
    weights = gaussian((512, 1024), np.float16)
    assert relative_error(round_trip(weights, Scheme()), weights) <= 0.0815
    assert relative_error(round_trip(weights, Scheme(search=False)), weights) == pytest.approx(0.0859, abs=4e-4)


@pytest.mark.parametrize("name", ["int4-32-sm80", "int4-32-zeros-sm80", "int4-16"])
def test_search_does_not_shrink_the_weights(name):
    weights = gaussian((512, 1024))
    gain = (round_trip(weights, SCHEMES[name]) * weights).sum() / np.square(weights).sum()
    assert gain == pytest.approx(1, abs=0.002)  # least squares alone gives 0.993 to 0.995


def test_rtn_maps_the_signed_maximum_to_the_lowest_code():
    weights = np.zeros((2, 32), np.float32)
    weights[0, :3], weights[1, :3] = (4, -2, 1), (-4, 2, 3.9)
    packed = NumpyEncoder().quantize([[weights]], (2, 32), Scheme(search=False))
    assert packed.scales.ravel().tolist() == [-0.5, 0.5]
    assert unpack_bits(packed.codes[0], 4, 4).tolist() == [[0, 12, 6, 8], [0, 12, 15, 8]]


@pytest.mark.parametrize("name", SCHEMES)
def test_search_beats_plain_rounding(name):
    weights = gaussian((256, 512))
    plain = relative_error(round_trip(weights, dataclasses.replace(SCHEMES[name], search=False)), weights)
    assert relative_error(round_trip(weights, SCHEMES[name]), weights) < plain


def test_zero_points_help_weights_that_are_off_centre():
    weights = gaussian((64, 256)) + np.float32(0.03)
    errors = [relative_error(round_trip(weights, Scheme(zero_points=on)), weights) for on in (True, False)]
    assert errors[0] < 0.75 * errors[1]


@pytest.mark.parametrize(("bits", "woven", "axes"), [(4, 4, (2, 4, 4, 2)), (8, 2, (4, 2, 4, 2))])
def test_sm80_layout_is_the_documented_index_map(bits, woven, axes):
    codes = np.random.default_rng(0).integers(2**bits, size=(3, 8, 128), dtype=np.uint8)
    expected = codes.reshape(3, 8 // woven, woven, 2, *axes).transpose(0, 1, 3, 2, 4, 6, 7, 5).ravel()
    expected = expected[::2] | expected[1::2] << 4 if bits == 4 else expected
    scheme = Scheme(bits=bits, layout="sm80")
    assert pack(codes, scheme).tobytes() == expected.tobytes()
    assert (unpack(expected, (8, 128), scheme) == codes).all()


def test_three_bit_codes_are_a_little_endian_bit_stream():
    assert pack_bits(np.arange(8, dtype=np.uint8), 3).tobytes() == (0o76543210).to_bytes(3, "little")


@pytest.mark.parametrize(("ours", "dtype"), [(FP4, ml_dtypes.float4_e2m1fn), (FP8, ml_dtypes.float8_e4m3fn)])
def test_minifloats_round_as_ml_dtypes_does(ours, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = values[np.abs(values) <= ours.largest]
    assert (ours.encode(values).view(dtype).astype(np.float32) == values.astype(dtype).astype(np.float32)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["int4-32-sm80", "int3-64", "int2-16-zeros", "mxfp4", "nvfp4", "fp8-128"])
def test_a_weight_that_is_not_finite_spoils_a_scale(name, bad):
    weights = gaussian((8, 128))
    weights[3, 70] = bad
    assert np.isnan(round_trip(weights, SCHEMES[name])[3, 70])


@given(
    name=st.sampled_from(list(SCHEMES)),
    dtype=st.sampled_from(SOURCE_TYPES),
    search=st.booleans(),
    parts=st.integers(1, 2),
    rows=st.integers(5, 40),
    columns=st.integers(6, 300),
    transposed=st.booleans(),
)
def test_any_shape_round_trips_with_exact_zero_padding(name, dtype, search, parts, rows, columns, transposed):
    scheme = dataclasses.replace(SCHEMES[name], search=search)
    weights = awkward((parts, rows, columns), dtype)
    weights = np.ascontiguousarray(weights.swapaxes(1, 2)).swapaxes(1, 2) if transposed else weights
    shape = parts * 64, -(-columns // 256) * 256
    decoded = decode(NumpyEncoder().quantize([list(weights)], shape, scheme), shape, scheme)[0]
    for index, part in enumerate(weights.astype(np.float32)):
        got = decoded[scheme.rows_of_part(index, parts, shape[0])]
        assert not got[rows:].any() and not got[:, columns:].any() and not got[1].any()
        clipping = 1 + 2 ** (scheme.bits - 2) if search else 1  # the search may clip a block's peak
        if scheme.codec.is_integer:
            step = np.abs(part).max(axis=1, keepdims=True) / scheme.middle_code
            underflow = scheme.middle_code * scheme.codec.smallest_scale
        else:
            step, underflow = {4: 0.34, 8: 0.07}[scheme.bits] * np.abs(weights.astype(np.float32)).max(), 0
        assert (np.abs(got[:rows, :columns] - part) <= 1.2 * step * clipping + underflow).all()
        assert np.vdot(got[:rows, :columns], part) > 0.5 * np.vdot(part, part)
