"""`eval`, against plain ONNX Runtime sessions and the textbook formulas."""

import json
import re
import shutil
import string
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import cli, find_nodes, insert_after, posix_only, save, set_attributes
from onnx import TensorProto, helper, numpy_helper
from tokenizer_file import write_tokenizer

import onnx_qmoe
from onnx_qmoe.checks.evaluation import evaluator, speed
from onnx_qmoe.checks.evaluation.subject import Subject
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.execution.text import built_in_text
from onnx_qmoe.io.load import load
from onnx_qmoe.targets import PROVIDERS

TEXT = "The tide went out, and 14 gulls walked after it."
IDS = np.array([[string.printable.index(character) for character in TEXT]])
VOCABULARY = 128


@pytest.fixture(autouse=True)
def no_fresh_process(monkeypatch):
    """Each timed model gets one, which takes longer than the rest of a test."""
    monkeypatch.setattr(Executor, "restart", Executor.release)


@pytest.fixture(scope="module")
def models(export, tmp_path_factory):
    """A real export with a tokenizer, and some rewrites of it."""
    root = tmp_path_factory.mktemp("models")
    shutil.copytree(export("mixtral-mobius-fp32").parent, root / "float")
    write_tokenizer(root / "float")
    (root / "text.txt").write_text(TEXT)
    for name, target, chosen in (("int4", "cpu", "int4"), ("int8", "cpu", "int8"), ("cuda", "cuda", "int8")):
        onnx_qmoe.rewrite(root / "float", root / name, target=target, format=chosen, no_validate=True)
    return root


def logits_of(model, ids):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    empty = np.zeros((1, 2, 0, 32), np.float32)
    return session.run(["logits"], {each.name: known.get(each.name, empty) for each in session.get_inputs()})[0][0]


def shares(logits):
    powers = np.exp(logits.astype(np.float64))
    return powers / powers.sum(axis=-1, keepdims=True)


def divergences(before, after):
    return (shares(before) * np.log(shares(before) / shares(after))).sum(axis=-1)


def perplexity(logits, following):
    return np.exp(-np.log(shares(logits)[np.arange(len(following)), following]).mean())


