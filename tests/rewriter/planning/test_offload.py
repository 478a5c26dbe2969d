"""A model for a GPU that is too small for it: the plan, the session options and the formats."""

import json
import re

import pytest
from genai_folder import read_config, write_config, write_folder
from helpers import cli

import onnx_qmoe
from onnx_qmoe.cli import chat
from onnx_qmoe.genai import hosting
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.planning.offload import PREFIX
from onnx_qmoe.targets import PROVIDERS

FUSED = "qwen3moe-mobius_cuda-fp16"  # 2 layers of 16 experts, with H=128 and I=64
EXPERT = 3 * 128 * 64 * 9 // 16  # bytes


@pytest.fixture
def folder(export, tmp_path):
    return write_folder(export(FUSED), tmp_path / "in")


def rewrite(folder, **options):
    output = folder.with_name("out")
    report = onnx_qmoe.rewrite(folder, output, **{"target": "cuda", "no_validate": True, "force": True} | options)
    return report, read_config(output)


def offload_options(config):
    options = config["model"]["decoder"]["session_options"]
    return {key.removeprefix(PREFIX): value for key, value in options.items() if key.startswith(PREFIX)}


def test_a_cuda_folder_takes_what_the_card_has_and_keeps_room_for_its_cache(folder):
    report, config = rewrite(folder)
    plan, options = report.offload, offload_options(config)
    assert (options["mode"], options["device_expert_bytes"]) == ("auto", "auto")
    assert int(options["reserve_device_bytes"]) > plan.cache_bytes > 0
    assert (plan.movable_bytes, plan.resident_layers) == (2 * 16 * EXPERT, 0)
    assert plan.whole_gpu_bytes - plan.least_gpu_bytes == 2 * (16 - 6) * EXPERT
    assert "max_length" not in config["search"]


def test_other_targets_and_formats_get_no_options(folder):
    report, config = rewrite(folder, target="cpu")
    assert report.offload is None and not offload_options(config)
    report, config = rewrite(folder, format="int8")
    assert (report.offload.resident_layers, report.offload.movable_bytes) == (2, 0) and not offload_options(config)
    with pytest.raises(onnx_qmoe.UsageError, match="plans for --target cuda"):
        rewrite(folder, target="cpu", gpu_memory="8GiB")


def test_a_card_gets_the_experts_that_fit_beside_the_context(folder):
    least = rewrite(folder, context=60)[0].offload.least_gpu_bytes
    report, config = rewrite(folder, context=60, gpu_memory=least + 4 * EXPERT)
    assert int(offload_options(config)["device_expert_bytes"]) == report.offload.experts_on_gpu_bytes == 16 * EXPERT
    assert config["search"]["max_length"] == 60
    assert rewrite(folder, context=30)[0].offload.cache_bytes * 2 == report.offload.cache_bytes
    assert onnx_qmoe.inspect(folder, context=60, gpu_memory=least + 4 * EXPERT).offload == report.offload


def test_a_card_that_is_too_small_is_refused_at_once_with_the_least_that_works(folder):
    phases = []
    with pytest.raises(onnx_qmoe.UsageError, match="the least that works") as refusal:
        rewrite(folder, gpu_memory="1GB", progress=lambda event: phases.append(event.phase))
    assert "quantizing" not in phases and not folder.with_name("out").exists()
    least = int(re.search(r"(\d+)MiB", str(refusal.value))[1])
    assert rewrite(folder, gpu_memory=f"{least}MiB")[0].ok
    with pytest.raises(onnx_qmoe.UsageError, match="the least that works"):
        rewrite(folder, gpu_memory=f"{least - 1}MiB")


def test_a_context_past_the_models_is_refused(folder):
    with pytest.raises(onnx_qmoe.UsageError, match="takes at most"):
        rewrite(folder, context=10**7)


def test_the_users_own_options_stay_unless_a_card_is_named(folder):
    config = read_config(folder)
    config["model"]["decoder"]["session_options"][PREFIX + "mode"] = "disabled"
    write_config(folder, config)
    assert offload_options(rewrite(folder)[1]) == {"mode": "disabled"}
    assert offload_options(rewrite(folder, gpu_memory="8GiB")[1])["mode"] == "auto"


def test_a_budget_buys_no_format_that_cannot_move_unless_the_card_holds_it(folder):
    def resident(**options):
        return rewrite(folder, max_size="10MB", **options)[0].offload.resident_layers

    least = rewrite(folder)[0].offload.least_gpu_bytes
    assert (resident(gpu_memory=least), resident(gpu_memory="80GB"), resident()) == (0, 2, 2)


def test_a_bare_model_gets_its_options_in_the_summary_and_the_report(export, out):
    result = cli(
        "rewrite", export(FUSED), "-o", out, "--target", "cuda", "--no-validate", "--report", out.with_name("r.json")
    )
    options = json.loads(out.with_name("r.json").read_text())["offload"]["session_options"]
    assert len(options) == 5 and all(f"{key}={value}" in result.stdout for key, value in options.items())


def test_chat_plans_again_only_for_another_card_or_context(folder):
    plan = rewrite(folder, context=60)[0].offload
    config, cuda = GenaiConfig(folder.with_name("out")), PROVIDERS["cuda"]
    assert chat._plan(config, cuda, None, None) == (60, {PREFIX + "cpu_threads": str(hosting.expert_threads())})
    assert chat._plan(config, cuda, None, plan.least_gpu_bytes)[1][PREFIX + "device_expert_bytes"] == str(12 * EXPERT)
    length, options = chat._plan(config, cuda, 30, None)
    assert length == 30
    assert int(options[PREFIX + "reserve_device_bytes"]) < int(plan.session_options[PREFIX + "reserve_device_bytes"])


@pytest.mark.parametrize("cores, threads, expected", [(16, 16, 14), (8, 16, 8), (None, 4, 2), (2, 2, 1)])
def test_chat_leaves_two_threads_for_those_that_wait(monkeypatch, cores, threads, expected):
    monkeypatch.setattr(hosting.psutil, "cpu_count", lambda logical: cores)
    monkeypatch.setattr(hosting, "usable_threads", lambda: threads)
    assert hosting.expert_threads() == expected


@pytest.mark.parametrize("cores, threads, expected", [(8, 8, 8), (8, 16, 8), (1, 2, 2), (None, 4, 4), (64, 1, 1)])
def test_on_the_cpu_chat_takes_every_core_unless_the_folder_says(folder, monkeypatch, cores, threads, expected):
    monkeypatch.setattr(hosting.psutil, "cpu_count", lambda logical: cores)
    monkeypatch.setattr(hosting, "thread_count", lambda: threads)
    config = GenaiConfig(folder)
    config.decoder["session_options"] = {}
    assert chat._plan(config, PROVIDERS["cpu"], None, None)[1] == {"intra_op_num_threads": expected}
    config.decoder["session_options"]["intra_op_num_threads"] = 3
    assert chat._plan(config, PROVIDERS["cpu"], None, None)[1] == {}
