"""The CUDA kernels against their NumPy reference."""

import dataclasses

import numpy as np
import pytest
from kernel_cases import SCHEMES, awkward, gaussian, relative_error

import onnx_qmoe
from onnx_qmoe.cupy_kernels.arrays import BFLOAT16, FLOAT16, FLOAT32, pack_bits
from onnx_qmoe.cupy_kernels.cpu.decoder import NumpyDecoder
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder, assemble
from onnx_qmoe.cupy_kernels.layout import decode, unpack
from onnx_qmoe.cupy_kernels.scheme import Scheme

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def encoder():
    from onnx_qmoe.cupy_kernels.cuda.launch import CudaEncoder

    return CudaEncoder(0)


def staged(encoder, weights, transposed, offset=0):
    """A view of the encoder's staging bytes that holds the weights."""
    stored = weights.swapaxes(-1, -2) if transposed else weights
    view = encoder.staging(offset + stored.nbytes)[offset:].view(stored.dtype).reshape(stored.shape)
    view[...] = stored
    return view.swapaxes(-1, -2) if transposed else view


ARRANGEMENTS = [
    ((2, 2, 128, 768), 0, (256, 768)),  # whole vectors
    ((1, 1, 40, 2200), 0, (64, 2304)),  # rows that take several tiles of the widest kind
    ((3, 2, 72, 328), 0, (256, 512)),
    ((2, 1, 37, 101), 4, (64, 256)),  # sizes and an address that leave only the element-wise path
]


@pytest.mark.parametrize("search", [False, True], ids=["rtn", "search"])
@pytest.mark.parametrize("transposed", [False, True], ids=["nk", "kn"])
@pytest.mark.parametrize("name", SCHEMES)
def test_kernel_agrees_with_the_reference(encoder, name, transposed, search):
    scheme = dataclasses.replace(SCHEMES[name], search=search)
    dtype = (FLOAT16, BFLOAT16, FLOAT32)[(list(SCHEMES).index(name) + transposed + 2 * search) % 3]
    for dims, offset, shape in ARRANGEMENTS:
        matrices = [list(parts) for parts in staged(encoder, awkward(dims, dtype), transposed, offset)]
        got, expected = (each.quantize(matrices, shape, scheme) for each in (encoder, NumpyEncoder()))
        if not search:
            assert {n: a.tobytes() for n, a in got.arrays().items()} == {
                n: a.tobytes() for n, a in expected.arrays().items()
            }
        else:  # the sums are taken in another order, so near ties may fall the other way
            assert (got.codes == expected.codes).mean() > 0.99
            weights = np.stack([assemble(parts, shape, scheme) for parts in matrices])
            ours, reference = (relative_error(decode(packed, shape, scheme), weights) for packed in (got, expected))
            assert ours == pytest.approx(reference, rel=0.01)


def test_search_reaches_its_error_on_gaussian_weights(encoder):
    weights, scheme = staged(encoder, gaussian((1024, 1024), np.float16), False), Scheme(layout="sm80")
    decoded = decode(encoder.quantize([[weights]], weights.shape, scheme), weights.shape, scheme)[0]
    assert relative_error(decoded, weights) <= 0.0815
    assert (decoded * weights).sum() / np.square(weights, dtype=np.float32).sum() == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("bits", [4, 8])
def test_bytes_are_those_of_onnxruntimes_packer(encoder, bits):
    pytest.importorskip("torch")  # ONNX Runtime's packer is written in it
    from onnxruntime.quantization.cuda_quantizer import _pack_weights_for_cuda_mixed_gemm

    weights, raw = staged(encoder, gaussian((192, 256), np.float16), False), Scheme(bits=bits)
    codes = unpack(encoder.quantize([[weights]], weights.shape, raw).codes, weights.shape, raw)[0].copy()
    ours = encoder.quantize([[weights]], weights.shape, dataclasses.replace(raw, layout="sm80")).codes
    assert (
        np.asarray(_pack_weights_for_cuda_mixed_gemm(pack_bits(codes, bits), 192, 256, bits, 80)).tobytes()
        == ours.tobytes()
    )