def bigram(folder, noise=0.0, ids="input_ids", output="logits", width=VOCABULARY, shape=("batch", "length")):
    """A table of logits: a language model with no QMoE, no mask and no cache."""
    table = np.random.default_rng(0).standard_normal((VOCABULARY, width)).astype(np.float32)
    table += noise * np.random.default_rng(1).standard_normal(table.shape).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", ids], [output])],
        "bigram",
        [helper.make_tensor_value_info(ids, TensorProto.INT64, shape)],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, [*shape, width])],
        [numpy_helper.from_array(table, "table")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    save(model, folder / "model.onnx")
    write_tokenizer(folder)
    return model, table


def test_the_figures_are_those_of_plain_sessions(models):
    result = onnx_qmoe.evaluate(models / "float", models / "int4", models / "int8", text=models / "text.txt")
    before = logits_of(models / "float/model.onnx", IDS)
    assert (result.ok, result.tokens, result.sequences) == (True, len(TEXT), 1)
    assert result.original.perplexity == pytest.approx(perplexity(before, IDS[0, 1:]), rel=1e-4)
    for name, model in zip(("int4", "int8"), result.models, strict=True):
        after = logits_of(models / name / "model.onnx", IDS)
        kl = divergences(before, after)
        assert model.bytes == sum(file.stat().st_size for file in (models / name).glob("model.onnx*"))
        assert model.kl == pytest.approx(kl.mean(), rel=1e-3)
        assert model.kl_standard_error == pytest.approx(kl.std(ddof=1) / len(kl) ** 0.5, rel=1e-3)
        assert model.kl_p99 == pytest.approx(np.percentile(kl, 99), rel=1e-3)
        assert model.kl_past_first_token == pytest.approx(kl[1:].mean(), rel=1e-3)
        assert model.top1 == np.mean(before.argmax(axis=1) == after.argmax(axis=1))
        assert model.perplexity == pytest.approx(perplexity(after, IDS[0, 1:]), rel=1e-4)
        assert min(model.prefill_tokens_per_second, model.decode_tokens_per_second) > 0
        assert model.peak_memory > model.bytes


def test_the_original_runs_once_and_few_logits_wait_on_disk(tmp_path, monkeypatch):
    bigram(tmp_path / "a"), bigram(tmp_path / "b", 0.1)
    run, take, ran, files = Executor.run, evaluator._Results.take, [], []
    monkeypatch.setattr(Executor, "run", lambda self, model, *a, **k: ran.append(model) or run(self, model, *a, **k))
    monkeypatch.setattr(evaluator.Evaluator, "_why_too_large", lambda *_: "it is too large")

    def counting(self, *arguments):
        files.append(sum(file.is_file() for file in self._scratch.iterdir()))
        take(self, *arguments)

    monkeypatch.setattr(evaluator._Results, "take", counting)
    result = onnx_qmoe.evaluate(tmp_path / "a", [tmp_path / "b", tmp_path / "b"])
    assert len(ran) == len(set(map(id, ran))) == 3
    assert result.inputs == "the built-in text" and max(files) == result.sequences + 1


def test_a_model_that_does_not_fit_gets_its_quality_and_no_speed(tmp_path):
    (_, table), (model, noisy) = bigram(tmp_path / "a"), bigram(tmp_path / "b", 0.1)
    unused = model.graph.initializer.add(name="unused", data_type=TensorProto.UINT8, dims=[200 << 20])
    unused.data_location = TensorProto.EXTERNAL
    unused.external_data.add(key="location", value="unused.data")
    (tmp_path / "b/model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "b/unused.data").open("wb") as file:
        file.truncate(200 << 20)
    with pytest.raises(onnx_qmoe.UsageError, match="at least") as refusal:
        onnx_qmoe.evaluate(tmp_path / "a", tmp_path / "b", max_memory="1MB")
    least = re.search(r"\d+MiB", str(refusal.value))[0]
    [got] = onnx_qmoe.evaluate(tmp_path / "a", tmp_path / "b", inputs={"input_ids": IDS}, max_memory=least).models
    assert got.kl == pytest.approx(divergences(table[IDS], noisy[IDS]).mean())
    assert got.prefill_tokens_per_second is got.peak_memory is None and "--max-memory" in got.notes[0]


@pytest.mark.parametrize(
    "changes", [{"ids": "tokens", "output": "y"}, {"shape": (2, 20)}, {"shape": ("length",)}], ids=str
)
def test_other_names_and_shapes_and_the_whole_of_a_text(models, tmp_path, changes):
    (_, table), (after, noisy) = bigram(tmp_path / "a"), bigram(tmp_path / "b", 0.3, **changes)
    (tmp_path / "rows.csv").write_text(f'title,body\nnot this one,"{TEXT}"\n')
    result = onnx_qmoe.evaluate(tmp_path / "a", after, text=tmp_path / "rows.csv", text_column="body")
    assert result.tokens == len(TEXT)
    assert result.models[0].kl == pytest.approx(divergences(table[IDS], noisy[IDS]).mean())


def test_padding_does_not_count_and_inputs_that_a_model_lacks_are_dropped(models, tmp_path):
    _, table = bigram(tmp_path / "b")
    ids, mask = np.vstack([IDS, IDS[:, ::-1]]), np.arange(IDS.size) < [[IDS.size], [9]]
    np.savez(tmp_path / "feeds.npz", input_ids=ids, attention_mask=mask)
    result = onnx_qmoe.evaluate(models / "float", tmp_path / "b", text=tmp_path / "feeds.npz")
    rows = [ids[0], ids[1, :9]]
    before = np.vstack([logits_of(models / "float/model.onnx", row[None]) for row in rows])
    assert result.models[0].kl == pytest.approx(divergences(before, table[np.hstack(rows)]).mean(), rel=1e-4)
    now, following = (np.hstack([row[part] for row in rows]) for part in (slice(-1), slice(1, None)))
    assert result.models[0].perplexity == pytest.approx(perplexity(table[now], following))


@pytest.mark.parametrize("declared", [1, "unknown"])
def test_with_last_token_logits_every_model_is_judged_on_last_tokens(models, tmp_path, declared):
    (_, table), (last, noisy) = bigram(tmp_path / "a"), bigram(tmp_path / "b", 0.3)
    insert_after(last, "logits", "Slice", [-1], [1 << 30], [1])
    dimension = last.graph.output[0].type.tensor_type.shape.dim[1]
    setattr(dimension, "dim_value" if declared == 1 else "dim_param", declared)
    result = onnx_qmoe.evaluate(tmp_path / "a", tmp_path / "b", last, text=models / "text.txt")
    assert result.tokens == len(TEXT) - 1 and "last token only" in result.notes[0]
    for model in result.models:
        assert model.kl == pytest.approx(divergences(table[IDS[0, :-1]], noisy[IDS[0, :-1]]).mean())
        assert model.perplexity == pytest.approx(perplexity(noisy[IDS[0, :-1]], IDS[0, 1:]))
        assert len(model.notes) == 1


def test_a_model_that_asks_how_many_logits_to_keep_gives_all(models, tmp_path):
    (_, table), (after, noisy) = bigram(tmp_path / "a"), bigram(tmp_path / "b", 0.3)
    insert_after(after, "logits", "Slice", [0], [1 << 30], [1])
    after.graph.input.append(helper.make_tensor_value_info("num_logits_to_keep", TensorProto.INT64, [1]))
    after.graph.node.insert(0, helper.make_node("Neg", ["num_logits_to_keep"], ["first"]))
    after.graph.node[-1].input[1] = "first"
    for data in ({"text": models / "text.txt"}, {"inputs": {"input_ids": IDS}}):
        [model] = onnx_qmoe.evaluate(tmp_path / "a", after, **data).models
        assert model.kl == pytest.approx(divergences(table[IDS], noisy[IDS]).mean())


def test_no_option_that_may_write_a_file_is_taken_from_the_genai_config(tmp_path):
    bigram(tmp_path)
    taken = {"mlas.disable_kleidiai": "1", "ep.cpu.a": "b", "session.moe.offload.mode": "auto"}
    options = taken | {"ep.cuda.a": "b", "ep.context_file_path": "x", "session.moe.offload.derived_cache_dir": "x"}
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"session_options": options}}}))
    subject = Subject(load(tmp_path / "model.onnx"), "")
    subject.configure(None)
    assert subject.session_options == taken


