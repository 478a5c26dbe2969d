"""The views of quantized checkpoints, on tensors written out by hand. test_published.py has their libraries' own."""

import pickle

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import onnx_qmoe
from onnx_qmoe.cupy_kernels.arrays import pack_bits
from onnx_qmoe.cupy_kernels.cpu.encoder import NumpyEncoder
from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.cupy_kernels.scheme import FLOAT32, Scheme
from onnx_qmoe.execution.assembling import assembly
from onnx_qmoe.exporting.quantized.reading import float_views
from onnx_qmoe.io.arrays import as_stored, read_view, read_weight
from onnx_qmoe.io.lazy import Converted, Joined
from onnx_qmoe.io.tensors import file_tensor
from onnx_qmoe.ops.stored_codes import packed_as_stored, stored_grid
from onnx_qmoe.quantization.chunks import chunks_of, stage
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.quantization.jobs import Job
from onnx_qmoe.rules.graph.views import View, Weight

N, K = 48, 128
RANDOM = np.random.default_rng(0)
CODES, ZEROS = RANDOM.integers(0, 16, (N, K), np.uint8), RANDOM.integers(0, 16, (N, 4), np.uint8)
SCALES = (RANDOM.integers(8, 16, (N, 8)) / 8).astype(np.float16)  # which e4m3 holds too
E2M1, FP8 = (
    CODES.view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    RANDOM.normal(size=(N, K)).astype(ml_dtypes.float8_e4m3fn),
)
GROUPS = RANDOM.permutation(K).astype(np.int32) // 32
ASYMMETRIC = (CODES - ZEROS.repeat(32, 1).astype(np.float32)) * SCALES[:, :4].repeat(32, 1)


def words(codes):
    return pack_bits(np.ascontiguousarray(codes), 4).view(np.int32)


def awq_words(codes):
    return words(codes.reshape(len(codes), -1, 4, 2).swapaxes(2, 3).reshape(codes.shape))


GPTQ = {"qweight": words(CODES).T, "qzeros": words((ZEROS.T - 1) % 16), "scales": SCALES[:, :4].T}
CASES = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [32, 96]},
        {"weight": FP8, "weight_scale_inv": SCALES[:2, :2]},
        FP8.astype(np.float32) * SCALES[:2, :2].repeat(32, 0).repeat(96, 1)[:N, :K],
    ),
    "mxfp8": (
        {"quant_method": "mxfp8"},
        {"weight": FP8, "weight_scale_inv": ZEROS + 120},
        FP8.astype(np.float32) * 2.0 ** (ZEROS.repeat(32, 1) - 7.0),
    ),
    "mxfp4": (
        {"quant_method": "compressed-tensors"},
        {"weight_packed": pack_bits(CODES, 4), "weight_scale": ZEROS + 120},
        E2M1 * 2.0 ** (ZEROS.repeat(32, 1) - 7.0),
    ),
    "nvfp4": (
        {"quant_method": "modelopt"},
        {"weight": pack_bits(CODES, 4), "weight_scale": SCALES.astype(FP8.dtype), "weight_scale_2": np.float32(0.3)},
        E2M1 * SCALES.repeat(16, 1) * 0.3,
    ),
    "packed": (
        {"quant_method": "compressed-tensors"},
        {
            "weight_packed": words(CODES),
            "weight_scale": SCALES[:, :4],
            "weight_zero_point": words(ZEROS.T).T,
            "weight_shape": np.array([N, K]),
        },
        ASYMMETRIC,
    ),
    "gptq": ({"quant_method": "gptq"}, GPTQ | {"g_idx": np.sort(GROUPS)}, ASYMMETRIC),
    "desc_act": (
        {"quant_method": "gptq"},
        GPTQ | {"g_idx": GROUPS},
        (CODES - ZEROS[:, GROUPS].astype(np.float32)) * SCALES[:, GROUPS],
    ),
    "awq": (
        {"quant_method": "awq"},
        {"qweight": awq_words(CODES.T), "qzeros": awq_words(ZEROS.T), "scales": SCALES[:, :4].T},
        ASYMMETRIC,
    ),
}


def view_of(settings, arrays, tmp_path):
    tensors = {}
    for part, array in arrays.items():
        (tmp_path / part).write_bytes(array.tobytes())
        tensors[f"m.{part}"] = file_tensor(tmp_path / part, 0, ir.DataType.from_numpy(array.dtype), array.shape, part)
    return pickle.loads(pickle.dumps(float_views(tensors, settings)["m.weight"]))


