"""Views and quantized sources: the right stored bytes reach the right place."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from helpers import errors_by_token, find_nodes, inputs_for, rewrite_exactly, tensor_named
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.io.arrays import read_view
from onnx_qmoe.io.load import load
from onnx_qmoe.io.tensors import FileTensor
from onnx_qmoe.ops.qmoe.node import qmoe_nodes, read_qmoe
from onnx_qmoe.rules.graph.views import View


@given(st.data())
def test_views_agree_with_numpy(data):
    expected = np.arange(720, dtype=np.float32).reshape(data.draw(st.permutations([4, 6, 30])))
    view = View.of(ir.Tensor(expected))
    for _ in range(data.draw(st.integers(1, 5))):
        step, axis = data.draw(st.sampled_from("trsi")), data.draw(st.integers(0, expected.ndim - 1))
        if step == "t":
            order = data.draw(st.permutations(range(expected.ndim)))
            view, expected = view.transposed(order), expected.transpose(order)
        elif step == "r":
            first = data.draw(st.sampled_from([n for n in range(1, 31) if expected.size % n == 0]))
            try:
                view, expected = view.reshaped([first, 1, expected.size // first]), expected.reshape(first, 1, -1)
            except ValueError:  # refusing is right where the result is no view
                return
        else:
            start = data.draw(st.integers(0, expected.shape[axis] - 1))
            index = (
                start
                if step == "i" and expected.ndim > 1
                else slice(start, None, data.draw(st.sampled_from([1, 2, -1])))
            )
            view, expected = view.taken(axis, index), expected[(slice(None),) * axis + (index,)]
    np.testing.assert_array_equal(read_view(view), expected)


def test_elements_past_two_to_the_32_in_a_file(tmp_path):
    shape, last = (600, 4096, 2048), np.arange(2048, dtype=np.float16)
    with (path := tmp_path / "sparse.data").open("wb") as file:
        file.seek(2 * (np.prod(shape) - 2048))
        file.write(last.tobytes())
    view = View.of(FileTensor(path, 0, ir.LazyTensor(None, ir.DataType.FLOAT16, ir.Shape(shape), name="huge"))).taken(
        0, 599
    )
    assert (read_view(view.taken(0, 4095)) == last).all()
    assert (read_view(view.taken(1, slice(2040, None)))[-1] == last[2040:]).all()


SPEC = Spec("gathered-weights", hidden=256, inner=128, opset=24, residual=False)
NAMES = ("layers.0.experts.up", "layers.0.experts.down")
E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def blocks_of(weights, block, largest):
    peaks = np.abs(weights).reshape(*weights.shape[:-1], -1, block).max(axis=-1)
    return peaks / np.float32(largest)


def dequantized(dtype, largest, block=None, zero=None, power_of_two=False, axis=None):
    def store(name, weights):
        scale = (
            blocks_of(weights, block, largest)
            if block
            else np.abs(weights).max(axis=axis and (1, 2)) / np.float32(largest)
        )
        scale = np.asarray(2 ** np.ceil(np.log2(scale)) if power_of_two else scale, np.float32)
        spread = scale.repeat(block, -1) if block else scale.reshape(-1, 1, 1)
        codes = (np.rint(weights / spread) + (zero or 0) if "int" in np.dtype(dtype).name else weights / spread).astype(
            dtype
        )
        arrays = {"codes": codes, "scale": scale} | ({"zero": np.full(scale.shape, zero, dtype)} if zero else {})
        node = helper.make_node(
            "DequantizeLinear", [f"{name}.{key}" for key in arrays], [name], axis=2 if block else 0, block_size=block
        )
        return arrays, [node], (codes.astype(np.float32) - (zero or 0)) * spread

    return store


def cast_and_multiplied(name, weights):
    """DeepSeek's: FP8 with one scale for each 128 x 128 tile."""
    experts, rows, columns = weights.shape
    tiles = weights.reshape(experts, rows // 128, 128, columns // 128, 128)
    scale = np.abs(tiles).max(axis=(2, 4), keepdims=True) / np.float32(448)
    arrays = {
        "codes": (tiles / scale).astype(E4M3).reshape(weights.shape),
        "scale": scale,
        "tiled": np.array(tiles.shape),
        "flat": np.array(weights.shape),
    }
    steps = [
        ("Cast", [f"{name}.codes"], {"to": 1}),
        ("Reshape", [f"{name}.0", f"{name}.tiled"], {}),
        ("Mul", [f"{name}.1", f"{name}.scale"], {}),
    ]
    nodes = [
        helper.make_node(op, inputs, [f"{name}.{index}"], **settings)
        for index, (op, inputs, settings) in enumerate(steps)
    ]
    values = (arrays["codes"].astype(np.float32).reshape(tiles.shape) * scale).reshape(weights.shape)
    return arrays, [*nodes, helper.make_node("Reshape", [f"{name}.2", f"{name}.flat"], [name])], values


SOURCES = {
    "fp8 per tensor": dequantized(E4M3, 448),
    "fp8 per expert": dequantized(E4M3, 448, axis=True),
    "fp8 blocks": dequantized(E4M3, 448, 64),
    "mxfp4": dequantized(E2M1, 6, 32, power_of_two=True),
    "int8": dequantized(np.int8, 127, 128),
    "int4": dequantized(ml_dtypes.int4, 7, 32),
    "uint4 with zero points": dequantized(ml_dtypes.uint4, 7, 32, zero=8),
    "cast and multiplied": cast_and_multiplied,
}


def stored_as(source):
    """The model with quantized experts, and the same function in plain float."""
    model, plain = make_model(SPEC), make_model(SPEC)
    for name in NAMES:
        arrays, nodes, values = SOURCES[source](name, numpy_helper.to_array(tensor_named(model, name)))
        model.graph.initializer.remove(tensor_named(model, name))
        model.graph.initializer.extend(numpy_helper.from_array(array, f"{name}.{key}") for key, array in arrays.items())
        for node in reversed(nodes):
            model.graph.node.insert(0, node)
        tensor_named(plain, name).CopyFrom(numpy_helper.from_array(values.astype(np.float32), name))
    return model, plain


@pytest.mark.parametrize("source", SOURCES)
def test_quantized_sources_are_read_with_their_scales(source, run, tmp_path, out):
    model, plain = stored_as(source)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, size_threshold=256)
    rewrite_exactly(path, out)
    assert not find_nodes(onnx.load(out), "DequantizeLinear") and len(onnx.load(out).graph.initializer) < 12
    assert errors_by_token(*(run(each, inputs_for(SPEC))["y"] for each in (out, plain))).max() < 0.04


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("mxfp4", {"format": "mxfp4"}),
        ("cast and multiplied", {"format": "fp8", "target": "cuda"}),
        ("int4", {}),
        ("int8", {"format": "int8", "block_size": 128}),
    ],
)
def test_a_source_on_the_outputs_grid_loses_nothing(source, options, out):
    model, plain = stored_as(source)
    onnx_qmoe.rewrite(model, out, **{"target": "cpu", "no_validate": True} | options)
    up, down = (numpy_helper.to_array(tensor_named(plain, name))[3] for name in NAMES)
    expert = read_qmoe(qmoe_nodes(load(out).model)[0]).mlp(3)
    for got, expected in zip(expert[:3], (up[:128], up[128:], down), strict=True):
        np.testing.assert_allclose(got.matrix, expected, rtol=2e-6)


def test_codes_whose_scales_are_out_of_reach_are_refused():
    model, _ = stored_as("fp8 per tensor")
    scale = tensor_named(model, f"{NAMES[0]}.scale")
    model.graph.input.append(helper.make_tensor_value_info(scale.name, scale.data_type, []))
    model.graph.initializer.remove(scale)
    assert onnx_qmoe.inspect(model).exit_status == 3