def test_a_model_without_logits_gets_relative_errors(export, out, run):
    source = export("handwritten-dynamo-loop-fp32")
    onnx_qmoe.rewrite(source, out, target="cpu", no_validate=True)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 9, 128)).astype(np.float32)}
    [model] = onnx_qmoe.evaluate(source, out, inputs=feeds).models
    before, after = run(source, feeds)["y"], run(out, feeds)["y"]
    assert model.relative_error == pytest.approx(np.linalg.norm(after - before) / np.linalg.norm(before), rel=1e-3)
    assert model.kl is model.perplexity is None and model.prefill_tokens_per_second > 0
    assert "--inputs" in onnx_qmoe.evaluate(source, out).notes[0]


def unmarked(path):
    """As onnxruntime-genai's builder writes them."""
    model = onnx.load(path)
    del model.metadata_props[:]
    for node in find_nodes(model, "QMoE"):
        set_attributes(node, weights_prepacked=None)
    return model


def test_a_model_that_the_provider_would_misread_gets_no_figures(models):
    packed = models / "cuda/model.onnx"
    afters = [packed, unmarked(packed), models / "int8"]
    result = onnx_qmoe.evaluate(models / "float", afters, provider="cpu", text=models / "text.txt")
    assert result.exit_status == 1 and result.models[2].kl > 0
    for model in result.models[:2]:
        assert "packed for CUDA" in model.error and model.kl is model.prefill_tokens_per_second is None


@pytest.mark.skipif(not PROVIDERS["cuda"].why_absent(), reason="CUDA runs the file itself")
def test_a_model_for_an_absent_provider_runs_as_a_copy_and_is_not_timed(models):
    packed = models / "cuda/model.onnx"
    afters = [packed, unmarked(packed), models / "int8"]
    *copies, raw = onnx_qmoe.evaluate(models / "float", afters, text=models / "text.txt").models
    for model in copies:
        assert model.kl == pytest.approx(raw.kl, rel=0.5) and model.stand_ins == ["an unpacked copy"]
        assert model.prefill_tokens_per_second is None and "packed for CUDA" in model.notes[0]
    with pytest.raises(onnx_qmoe.UsageError, match="does not run here"):
        onnx_qmoe.evaluate(models / "float", packed, provider="cuda")


def test_a_broken_model_does_not_cost_the_others_their_figures(tmp_path):
    bigram(tmp_path / "a")
    (nan, _), (unknown, _) = bigram(tmp_path / "nan"), bigram(tmp_path / "unknown")
    insert_after(nan, "logits", "Sqrt")
    insert_after(unknown, "logits", "NoSuchOperator")
    result = onnx_qmoe.evaluate(tmp_path / "a", nan, unknown, tmp_path / "a", inputs={"input_ids": IDS})
    assert "NaN" in result.models[0].error and result.models[0].prefill_tokens_per_second is None
    assert "NoSuchOperator" in result.models[1].error
    assert result.models[2].kl == pytest.approx(0, abs=1e-12) and result.models[2].top1 == 1 and not result.ok


