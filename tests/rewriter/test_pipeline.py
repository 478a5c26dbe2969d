"""Nothing is published without a verdict, and no step changes the plan that it was given."""

import pytest
from helpers import inputs_for
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe.calibration.calibration import Calibration
from onnx_qmoe.checks.verdict import Verdict
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.report.records import Failure, Validation


def test_a_verdict_takes_a_validation_that_passed_or_was_waived():
    assert Verdict(Validation()).validation.failures == [] and Verdict(None, is_waived=True).validation is None
    with pytest.raises(onnx_qmoe.ValidationError, match="did not run"):
        Verdict(None)
    with pytest.raises(onnx_qmoe.ValidationError, match="it is wrong"):
        Verdict(Validation(failures=[Failure("model", "it is wrong")]), is_waived=True)


@pytest.mark.parametrize("no_validate", [False, True])
def test_scales_that_fit_no_type_are_refused(no_validate, out, monkeypatch):
    monkeypatch.setattr(Splice, "beyond_float16", lambda _: {0})
    with pytest.raises(onnx_qmoe.RefusedError, match="nor the wider type"):
        onnx_qmoe.rewrite(make_model(), out, target="cpu", no_validate=no_validate)
    assert not out.parent.exists()


def test_calibration_gives_a_new_plan(out, monkeypatch):
    spec, run, formats = Spec("fused-moe", experts=8, hidden=128), Calibration.run, []

    def watched(calibration, plan, resources):
        before = [each.precision for each in plan.replacements]
        result = run(calibration, plan, resources)
        formats.extend([before, *([each.precision for each in its.replacements] for its in (plan, result.plan))])
        return result

    monkeypatch.setattr(Calibration, "run", watched)
    feeds = [inputs_for(spec, (12, 16))]
    onnx_qmoe.rewrite(make_model(spec), out, target="cpu", calibration=feeds, max_size="1GB", no_validate=True)
    assert formats[0] == formats[1] != formats[2]


def test_a_model_that_moves_to_a_wider_target_is_measured_for_it(out):
    report = onnx_qmoe.rewrite(make_model(Spec(gains=(3e4, 3e4))), out)
    assert report.options["target"] in ("cpu", "cuda") and report.layers[0].dtype != "float16"
    assert (b"accuracy_level" in out.read_bytes()) == (report.options["target"] == "cpu")
