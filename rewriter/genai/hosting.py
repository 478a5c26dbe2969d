"""How `chat` runs a folder that may offload: the settings that depend on the machine, and so are not in the folder."""

from __future__ import annotations

import psutil

from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.tuning import configured_options, use_in
from onnx_qmoe.machine import usable_threads
from onnx_qmoe.planning.offload import PREFIX, plan_offload
from onnx_qmoe.targets.target import Target

_SPINNING_THREADS = 2  # which wait on the GPU and for work, beside those that run experts


def expert_threads() -> int:
    """ONNX Runtime would take every core. Without hyperthreads, its waiting threads then hold up the others."""
    threads = usable_threads()
    return max(1, min(psutil.cpu_count(logical=False) or threads, threads - _SPINNING_THREADS))


def offload_options(config: GenaiConfig, target: Target, context: int | None, card: int | None) -> dict[str, str]:
    """Returns the session options to add. The folder's own plan stays, unless there is another context or card."""
    own, options = configured_options(config.folder, target.providers[0]), dict[str, str]()
    if context is not None or card is not None or f"{PREFIX}mode" not in own:
        options |= plan_offload(config.models["decoder"].model, target, use_in(config, context, card)).session_options
    if (own | options).get(f"{PREFIX}mode", "disabled") != "disabled":
        options[f"{PREFIX}cpu_threads"] = own.get(f"{PREFIX}cpu_threads", str(expert_threads()))
    return options
