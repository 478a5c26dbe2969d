import numpy as np
import onnx
import pytest
from helpers import array_named, change_tensor, find_nodes
from onnx import helper

import onnx_qmoe

COS, SIN = (f"model.rotary_emb.{name}_cache" for name in ("cos", "sin"))
POSITIONS = 20_000


def with_tables(path, dtype=np.float32, amplitude=1.0, noise=0.0):
    model = onnx.load(path)
    del model.graph.value_info[:]
    frequencies = (1.5e6 ** -np.linspace(0, 1, 16, endpoint=False)).astype(np.float32)
    angles = np.arange(POSITIONS, dtype=np.float32)[:, None] * frequencies
    angles[POSITIONS - 3] += noise  # far from any row that a run reads
    for name, function in ((COS, np.cos), (SIN, np.sin)):
        change_tensor(model, name, lambda _, function=function: (amplitude * function(angles)).astype(dtype))
    return model


def tables_as_run(run, path, provider):
    """What the runtime makes of the two."""
    model = onnx.load(path)
    names = [find_nodes(model, "Gather")[n].input[0] for n in (1, 2)]
    model = onnx.utils.Extractor(model).extract_model([], names)
    return list(run(model, {}, provider).values())


@pytest.mark.parametrize(
    ("name", "dtype", "amplitude", "noise", "most_bytes"),
    [
        ("mixtral-mobius-fp32", np.float32, 1.0, 0.0, 0),
        ("mixtral-mobius-fp32", np.float32, 1.35, 0.0, 0),
        ("mixtral-mobius-fp32", np.float32, 1.0, 0.01, 2 * POSITIONS * 16 * 2),
    ],
)
def test_tables_become_their_formula_or_else_float16(name, dtype, amplitude, noise, most_bytes, export, run, out):
    model = with_tables(export(name), dtype, amplitude, noise)
    report = onnx_qmoe.rewrite(model, out, dense="int8", target="cpu")
    assert report.validation.verdict == "passed" and not report.validation.advice
    assert report.bytes_by_part.get("rotary_tables", 0) == most_bytes
    assert report.bytes_loaded > report.bytes_after + 2 * POSITIONS * 16 * 2 - 100_000
    for table, original in zip(tables_as_run(run, out, "cpu"), (COS, SIN), strict=True):
        assert np.abs(table - array_named(model, original)).max() < (3e-4 if noise else 1e-6)


@pytest.mark.parametrize(
    "target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("webgpu", marks=pytest.mark.webgpu)]
)
def test_float16_tables_of_fused_attention(target, export, out):
    model = with_tables(export("qwen3moe-mobius_cuda-fp16"), np.float16)
    report = onnx_qmoe.rewrite(model, out, dense="auto", target=target)
    assert report.validation.verdict == "passed" and report.bytes_after < 2 * POSITIONS * 16 * 2


@pytest.mark.parametrize("options", [{}, {"dense": "auto", "exclude": "*cos_cache"}], ids=str)
def test_tables_stay_unless_they_are_asked_for(options, export, out):
    onnx_qmoe.rewrite(model := with_tables(export("mixtral-mobius-fp32")), out, no_validate=True, **options)
    assert all(np.array_equal(array_named(onnx.load(out), name), array_named(model, name)) for name in (COS, SIN))


def test_a_frequency_that_is_wrong_only_far_out_fails_validation(export, out):
    onnx_qmoe.rewrite(model := with_tables(export("mixtral-mobius-fp32")), out, dense="int8", no_validate=True)
    result = onnx.load(out)
    [value, _] = [n.attribute[0].t for n in find_nodes(result, "Constant") if n.attribute[0].t.dims == [16]]
    value.CopyFrom(helper.make_tensor("", value.data_type, [16], onnx.numpy_helper.to_array(value) * 1.00001))
    assert "the rotary table" in onnx_qmoe.validate(model, result).error
