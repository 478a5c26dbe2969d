"""Experts that are one MatMulNBits each keep their codes wherever the target can hold them."""

import json

import numpy as np
import onnx
import pytest
from helpers import cli, errors_by_token, find_nodes, inputs_for, save, tensor_named
from onnx import helper, numpy_helper
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.io.load import load
from onnx_qmoe.ops.qmoe.node import qmoe_nodes, read_qmoe

SPEC = Spec(hidden=128, inner=96, residual=False)


def packed(codes, bits):
    per_byte = 8 // bits
    padded = np.pad(codes, ((0, 0), (0, -codes.shape[1] % per_byte))).reshape(len(codes), -1, per_byte)
    return (padded << (np.arange(per_byte) * bits)).sum(axis=-1).astype(np.uint8)


def quantized(bits=4, block=32, zeros=None, down=None, spec=SPEC):
    """The model with drawn codes, and each matrix as they decode. `down` has other bits and another block."""
    model, random, decoded = make_model(spec), np.random.default_rng(0), {}
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for node in (node for node in find_nodes(model, "MatMul") if ".experts." in node.input[1]):
        name, (columns, rows) = node.input[1], tensor_named(model, node.input[1]).dims
        width, size = down if down and name.endswith("down") else (bits, block)
        blocks, middle = -(-columns // size), 1 << (width - 1)
        codes = random.integers(0, 2 * middle, (rows, blocks * size))
        scales = (random.uniform(0.1, 0.2, (rows, blocks)) / middle).astype(np.float16).astype(np.float32)
        points = middle + random.integers(-1, 2, (rows, blocks)) * (zeros in ("packed", "float"))
        decoded[name] = ((codes - points.repeat(size, 1)) * scales.repeat(size, 1))[:, :columns]
        arrays = {name: packed(codes, width).reshape(rows, blocks, -1), f"{name}.scales": scales.ravel()}
        if zeros:
            arrays[f"{name}.zeros"] = points.astype(np.float32) if zeros == "float" else packed(points, width)
        model.graph.initializer.remove(tensor_named(model, name))
        model.graph.initializer.extend(map(numpy_helper.from_array, arrays.values(), arrays))
        sizes = {"K": columns, "N": rows, "bits": width, "block_size": size}
        node.CopyFrom(
            helper.make_node("MatMulNBits", [node.input[0], *arrays], node.output, domain="com.microsoft", **sizes)
        )
    return model, decoded


def is_lossless(path, decoded):
    fc1, fc2 = read_qmoe(qmoe_nodes(load(path).model)[0]).projections
    for expert in range(SPEC.experts):
        first = fc1.affine(expert).matrix
        for role, matrix in (("gate", first[0::2]), ("up", first[1::2]), ("down", fc2.affine(expert).matrix)):
            wanted = decoded[f"layers.0.experts.{expert}.{role}"]
            if not np.array_equal(
                matrix, np.pad(wanted, [(0, a - b) for a, b in zip(matrix.shape, wanted.shape, strict=True)])
            ):
                return False
    return True


KEPT = [
    ({}, {}, "int4", 32, False),
    ({"bits": 8, "block": 64}, {"target": "portable"}, "int8", 64, False),
    ({"bits": 2}, {"target": "cpu"}, "int2", 32, False),
    ({"block": 16}, {"target": "cpu"}, "int4", 16, False),
    ({"block": 64, "zeros": "packed"}, {"target": "cpu", "format": "int4"}, "int4", 64, True),
    ({"zeros": "packed"}, {}, "int4", 32, True),
    ({"zeros": "packed"}, {"target": "cuda"}, "int4", 32, True),
    ({"zeros": "centred"}, {"target": "portable"}, "int4", 32, False),
    ({"block": 64, "down": (8, 32)}, {"target": "cuda"}, "int8", 32, False),
    ({"zeros": "packed", "down": (8, 32)}, {"target": "cpu"}, "int8", 32, True),
    ({"zeros": "packed"}, {"target": "portable", "format": "int8"}, "int8", 32, False),
]


@pytest.mark.parametrize(("source", "options", "format", "block", "zero_points"), KEPT, ids=str)
def test_the_codes_are_kept(source, options, format, block, zero_points, out, tmp_path):
    model, decoded = quantized(**source)
    path = save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=100)
    report = onnx_qmoe.rewrite(path, out, **options)
    [layer] = report.layers
    assert (layer.format, layer.block_size, layer.zero_points) == (format, block, zero_points)
    assert is_lossless(out, decoded) and not find_nodes(onnx.load(out), "MatMulNBits")
    assert report.validation.verdict == "passed" and any("keep their codes" in note for note in report.notes)


@pytest.mark.gpu
@pytest.mark.parametrize("source", [{}, {"zeros": "packed"}, {"bits": 8, "block": 64}, {"down": (8, 32)}], ids=str)
def test_kept_codes_run_on_cuda(source, run, out):
    model, _ = quantized(**source)
    assert onnx_qmoe.rewrite(model, out, target="cuda").validation.verdict == "passed"
    assert errors_by_token(run(out, inputs_for(SPEC), "cuda")["y"], run(model, inputs_for(SPEC))["y"]).max() < 0.01


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ({"block": 16}, {"target": "portable"}, "the portable target does not run the former"),
        ({"bits": 8}, {"format": "int4"}, "from int8 block 32 to int4 block 32"),
        ({}, {"block_size": 64}, "from int4 block 32 to int4 block 64"),
        ({"zeros": "float"}, {}, "to int4 block 32"),
    ],
    ids=str,
)
def test_requantizing_is_said(source, options, words, run, out):
    model, decoded = quantized(**source)
    report = onnx_qmoe.rewrite(model, out, **options)
    assert any("requantized" in note and words in note for note in report.notes) and not is_lossless(out, decoded)
    assert np.median(errors_by_token(*(run(each, inputs_for(SPEC))["y"] for each in (out, model)))) < 0.2


def test_the_command_asks_for_no_format_by_default(tmp_path):
    path = save(quantized(bits=8)[0], tmp_path / "model.onnx")
    assert json.loads(cli("inspect", path, "--json").stdout)["layers"][0]["format"] == "int8"


def test_reordered_columns_are_refused():
    model, _ = quantized()
    model.graph.initializer.append(numpy_helper.from_array(np.arange(128, dtype=np.int32) % 4, "order"))
    find_nodes(model, "MatMulNBits")[0].input.extend(["", "order"])
    assert "g_idx" in onnx_qmoe.inspect(model).layers[0].reason


@pytest.mark.parametrize(("zeros", "block"), [(None, 16), ("packed", 64)])
def test_int8_stays_int8_on_a_target_that_lacks_its_block(zeros, block):
    [layer] = onnx_qmoe.inspect(quantized(8, 32, zeros)[0], target="webgpu").layers
    assert (layer.format, layer.block_size) == ("int8", block)


def test_after_a_budget_a_layer_has_one_note_on_its_codes(out):
    model, _ = quantized(bits=8)
    usual = onnx_qmoe.rewrite(model, out, target="cpu", no_validate=True)
    squeezed = onnx_qmoe.rewrite(model, out, target="cpu", max_size=int(0.9 * usual.bytes_after), force=True)
    for report, said in ((usual, [True, False]), (squeezed, [False, True])):
        assert [words in " ".join(report.notes) for words in ("keep their codes", "requantized")] == said
