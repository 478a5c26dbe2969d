"""`--kv-cache`."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from genai_folder import read_config, write_folder

import onnx_qmoe
from onnx_qmoe.calibration import caches

FUSED, PLAIN = "qwen3moe-mobius_cuda-fp16", "mixtral-mobius-fp32"  # with and without GroupQueryAttention


@pytest.fixture
def folder(export, tmp_path):
    return write_folder(export(FUSED), tmp_path / "in")


def test_narrower_caches_take_less_and_eval_sees_their_cost(folder, tmp_path):
    outputs, sizes = [tmp_path / name for name in ("float", "int8", "int4")], []
    for output, kv_cache in zip(outputs, (None, "int8", "int4"), strict=True):
        report = onnx_qmoe.rewrite(folder, output, target="cuda", kv_cache=kv_cache, context=64, no_validate=True)
        sizes.append(report.offload.cache_bytes)
        assert read_config(output)["model"]["decoder"]["session_options"]["provider_options"] == [
            {"cuda": {"enable_cuda_graph": "1"}}
        ]
    assert sizes == [sizes[0], sizes[0] // 2, sizes[0] // 4]
    inputs = {"input_ids": np.random.default_rng(0).integers(100, size=(1, 64))}
    plain, int8, int4 = (each.kl for each in onnx_qmoe.evaluate(outputs[0], outputs, inputs=inputs).models)
    assert plain < 1e-6 < int8 < int4 / 5 < 0.01
    assert onnx_qmoe.validate(folder, outputs[2]).ok


def test_scales_that_ruin_the_attention_fail_the_run(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(caches._HEADROOM, 8, 1e-3)
    with pytest.raises(onnx_qmoe.ValidationError, match="int8 caches put the logits"):
        onnx_qmoe.rewrite(folder, tmp_path / "out", target="cpu", kv_cache="int8", no_validate=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("interleaved", "expected"), [(0, [3, 4, 3, 4, 5]), (1, [2, 2, 4, 4, 5])])
def test_channels_that_a_rotary_embedding_mixes_share_a_scale(interleaved, expected):
    cosines = ir.val("cosines", ir.DataType.FLOAT, [100, 2])
    node = ir.node("GroupQueryAttention", [*[None] * 7, cosines], {"rotary_interleaved": interleaved})
    assert caches._at_any_position(node, np.array([[1, 2, 3, 4, 5]])).tolist() == [expected]


def test_what_cannot_have_them_is_refused(export, folder, out):
    for model, target, cause in [
        (export(PLAIN), "cpu", "needs float caches in GroupQueryAttention"),
        (folder, "webgpu", "takes only floats"),
        (onnx.load(export(FUSED)), "cpu", "takes its scales from text"),
    ]:
        with pytest.raises(onnx_qmoe.QMoEError, match=cause):
            onnx_qmoe.rewrite(model, out, target=target, kv_cache="int8")
