"""How `chat` runs a folder: the settings that depend on the machine, and so are not in it."""

from __future__ import annotations

import psutil

from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.tuning import configured_options, use_in
from onnx_qmoe.machine import thread_count, usable_threads
from onnx_qmoe.planning.offload import PREFIX, plan_offload
from onnx_qmoe.targets.target import Target

_SPINNING_THREADS = 2  # which wait on the GPU and for work, beside those that run experts
_FEW_THREADS = 2  # a single core decodes faster on both of its threads
_THREADS = "intra_op_num_threads"


def expert_threads() -> int:
    """ONNX Runtime would take every core. Without hyperthreads, its waiting threads then hold up the others."""
    threads = usable_threads()
    return max(1, min(psutil.cpu_count(logical=False) or threads, threads - _SPINNING_THREADS))


def decoder_threads() -> int:
    """onnxruntime-genai would take every second thread, and so leave half of the cores idle where each has one."""
    threads = thread_count()
    return min(threads, max(psutil.cpu_count(logical=False) or threads, _FEW_THREADS))


def cpu_options(config: GenaiConfig) -> dict[str, int]:
    """Returns the session options to add for a decoder on the CPU. The folder's own stay."""
    if _THREADS in config.decoder.get("session_options", {}):
        return {}
    return {_THREADS: decoder_threads()}


def offload_options(config: GenaiConfig, target: Target, context: int | None, card: int | None) -> dict[str, str]:
    """Returns the session options to add. The folder's own plan stays, unless there is another context or card."""
    own, options = configured_options(config.folder, target.providers[0]), dict[str, str]()
    if context is not None or card is not None or f"{PREFIX}mode" not in own:
        options |= plan_offload(config.models["decoder"].model, target, use_in(config, context, card)).session_options
    if (own | options).get(f"{PREFIX}mode", "disabled") != "disabled":
        options[f"{PREFIX}cpu_threads"] = own.get(f"{PREFIX}cpu_threads", str(expert_threads()))
    return options
