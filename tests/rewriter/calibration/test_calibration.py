import json
import re

import numpy as np
import onnx
import pytest
from helpers import EXPORTS, change_tensor, errors_by_token, sampled, save, snapshot
from synthetic import Spec, make_model
from tokenizer_file import write_tokenizer

import onnx_qmoe
from onnx_qmoe.calibration import data, matrices, sampling, workspace
from onnx_qmoe.calibration.sensitivity import Probes
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.memory import MemoryBudget
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.io.load import load
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.planning.budget import Budget
from onnx_qmoe.targets import PROVIDERS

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


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options",
    sampled(
        [{}, {"format": "int3"}, {"format": "mxfp4"}, {"format": "nvfp4"}, {"zero_points": True, "block_size": 64}], 2
    ),
    ids=str,
)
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


@pytest.mark.heavy
def test_the_default_budget_goes_to_the_layer_that_does_most_damage(with_a_loud_layer, out):
    plain = onnx_qmoe.inspect(with_a_loud_layer, target="portable").cost.bytes_after
    report = onnx_qmoe.rewrite(with_a_loud_layer, out, target="portable", calibration=[inputs(24, 2)])
    assert [layer.index for layer in report.layers if layer.format != "int4"] == [7]
    assert plain < report.cost.bytes_after <= 1.08 * plain and any("mixed formats" in note for note in report.notes)
    fixed = onnx_qmoe.rewrite(
        with_a_loud_layer, out, calibration=[inputs(24, 2)], layer_format="7=int4", force=True, no_validate=True
    )
    assert fixed.layers[7].format == "int4"


@pytest.mark.parametrize("limit", sampled([1_050_000, 1_800_000], 2))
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
@pytest.mark.parametrize("origin", ["the built-in text", "text that the model wrote", "random inputs"])
def test_auto_makes_do_with_what_there_is(origin, device, language_model, out, monkeypatch):
    monkeypatch.setattr(data, "_USUAL_LEAST_TOKENS", 1024)
    monkeypatch.setattr(sampling, "_SAMPLED_ROWS", 8)
    monkeypatch.setattr(sampling, "_SAMPLED_LENGTH", 32)
    if origin != "the built-in text":
        language_model.with_name("tokenizer.json").unlink()
    if origin == "random inputs":  # as if the model did not fit whole
        monkeypatch.setattr(MemoryBudget, "holds_whole", lambda *_: False)
        monkeypatch.setattr(sampling, "_MOST_GPU_BYTES", 0)
    report = onnx_qmoe.rewrite(language_model, out, calibration="auto", device=device)
    assert any(origin in note for note in report.notes) and report.validation.verdict == "passed"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    sampled(
        [
            "qwen3moe-optimum_merged-fp32",  # an If whose branches share their weights
            "llama4_text-dynamo-realrope-fp32",  # the router scales the input
            "gptoss-genai_cpu-fp32",  # biases, and caches that are updated in place
            "mixtral-hfonnx-default-bf16",
            "qwen35moe-genai_cpu-fp32",  # a shared expert, and three positions for each of three sequences
        ],
        2,
    ),
)
def test_the_sites_see_what_they_see_in_the_model(name, device, export, runtime, out, monkeypatch):
    """In int8, the output that the probe reaches through the holes is the original's."""
    outputs, finish = [], Probes.finish

    def keep_output(probes, finished):
        outputs.append(np.asarray(probes.base.values[probes._output], np.float32))
        finish(probes, finished)

    monkeypatch.setattr(Probes, "finish", lambda probes, run: run in probes.forks and keep_output(probes, run))
    monkeypatch.setattr(Budget, "has_a_choice", True)
    feeds = dict(np.load(EXPORTS / name / "feeds.npz"))
    options = {"format": "int8", "dense": "int8", "device": device, "target": "cpu", "no_validate": True}
    onnx_qmoe.rewrite(export(name), out, calibration=[feeds, feeds], **options)
    original = load(export(name)).model
    adapt(original, PROVIDERS["cpu"])
    Executor(runtime, MemoryBudget(0), out.parent).open_whole(original, None, PROVIDERS["cpu"])
    maker = FeedMaker(original, None)
    expected = next(iter(runtime.run(maker.typed(feeds), maker.in_place).values()))
    assert np.median(errors_by_token(outputs[0], expected[: len(outputs[0])])) < 0.04


