import json

import numpy as np
import onnx
import pytest
from helpers import change_tensor, save, snapshot
from synthetic import Spec, make_model
from tokenizer_file import write_tokenizer

import onnx_qmoe
from onnx_qmoe.cupy_kernels import feedback
from onnx_qmoe.cupy_kernels.scheme import Scheme

SPEC = Spec("gathered-weights", hidden=128, inner=64, bias=True, residual=False)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TEXT = "The quick brown fox jumps over the lazy dog, and then it rests in the shade.\n" * 30


def inputs(sequences, seed, rank=8):
    """Inputs that mostly lie in a few directions, as real activations do."""
    basis, random = (
        np.random.default_rng(0).standard_normal((rank, SPEC.hidden)) / rank**0.5,
        np.random.default_rng(seed),
    )
    x = random.standard_normal((sequences, 32, rank)) @ basis + 0.1 * random.standard_normal(
        (sequences, 32, SPEC.hidden)
    )
    return {"x": x.astype(np.float32)}


def error_of(run, model, out, feeds, **options):
    report = onnx_qmoe.rewrite(model, out, **{"target": "cpu", "force": True} | options)
    got, expected = (run(each, feeds)["y"] for each in (out, model))
    return np.linalg.norm(got - expected) / np.linalg.norm(expected), report


def test_feedback_equals_gptq_as_published():
    random, scheme = np.random.default_rng(0), Scheme(scale_type=np.dtype(np.float32))
    x = random.standard_normal((400, 160)) @ random.standard_normal((160, 160)) * np.linspace(30, 1, 160) ** 2
    weights, hessian = random.standard_normal((1, 160, 12), np.float32), x.T @ x
    grid = feedback.fit_grid(weights, scheme)
    got = feedback.round_with_feedback(
        weights, hessian[None].astype(np.float32), np.float32([0.1]), grid, scheme
    ).steps[0]

    order = np.argsort(-np.diag(hessian))
    inverse = np.linalg.inv((hessian + 0.1 * np.diag(np.diag(hessian)))[np.ix_(order, order)])
    upper, left, scales = (
        np.linalg.cholesky(inverse).T,
        weights[0][order].astype(np.float64),
        grid.spread(160).scales[0][order],
    )
    for column in range(160):
        steps = np.rint(left[column] / scales[column]).clip(-8, 7)
        assert (steps == got[order[column]]).all()
        left[column:] -= np.outer(upper[column, column:] / upper[column, column], left[column] - steps * scales[column])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"format": "int3"}, {"zero_points": True, "block_size": 64}], ids=str)
def test_gptq_beats_search_on_new_inputs(options, device, run, out):
    model, options = make_model(SPEC), options | {"device": device}
    plain, _ = error_of(run, model, out, inputs(4, 1), **options)
    calibrated, report = error_of(run, model, out, inputs(4, 1), calibration=[inputs(60, 2)], **options)
    assert calibrated < 0.7 * plain and report.options["method"] == "gptq" and report.validation.verdict == "passed"
    assert sum(report.layers[0].calibration.tokens_per_expert) == 60 * 32 * SPEC.k


def test_weighted_search_helps_where_some_inputs_are_large(run, out):
    model, size = make_model(SPEC), np.where(np.arange(SPEC.hidden) % 32, 0.1, 3).astype(np.float32)
    fresh, given = ({"x": inputs(count, count, rank=128)["x"] * size} for count in (4, 30))
    assert (
        error_of(run, model, out, fresh, calibration=[given], method="search")[0]
        < 0.8 * error_of(run, model, out, fresh)[0]
    )


def test_a_few_unstructured_tokens_do_no_harm(run, out):
    model, fresh = (
        make_model(Spec("gathered-weights", experts=32, hidden=128, inner=64, residual=False)),
        inputs(16, 1, rank=512),
    )
    calibrated, report = error_of(run, model, out, fresh, calibration=[{"x": inputs(1, 2, rank=512)["x"][:, :24]}])
    assert calibrated < 1.02 * error_of(run, model, out, fresh)[0]
    assert 0 in report.layers[0].calibration.tokens_per_expert and any("got no token" in note for note in report.notes)


@pytest.fixture(scope="module")
def with_a_loud_layer():
    model = make_model(Spec("fused-moe", layers=12, hidden=128, inner=64, gains=(1, 0.02)))
    change_tensor(model, "layers.7.experts.down", lambda array: array * 50)
    return model