@pytest.mark.parametrize("case", CASES)
def test_any_part_is_decoded_through_joins_and_transposes(case, tmp_path):
    *stored, expected = CASES[case]
    view = view_of(*stored, tmp_path)
    stack = View.of(Joined([view, view.transposed((1, 0))], (2, N * K)))
    odd_rows = Weight(stack.taken(0, 1).reshaped((K, N)).transposed((1, 0)).taken(0, slice(1, None, 2)))
    np.testing.assert_allclose(read_view(stack.taken(1, slice(77, 999)))[0], expected.ravel()[77:999], rtol=1e-6)
    np.testing.assert_allclose(read_weight(odd_rows), expected[1::2], rtol=1e-6)
    assert as_stored(odd_rows).scales


@pytest.mark.parametrize("case", CASES)
def test_the_runtime_decodes_even_tiles_alike(case, tmp_path):
    import onnx
    import onnxruntime

    *stored, expected = CASES[case]
    recipe = assembly(Converted(view_of(*stored, tmp_path).transposed((1, 0)), ir.DataType.FLOAT), "w")
    assert (recipe is None) == (case in ("fp8", "desc_act"))
    if recipe is not None:
        tensors = [onnx.numpy_helper.from_array(tensor.numpy(), name) for name, tensor in recipe.tensors.items()]
        graph = onnx.helper.make_graph(recipe.nodes, "g", [], [onnx.ValueInfoProto(name="w")], tensors)
        model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 21)])
        [got] = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(
            None, {}
        )
        np.testing.assert_allclose(got, expected.T, rtol=1e-6)


@pytest.mark.parametrize(
    ("case", "scheme"),
    [
        ("mxfp4", Scheme("mxfp4", layout="n-packed")),
        ("mxfp4", Scheme("nvfp4", block=16)),
        ("nvfp4", Scheme("nvfp4", block=16)),
        ("packed", Scheme(zero_points=True, layout="sm80")),
        ("gptq", Scheme(block=16, zero_points=True)),
        ("awq", Scheme(bits=8)),
    ],
)
def test_kept_codes_stand_for_the_same_numbers(case, scheme, tmp_path):
    *stored, expected = CASES[case]
    weight, shape = Weight(view_of(*stored, tmp_path)), (128, 192)
    decoded = decode(packed_as_stored([weight, weight], shape, scheme), shape, scheme)[0]
    assert stored_grid([weight]) is not None
    np.testing.assert_allclose(decoded, np.pad(expected.repeat(2, 0), ((0, 32), (0, 64))), rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_the_gpu_decodes_as_numpy_does(case, tmp_path):
    *stored, expected = CASES[case]
    weight, scheme = Weight(view_of(*stored, tmp_path)), Scheme(bits=8, search=False, scale_type=FLOAT32)
    job, device = Job([[weight, weight]] * 3, (2 * N, K), scheme), choose_device("cuda")
    [chunk], encoder, decoder = chunks_of(job, 1 << 30), device.encoder(), device.decoder()
    packed = encoder.quantize(stage(chunk, encoder, None), job.shape, scheme)
    wanted = NumpyEncoder().quantize([[expected.astype(np.float32)] * 2] * 3, job.shape, scheme)
    np.testing.assert_allclose(packed.scales, wanted.scales, rtol=1e-5)
    with decoder.active():
        _, sums = decoder.compare(stage(chunk, decoder, None), wanted, job.shape, scheme)
    assert (sums[..., 1] < 1e-3 * sums[..., 0]).all()


@pytest.mark.parametrize(
    ("settings", "arrays", "words"),
    [
        ({}, {"weight": FP8}, "no scales"),
        ({}, CASES["fp8"][1] | {"weight_scale_inv": SCALES[:5, :3]}, "leave the block's size open"),
        ({}, CASES["nvfp4"][1] | {"pre_quant_scale": SCALES[0]}, "pre_quant_scale' belongs to a quantization"),
        ({}, {"weight": SCALES, "weight_scale": SCALES}, "belongs to a quantization"),
        ({}, GPTQ, "neither GPTQ nor AWQ"),
        ({"quant_method": "awq"}, GPTQ, "GEMM layout"),
        ({"quant_method": "gptq"}, {"qweight": GPTQ["qweight"]}, "qzeros' is missing"),
    ],
)
def test_what_would_be_misread_is_an_error(settings, arrays, words, tmp_path):
    with pytest.raises(onnx_qmoe.QMoEError, match=words):
        view_of(settings, arrays, tmp_path)