@pytest.mark.parametrize("name", ["int4-32-sm80", "int3-64", "int4-channel-sm80", "mxfp4", "nvfp4", "fp8-128"])
def test_a_weight_that_is_not_finite_spoils_a_scale(encoder, name):
    for bad in (np.nan, np.inf):
        weights = staged(encoder, gaussian((64, 128), np.float16), False)
        weights[3, 70] = bad
        assert np.isnan(
            decode(encoder.quantize([[weights]], (64, 128), SCHEMES[name]), (64, 128), SCHEMES[name])[0, 3, 70]
        )


def test_a_matrix_outside_the_staging_bytes_is_refused(encoder):
    encoder.staging(64)
    with pytest.raises(ValueError, match="outside"):
        encoder.quantize([[gaussian((4, 32))]], (4, 32), Scheme())


def test_an_encoders_buffers_are_pinned_until_it_is_gone():
    import cupy

    from onnx_qmoe.cupy_kernels.cuda.launch import CudaEncoder

    runtime, staging = cupy.cuda.runtime, CudaEncoder(0).staging(8 << 20)
    assert runtime.pointerGetAttributes(address := staging.ctypes.data).type == runtime.memoryTypeHost
    del staging
    assert runtime.pointerGetAttributes(address).type == runtime.memoryTypeUnregistered


@pytest.mark.parametrize("transposed", [False, True])
def test_indexing_past_two_to_the_32_elements(transposed):
    import cupy

    rows, columns = 2**19 + 64, 8192
    if cupy.cuda.Device().mem_info[0] < 4 * rows * columns:
        pytest.skip("needs 18 GB of GPU memory")
    weights = cupy.zeros((columns, rows), np.float16).T if transposed else cupy.zeros((rows, columns), np.float16)
    tail = gaussian((64, columns), np.float16)
    weights[-64:] = cupy.asarray(tail)
    options = {"format": "int8", "method": "rtn", "layout": "cuda"}
    got, expected = onnx_qmoe.quantize(weights, **options), onnx_qmoe.quantize(tail, device="cpu", **options)
    assert (got.codes[-64:].get() == expected.codes).all() and (got.scales[-64:].get() == expected.scales).all()
    assert int(got.codes[:-64].min()) == int(got.codes[:-64].max()) == 128
    del weights, got
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("format", ["int4", "mxfp4", "fp8"])
def test_arrays_on_the_gpu_stay_there(format):
    import cupy

    torch = pytest.importorskip("torch")
    weights = gaussian((3, 128, 256), BFLOAT16)
    expected = onnx_qmoe.quantize(weights, format=format, method="rtn", device="cpu").dequantize()
    got = onnx_qmoe.quantize(
        torch.from_numpy(weights.astype(np.float32)).cuda().bfloat16(), format=format, method="rtn"
    )
    assert isinstance(got.codes, cupy.ndarray) and isinstance(got.scales, cupy.ndarray)
    assert (got.dequantize() == expected).all()
    with pytest.raises(onnx_qmoe.InputError, match="NaN"):
        onnx_qmoe.quantize(cupy.full((64, 128), np.nan, np.float16), format=format)


@pytest.mark.parametrize("transposed", [False, True], ids=["nk", "kn"])
@pytest.mark.parametrize("name", SCHEMES)
def test_the_decoder_agrees_with_its_reference_on_any_bytes(name, transposed):
    from onnx_qmoe.cupy_kernels.cuda.decoder import CudaDecoder

    decoder, scheme, random = CudaDecoder(0), SCHEMES[name], np.random.default_rng(0)
    dtype = (FLOAT16, BFLOAT16, FLOAT32)[(list(SCHEMES).index(name) + transposed) % 3]
    for dims, offset, shape in ARRANGEMENTS:
        originals = [list(parts) for parts in staged(decoder, awkward(dims, dtype), transposed, offset)]
        packed = NumpyEncoder().quantize(originals, shape, scheme)
        packed.codes[-1] = random.integers(256, size=packed.codes.shape[1:])
        if scheme.grid == "fp8":
            packed.codes[packed.codes & 0x7F == 0x7F] = 0  # NaN
        expected = NumpyDecoder().compare(originals, packed, shape, scheme)
        with decoder.active():
            decoded, sums = decoder.compare(originals, packed, shape, scheme)
            np.testing.assert_array_equal(decoded.get(), expected[0])
        np.testing.assert_allclose(sums[..., :2], expected[1][..., :2], rtol=1e-4, atol=1e-30)
        np.testing.assert_allclose(sums[..., 2], expected[1][..., 2], rtol=1e-3, atol=1e-4)
