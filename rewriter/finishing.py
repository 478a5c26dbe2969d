"""What follows the models of an output: its options, a trial in onnxruntime-genai, and its card."""

from __future__ import annotations

import functools
from pathlib import Path

from onnx_qmoe.command import Command
from onnx_qmoe.execution.memory import Memory
from onnx_qmoe.genai.card import Origin, is_our_card
from onnx_qmoe.genai.folder import GenaiFolder
from onnx_qmoe.genai.tuning import advice
from onnx_qmoe.io.load import load
from onnx_qmoe.io.output_guards import Destination
from onnx_qmoe.io.staging import Stage
from onnx_qmoe.options import OPTIONS
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.targets import TARGETS


def finish(
    command: Command,
    settings: Settings,
    stage: Stage,
    source: Path | None,
    memory: Memory,
    origin: Origin | None,
    destination: Destination,
) -> None:
    """`origin` is given if the source is an export that we made, which holds nothing of the user's."""
    report = command.report
    target = TARGETS[report.options["target"]]
    if source is None:
        report.notes += advice(load(stage.result).model, target)
        return
    written = [stage.result / Path(part.output or "").relative_to(destination.path) for part in report.models]
    if origin is not None:
        for part, path in zip(report.models, written, strict=True):
            part.input = path.relative_to(stage.result).as_posix()  # the export will be gone
    folder = GenaiFolder(stage.result, target, report, stage.scratch)
    folder.fix(is_ours=origin is not None)
    if folder.config is None:
        report.notes += dict.fromkeys(line for path in written for line in advice(load(path).model, target))
        return
    folder.try_out(command.runtime, memory, None if origin else source, command.progress)
    defaults = {"format", "block_size", "zero_points"} - settings.asked  # naming one would change other choices
    options = {name: value for name, value in report.options.items() if name in OPTIONS.keys() - defaults}
    folder.write_card(origin, options, functools.partial(_is_the_users, command, stage, destination))
    report.bytes_after = sum(file.stat().st_size for file in stage.result.rglob("*") if file.is_file())


def _is_the_users(command: Command, stage: Stage, destination: Destination, name: str) -> bool:
    """Whether the output has such a file, and it is neither our card nor an earlier run's untouched copy."""
    path = destination.path / name
    if not (path.exists() or path.is_symlink()) or is_our_card(path):
        return False
    return path not in command.check(destination).stale(set(stage.files()) - {path})