def test_what_cannot_be_compared_is_refused(models, tmp_path):
    before, _ = bigram(tmp_path / "a")
    (tmp_path / "empty.txt").write_text("\n")
    cases = [
        ("64 logits a token", bigram(tmp_path / "b", width=64)[0], {}),
        ("no logits", bigram(tmp_path / "c", width=64, output="hidden")[0], {}),
        ("no usable tokenizer", before, {"text": models / "text.txt"}),
        ("holds no text", tmp_path / "a", {"text": tmp_path / "empty.txt"}),
        ("give one of them", before, {"text": "a.txt", "inputs": "b.npz"}),
        ("no input 'ids'", before, {"inputs": {"ids": IDS}}),
        ("at least one", [], {}),
    ]
    for message, after, options in cases:
        with pytest.raises(onnx_qmoe.QMoEError, match=message) as refusal:
            onnx_qmoe.evaluate(before, after, **options)
        assert refusal.value.exit_status == 2
    assert onnx_qmoe.evaluate(before, before).inputs == "random tokens"


def test_a_cache_of_fixed_length_is_not_compared_with_an_empty_one(models):
    fixed = onnx.load(models / "int8/model.onnx")
    for cache in fixed.graph.input[3:]:
        cache.type.tensor_type.shape.dim[2].dim_value = 8
    with pytest.raises(onnx_qmoe.InputError, match="fixed length"):
        onnx_qmoe.evaluate(models / "float", fixed)


@pytest.mark.parametrize(("name", "shared"), [("qwen2moe-mobius_cpu-fp32", True), ("mixtral-mobius-fp32", False)])
def test_the_timed_steps_compute_what_one_long_prompt_does(export, runtime, name, shared):
    subject = Subject(load(export(name)), name)
    in_place = speed._shared_caches(subject)
    assert bool(in_place) == shared
    runtime.open(export(name), subject.provider)
    steps = speed._steps(subject, IDS[0], 8, 4, in_place)
    got = [runtime.run(feeds, in_place, ["logits"], subject.maker.carry)["logits"] for feeds in steps]
    expected = runtime.run(subject.maker.make(IDS[:, :12]))["logits"]
    np.testing.assert_allclose(np.hstack(got), expected, atol=1e-4)


@posix_only  # Windows has no such names
def test_the_command_prints_json_and_writes_a_page_whose_names_stay_text(models, tmp_path):
    odd = shutil.copytree(models / "int4", tmp_path / '<script>"&')
    page, text = tmp_path / "eval.html", models / "text.txt"
    done = cli("eval", models / "float", odd, models / "int8", "--text", text, "--json", "--report", page, "-q")
    assert (done.returncode, done.stderr) == (0, "")
    first, second = json.loads(done.stdout)["models"]
    assert first["bytes"] < second["bytes"] and first["kl"] > second["kl"] and first["path"] == str(odd / "model.onnx")
    assert "<script" not in page.read_text()
    plot = ElementTree.fromstring(re.search("<svg.*</svg>", page.read_text())[0])
    places = {mark[0].text: (float(mark.get("cx")), float(mark.get("cy"))) for mark in plot.iter("circle")}
    assert np.less(places[first["path"]], places[second["path"]]).all()  # to the left, and higher up


def test_the_table_names_a_model_without_figures(models):
    done = cli("eval", models / "float", models / "cuda", "--provider", "cpu")
    assert done.returncode == 1 and "packed for CUDA" in done.stderr
    assert "model 1 has no figures" in done.stdout and "KL" not in done.stdout


def test_a_report_replaces_only_a_report(tmp_path):
    bigram(tmp_path / "a")
    (text := tmp_path / "text.json").write_text(json.dumps([TEXT]))
    (other := tmp_path / "other.json").write_text("{}")
    for report, force in ((text, True), (other, False), (tmp_path / "a/tokenizer.json", True)):
        with pytest.raises(onnx_qmoe.OutputError):
            onnx_qmoe.evaluate(tmp_path / "a", tmp_path / "a", text=text, report=report, force=force)
    for force in (True, False):
        result = onnx_qmoe.evaluate(tmp_path / "a", tmp_path / "a", text=text, report=other, force=force)
        assert other.read_text() == result.to_json()


def test_the_built_in_text_is_not_the_one_that_calibration_uses():
    ours, theirs = built_in_text("comparison"), built_in_text("calibration")
    assert [line for line in ours.splitlines() if len(line) > 40 and line in theirs] == []
