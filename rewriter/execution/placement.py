"""Where a model runs: which providers work here, and what to try when one fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from importlib import metadata
from typing import Generic, TypeVar

import numpy as np
import onnx
from onnx import helper

from onnx_qmoe.execution.memory import TooLarge
from onnx_qmoe.execution.runtime import LoadFailure, Runtime, RuntimeFailure
from onnx_qmoe.targets.target import Provider

_BUILDS = (("onnxruntime", "onnxruntime-gpu"), ("onnxruntime-genai", "onnxruntime-genai-cuda"))

Attempt = TypeVar("Attempt")
Result = TypeVar("Result")


def why_unusable(runtime: Runtime, provider: Provider) -> str | None:
    """Tries a provider on a tiny model, since ONNX Runtime lists one as available even where it cannot run."""
    if not provider.needs_device:
        return None
    reason = provider.why_absent()
    if reason:
        return reason
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "trial", [x], [y])
    trial = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    try:
        runtime.open(trial.SerializeToString(), provider)
        runtime.run({"x": np.ones(1, np.float32)})
    except RuntimeFailure as failure:
        return clashing_runtimes() or f"its provider does not start ({failure}); {provider.installation}"
    return None


def clashing_runtimes() -> str | None:
    """Names two builds of one runtime that are both installed. They share their files, so one has lost its own."""
    installed = [name for pair in _BUILDS for name in pair if any(metadata.distributions(name=name))]
    clash = next((pair for pair in _BUILDS if set(pair) <= set(installed)), None)
    if clash is None:
        return None
    wanted = [for_gpu for plain, for_gpu in _BUILDS if plain in installed or for_gpu in installed]
    return (
        f"{' and '.join(clash)} are both installed and overwrite each other; run "
        f"`pip uninstall -y {' '.join(installed)} && pip install {' '.join(wanted)}`"
    )


def with_fallbacks(provider: Provider) -> list[Provider]:
    """Lists a provider and those that take over from it. Every machine has the last."""
    if provider.fallback is None:
        return [provider]
    return [provider, *with_fallbacks(provider.fallback)]


def usable_providers(runtime: Runtime, providers: Sequence[Provider]) -> tuple[list[Provider], list[str]]:
    """Returns those that run here, or else their fallback; and why the others do not."""
    obstacles = {provider: why_unusable(runtime, provider) for provider in providers}
    usable = [provider for provider, obstacle in obstacles.items() if obstacle is None]
    reasons = [f"nothing ran on {provider.label}: {obstacle}" for provider, obstacle in obstacles.items() if obstacle]
    return usable or with_fallbacks(providers[0])[-1:], reasons


@dataclasses.dataclass(frozen=True)
class Success(Generic[Attempt, Result]):
    provider: Provider
    attempt: Attempt
    result: Result
    failures: Sequence[RuntimeFailure]  # of what was tried before


def first_that_runs(
    providers: Sequence[Provider],
    attempts: Callable[[], Iterable[Attempt]],
    place: Callable[[Provider], Callable[[Attempt], Result]],
) -> Success[Attempt, Result]:
    """Tries each attempt on each provider, and raises the last failure if none runs.

    `place` prepares the model for a provider, and returns the function that runs one attempt there.
    """
    failures: list[RuntimeFailure] = []
    for provider in providers:
        run = place(provider)
        for attempt in attempts():
            try:
                return Success(provider, attempt, run(attempt), failures)
            except (LoadFailure, TooLarge) as failure:  # no other inputs would help
                failures.append(failure)
                break
            except RuntimeFailure as failure:
                failures.append(failure)
    raise failures[-1]
