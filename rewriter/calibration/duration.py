"""How long calibration will take, said before it starts. The rates are measured, and good to a factor of two."""

from __future__ import annotations

import functools
import time

import numpy as np
from threadpoolctl import threadpool_limits

from onnx_qmoe.calibration import data
from onnx_qmoe.calibration.sampling import PROMPTS_AT_ONCE
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.text import duration

# What is no matrix product counts as this many operations of one.
_OPERATIONS_A_WEIGHT, _OPERATIONS_A_TUNED_WEIGHT, _OPERATIONS_AN_ACTIVATION = 12_000, 2_000, 1_000
# With a GPU, the host sets the pace.
_SECONDS_A_MATRIX, _SECONDS_A_WEIGHT, _SECONDS_AN_ACTIVATION, _GPU_OPERATIONS_A_SECOND = 1.5e-3, 1e-9, 2e-9, 15e12
_SECONDS_A_VISIT, _SECONDS_A_GPU_VISIT = 2e-3, 1e-3  # of one sequence to one site
_SECONDS_A_STEP, _SECONDS_A_STREAMED_WEIGHT = 0.03, 1.4e-11  # of sampling


@functools.cache
def _operations_a_second() -> float:
    matrix, seconds = np.ones((1024, 1024), np.float32), []
    with threadpool_limits(thread_count(), "blas"):
        for _ in range(3):
            started = time.perf_counter()
            matrix @ matrix
            seconds.append(time.perf_counter() - started)
    return 2 * len(matrix) ** 3 / min(seconds)


def _products(site: Replacement, tokens: int, rounds: int) -> float:
    """Counts the operations of a site's result, its Hessians, their factors, the feedback and the tuning."""
    routed = tokens * site.site.k
    shapes = [projection.shape for projection in site.projections]
    by_token = sum(columns * (2 * rows + columns) for rows, columns in shapes)
    return routed * by_token + site.experts * sum(k * k * (k / 3 + n * (1 + 4 * rounds)) for n, k in shapes)


def expected_seconds(plan: Plan, tokens: int, device: Device) -> float:
    sites, rounds = [each for each in plan.replacements if not each.site.looks_up], plan.settings.effort.tuning_rounds
    forks = data.most_measured_sites(plan) // 2  # that the average site meets
    visits = len(sites) * (forks + tokens / data.SEQUENCE_LENGTH)
    tokens += forks * data.PROBE_LENGTH
    products, weights = sum(_products(each, tokens, rounds) for each in sites), sum(each.weight_count for each in sites)
    activations = tokens * sum(each.site.columns + min(each.width, each.site.columns) for each in sites)
    if device.gpu is None:
        others = weights * (_OPERATIONS_A_WEIGHT + rounds * _OPERATIONS_A_TUNED_WEIGHT)
        others += activations * _OPERATIONS_AN_ACTIVATION
        return visits * _SECONDS_A_VISIT + (products + others) / _operations_a_second()
    matrices = sum(each.experts * len(each.projections) for each in sites)
    on_the_host = visits * _SECONDS_A_GPU_VISIT + matrices * _SECONDS_A_MATRIX + activations * _SECONDS_AN_ACTIVATION
    return on_the_host + weights * _SECONDS_A_WEIGHT + products / _GPU_OPERATIONS_A_SECOND


def _sampling_seconds(plan: Plan, tokens: int) -> float:
    """A large model's experts cross the bus in every step."""
    weights = sum(each.weight_count for each in plan.layers)
    return tokens / PROMPTS_AT_ONCE * (_SECONDS_A_STEP + weights * _SECONDS_A_STREAMED_WEIGHT)


def announcement(plan: Plan, tokens: int, sequels: int, device: Device) -> str:
    """`sequels` counts those of the tokens that the model has yet to write."""
    seconds = expected_seconds(plan, tokens, device) + _sampling_seconds(plan, sequels)
    text = f"calibrating on {tokens:,} tokens takes about {duration(max(1, seconds))}"
    if plan.settings.calibration_is_implied:
        return f"{text} on this machine; --effort fast skips it"
    return f"{text} on this machine"