@pytest.mark.parametrize("device", DEVICES)
def test_a_head_is_fitted_in_pieces(device, run, out, monkeypatch):
    model, head = make_model(SPEC), np.random.default_rng(1).standard_normal((SPEC.hidden, 1000), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(head, "head"))
    model.graph.node.append(onnx.helper.make_node("MatMul", ["x", "head"], ["logits"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, None))
    monkeypatch.setattr(workspace, "_PIECE_WEIGHTS", 128 * SPEC.hidden)
    monkeypatch.setattr(workspace.Workspace, "largest_result", 1000)
    errors, fresh = [], inputs(4, 1)
    for options in ({}, {"calibration": [inputs(30, 2)], "max_size": "1MB"}):
        report = onnx_qmoe.rewrite(model, out, dense="int4", target="cpu", device=device, force=True, **options)
        errors.append(np.linalg.norm(run(out, fresh)["logits"] - fresh["x"] @ head, axis=(0, 1)))
    assert report.validation.verdict == "passed" and np.quantile(errors[1] / errors[0], 0.95) < 0.7


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["masked-loop", "fused-moe"])  # one has [K, N] matrices, the other [N, K]
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_the_gpu_fits_the_weights_that_the_host_reads(form, dtype, out, monkeypatch):
    compared, real = [], matrices.GpuReader.read_matrices

    def read_both(reader, *which):
        stack = real(reader, *which)
        compared.append(np.array_equal(stack.get(), matrices.read_matrices(*which)))
        return stack

    monkeypatch.setattr(matrices.GpuReader, "read_matrices", read_both)
    model = make_model(Spec(form, experts=16, inner=96, dtype=dtype, opset=22))
    onnx_qmoe.rewrite(model, out, calibration="auto", device="cuda", no_validate=True)
    assert compared and all(compared)


@pytest.mark.parametrize("no_validate", [False, True])
def test_a_folder_keeps_one_models_codes_on_disk_at_a_time(no_validate, tmp_path):
    for name in ("decoder", "encoder"):
        save(make_model(SPEC), tmp_path / "in" / f"{name}.onnx")
    waiting = []

    def watch(state):
        if state.phase == "quantizing" and not state.done:
            waiting.append(len(list(tmp_path.rglob("layer0-*-0.codes"))))

    options = {"calibration": [inputs(12, 2)], "target": "cpu", "no_validate": no_validate, "progress": watch}
    onnx_qmoe.rewrite(tmp_path / "in", tmp_path / "out", **options)
    assert waiting == [1, 1]


def test_a_piece_may_hold_nothing_but_padding(run, out, monkeypatch):
    monkeypatch.setattr(workspace, "_PIECE_WEIGHTS", 1)
    options = {"block_size": 256, "calibration": [inputs(30, 2)], "no_validate": True}
    assert error_of(run, make_model(SPEC), out, inputs(4, 1), **options)[0] < 0.15


def test_damage_is_what_quantizing_one_layer_alone_does(run, out):
    model, given = make_model(Spec("fused-moe", layers=3, k=4, hidden=128, inner=64, gains=(1, 0.1))), inputs(1, 2)
    change_tensor(model, "layers.1.experts.down", lambda array: array * 4)
    report = onnx_qmoe.rewrite(model, out, target="portable", calibration=[given], method="rtn", max_size="1MB")
    for layer in report.layers:
        others = [str(other.index) for other in report.layers if other is not layer]
        alone, _ = error_of(run, model, out, given, method="rtn", exclude=others, no_validate=True)
        assert layer.calibration.damage == pytest.approx(alone**2, rel=0.15)


@pytest.mark.heavy
def test_the_least_memory_counts_calibration_and_changes_no_byte(tmp_path):
    model = make_model(Spec("fused-moe", hidden=1024, inner=64))
    given = [{"x": np.random.default_rng(0).standard_normal((64, 256, 1024), np.float32)}]

    def least(**options):
        with pytest.raises(onnx_qmoe.UsageError, match="at least") as raised:
            onnx_qmoe.rewrite(model, tmp_path / "none.onnx", max_memory="1MB", no_validate=True, **options)
        return int(re.search(r"at least (\d+)MiB", str(raised.value))[1])

    needed = least(calibration=given, device="cpu")
    assert needed > least(device="cpu") + 100
    for name, limit in (("tight", f"{needed}MiB"), ("roomy", None)):
        output = tmp_path / name / "model.onnx"
        onnx_qmoe.rewrite(model, output, calibration=given, device="cpu", max_memory=limit, no_validate=True)
    assert snapshot(tmp_path / "tight") == snapshot(tmp_path / "roomy")


def test_a_model_with_a_short_context_gets_short_sequences(language_model, tmp_path, out):
    model = onnx.load(language_model)
    for tensor in model.graph.initializer:
        if re.search("(cos|sin)_cache", tensor.name):
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[:40], tensor.name))
    del model.graph.value_info[:]
    onnx.save(model, language_model)
    (tmp_path / "text.txt").write_text(TEXT[:900])
    report = onnx_qmoe.rewrite(language_model, out, calibration=tmp_path / "text.txt", device="cpu", no_validate=True)
    assert any("in 28 runs, after a failure" in note for note in report.notes)


@pytest.mark.heavy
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