def test_the_default_budget_goes_to_the_layer_that_does_most_damage(with_a_loud_layer, out):
    plain = onnx_qmoe.inspect(with_a_loud_layer, target="portable").cost.bytes_after
    report = onnx_qmoe.rewrite(with_a_loud_layer, out, target="portable", calibration=[inputs(24, 2)])
    assert [layer.index for layer in report.layers if layer.format != "int4"] == [7]
    assert plain < report.cost.bytes_after <= 1.08 * plain and any("mixed formats" in note for note in report.notes)
    fixed = onnx_qmoe.rewrite(
        with_a_loud_layer, out, calibration=[inputs(24, 2)], layer_format="7=int4", force=True, no_validate=True
    )
    assert fixed.layers[7].format == "int4"


@pytest.mark.parametrize("limit", [1_050_000, 1_800_000])
def test_max_size_holds_up_or_down(limit, with_a_loud_layer, out):
    report = onnx_qmoe.rewrite(
        with_a_loud_layer, out, target="cpu", calibration=[inputs(12, 2)], max_size=f"{limit // 1000}kB"
    )
    assert 0.6 * limit < report.bytes_after == sum(path.stat().st_size for path in out.parent.iterdir()) <= limit
    assert report.layers[7].cost.bytes_after == max(layer.cost.bytes_after for layer in report.layers)
    with pytest.raises(onnx_qmoe.UsageError, match="too small"):
        onnx_qmoe.rewrite(with_a_loud_layer, out, calibration="auto", max_size=10_000, force=True)


@pytest.fixture
def language_model(export, tmp_path):
    path = save(onnx.load(export("qwen3moe-mobius_cuda-fp16")), tmp_path / "in" / "model.onnx")
    write_tokenizer(path.parent)
    return path


@pytest.mark.parametrize("device", DEVICES)
def test_auto_samples_from_the_model(device, language_model, out):
    report = onnx_qmoe.rewrite(language_model, out, calibration="auto", device=device)
    assert any("text that the model wrote" in note for note in report.notes) and report.validation.verdict == "passed"


def test_text_in_any_dress_gives_the_same_bytes(language_model, tmp_path):
    files = {
        "plain.txt": TEXT.encode(),
        "windows.TXT": b"\xef\xbb\xbf\r\n" + TEXT.replace("\n", "\r\n").encode(),
        "records.jsonl": b"\xef\xbb\xbf\r\n" + json.dumps({"id": 1, "text": TEXT}).encode() + b"\r\n\r\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        onnx_qmoe.rewrite(
            language_model,
            tmp_path / f"{name}.out" / "model.onnx",
            calibration=tmp_path / name,
            no_validate=True,
            device="cpu",
        )
    first, *others = (snapshot(tmp_path / f"{name}.out") for name in files)
    assert others == [first, first] and not any(b"plain.txt" in content for content in first.values())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b" \r\n", "holds no text"),
        ("short.txt", b"Hi", "only 2 tokens"),
        ("binary.txt", b"\xff\x00\x81", "not UTF-8"),
        ("bad.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2"),
        ("empty.npz", b"", "not an .npz"),
        ("table.csv", b"a,b\nsome text,other text", "--text-column"),
        ("missing.txt", None, "cannot read"),
    ],
)
def test_bad_calibration_files(name, content, cause, language_model, tmp_path, out):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(onnx_qmoe.InputError, match=cause):
        onnx_qmoe.rewrite(language_model, out, calibration=tmp_path / name)
    assert not out.parent.exists()


def test_text_needs_a_tokenizer_and_feeds_do_not(language_model, tmp_path, out):
    language_model.with_name("tokenizer.json").unlink()
    (tmp_path / "text.txt").write_text(TEXT)
    with pytest.raises(onnx_qmoe.InputError, match="no usable tokenizer"):
        onnx_qmoe.rewrite(language_model, out, calibration=tmp_path / "text.txt")
    np.savez(tmp_path / "ids.npz", input_ids=np.random.default_rng(0).integers(100, size=(12, 20)))
    assert any(
        "240 tokens" in note for note in onnx_qmoe.rewrite(language_model, out, calibration=tmp_path / "ids.npz").notes
    )
