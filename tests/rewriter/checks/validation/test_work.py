"""The validator does no needless work, and leaves no core idle that it could use."""

import threading

import numpy as np
import pytest
from synthetic import Spec, make_model

import onnx_qmoe
from onnx_qmoe import writing
from onnx_qmoe.checks.validation import sites, validator
from onnx_qmoe.cupy_kernels.cpu.decoder import NumpyDecoder
from onnx_qmoe.execution import comparison
from onnx_qmoe.quantization import device

ON_THE_CPU = {"target": "cpu", "device": "cpu", "method": "rtn"}
PATIENCE = 30  # seconds, after which a thread that waits for another gives up


@pytest.fixture
def spy(monkeypatch):
    """Makes `first` see the arguments of each call of a function."""

    def install(owner, name, first):
        real = getattr(owner, name)

        def wrapper(*arguments):
            first(*arguments)
            return real(*arguments)

        monkeypatch.setattr(owner, name, wrapper)

    return install


def test_a_comparison_computes_only_what_is_asked_of_it(spy):
    calls, logits = [], np.random.default_rng(0).standard_normal((2, 4, 100))
    spy(comparison, "capped_norms", lambda *_: calls.append("norms"))
    spy(comparison, "kl_divergence", lambda *_: calls.append("kl"))
    assert comparison.Comparison([tuple(logits)], are_logits=True).errors.all() and calls == ["norms"]
    assert comparison.Comparison([tuple(logits)], are_logits=True).check("run", "logits").kl
    assert calls == ["norms", "kl"]


@pytest.mark.parametrize(("limit", "overlaps"), [("4GiB", True), ("500MiB", False)])
def test_the_original_runs_during_writing_if_memory_holds_both(limit, overlaps, out, spy):
    threads, budgets = [], []

    def note(samples, watched, provider, executor, advance):
        threads.append(threading.current_thread())
        budgets.append(executor.budget.host)

    spy(validator, "run_original", note)
    spy(writing, "write_model", lambda model, jobs, path, on, *_: budgets.append(on.memory_budget))
    assert onnx_qmoe.rewrite(make_model(), out, max_memory=limit, **ON_THE_CPU).validation.verdict == "passed"
    assert [thread is not threading.current_thread() for thread in threads] == [overlaps]
    assert sum(budgets) < 4 << 30


def test_two_sites_are_judged_at_once(out, spy, monkeypatch):
    monkeypatch.setattr(device, "thread_count", lambda: 2)
    both = threading.Barrier(2, timeout=PATIENCE)
    spy(sites, "check_weights", lambda *_: both.wait())
    report = onnx_qmoe.rewrite(make_model(Spec(layers=2)), out, max_memory="2GiB", **ON_THE_CPU)
    assert report.validation.verdict == "passed"


def test_large_experts_are_not_padded_to_the_tokens_of_others(out, spy):
    groups = []
    spy(NumpyDecoder, "compare", lambda self, originals, *_: groups.append(len(originals)))
    onnx_qmoe.rewrite(make_model(Spec("fused-moe", hidden=256, inner=512)), out, **ON_THE_CPU)
    assert groups == [1] * 8
