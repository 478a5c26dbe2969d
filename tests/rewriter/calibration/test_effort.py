import numpy as np
import onnx
import pytest
from genai_folder import write_folder
from helpers import change_tensor, save
from synthetic import Spec, make_model
from tokenizer_file import write_tokenizer

import onnx_qmoe
from onnx_qmoe.calibration import calibration, data, sampling
from onnx_qmoe.execution.memory import MemoryBudget
from onnx_qmoe.execution.text import TokenizedText, tokenize_built_in
from onnx_qmoe.planning.settings import resolve_options

LANGUAGE_MODEL = "qwen3moe-mobius_cuda-fp16"


@pytest.fixture(autouse=True)
def few_tokens(monkeypatch):
    monkeypatch.setattr(data, "_USUAL_LEAST_TOKENS", 512)
    monkeypatch.setattr(sampling, "_SAMPLED_LENGTH", 16)
    monkeypatch.setattr(sampling, "_SAMPLED_ROWS", 4)


@pytest.fixture
def language_model(export, tmp_path):
    path = save(onnx.load(export(LANGUAGE_MODEL)), tmp_path / "in" / "model.onnx")
    write_tokenizer(path.parent)
    return path


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (None, "search", False)),
        ({"effort": "default"}, ("auto", "gptq", True)),
        ({"effort": "best", "method": "gptq"}, ("auto", "gptq", True)),
        ({"effort": "default", "method": "rtn"}, (None, "rtn", False)),
        ({"effort": "default", "format": "int8"}, ("auto", "gptq", False)),
        ({"effort": "default", "format": "int8", "max_size": "1GB"}, ("auto", "gptq", True)),
        ({"effort": "fast", "calibration": "text.txt"}, ("text.txt", "gptq", True)),
        ({"effort": "best", "calibration": "text.txt", "method": "search"}, ("text.txt", "search", True)),
    ],
    ids=str,
)
def test_the_other_options_keep_their_meaning(options, expected):
    settings = resolve_options(options)
    assert (settings.calibration, settings.method, settings.mixes_layers) == expected


def test_the_time_is_said_before_any_weight_is_fitted(language_model, out):
    states = []
    report = onnx_qmoe.rewrite(language_model, out, effort="default", target="cpu", progress=states.append)
    [notice] = [number for number, state in enumerate(states) if state.is_notice]
    assert "takes about" in states[notice].phase and "--effort fast" in states[notice].phase
    assert not any(state.phase.startswith(("measuring", "calibrating", "quantizing")) for state in states[:notice])
    assert report.validation.verdict == "passed" and any("the built-in text" in note for note in report.notes)
    assert any("tokens takes about" in note for note in onnx_qmoe.inspect(language_model, effort="best").notes)


def test_the_cards_command_makes_the_same_model(export, tmp_path):
    folder = write_folder(export(LANGUAGE_MODEL), tmp_path / "in")
    options = {"target": "cpu", "device": "cpu", "no_validate": True}
    onnx_qmoe.rewrite(folder, tmp_path / "out", effort="default", **options)
    [command] = [line for line in (tmp_path / "out/README.md").read_text().splitlines() if "onnx-qmoe rewrite" in line]
    assert "--effort default" in command and not {"--calibration", "--format", "--method"} & set(command.split())


def test_a_pass_cannot_calibrate():
    with pytest.raises(onnx_qmoe.UsageError, match="only the effort 'fast'"):
        onnx_qmoe.QMoEPass(effort="default")


def test_the_knee_spends_on_a_loud_layer_and_goes_below_four_bits_nowhere(out):
    model = make_model(Spec("fused-moe", layers=10, experts=4, hidden=128, inner=128, gains=(1, 0.02)))
    change_tensor(model, "layers.7.experts.down", lambda array: array * 50)
    options = {"effort": "default", "target": "cpu", "no_validate": True, "force": True}
    formats = [layer.format for layer in onnx_qmoe.rewrite(model, out, **options).layers]
    assert formats == ["int4"] * 7 + ["int8"] + ["int4"] * 2
    asked = onnx_qmoe.rewrite(model, out, format="int4", **options).layers
    assert {(layer.format, layer.block_size, layer.zero_points) for layer in asked} == {("int4", 32, False)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_best_lowers_the_error_on_new_inputs(device, run, out):
    model, random = make_model(Spec("fused-moe", experts=4, hidden=128, inner=64)), np.random.default_rng(0)
    basis = random.standard_normal((24, 128)) / 5
    given, fresh = (
        {"x": (random.standard_normal((n, 64, 24)) @ basis + 0.2 * random.standard_normal((n, 64, 128))).astype("f4")}
        for n in (48, 8)
    )
    errors, options = [], {"calibration": [given], "layer_format": "*=int2", "target": "cpu", "device": device}
    for effort in ("default", "best"):
        assert onnx_qmoe.rewrite(model, out, effort=effort, force=True, **options).validation.verdict == "passed"
        errors.append(np.linalg.norm(run(out, fresh)["y"] - run(model, fresh)["y"]))
    assert errors[1] < 0.99 * errors[0]


@pytest.mark.gpu
@pytest.mark.parametrize("fits_whole", [True, False])
def test_with_a_gpu_best_lets_the_model_add_to_the_text(fits_whole, language_model, out, monkeypatch):
    def shorter(*arguments):
        text = tokenize_built_in(*arguments)
        return TokenizedText(text.start, text.ids[:3072])

    monkeypatch.setattr(data, "tokenize_built_in", shorter)
    monkeypatch.setattr(data, "_USUAL_LEAST_TOKENS", 1 << 20)
    monkeypatch.setattr(calibration, "most_tokens", lambda *_: 5120)
    monkeypatch.setattr(MemoryBudget, "holds_whole", lambda *_: fits_whole)
    report = onnx_qmoe.rewrite(language_model, out, effort="best", device="cuda", target="cuda")
    assert any("tokens of the built-in text and the model's own sequels" in note for note in report.notes), report.notes
    assert report.validation.verdict == "passed"
