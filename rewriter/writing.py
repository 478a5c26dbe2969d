"""The steps that every new model goes through, whether it is quantized or repacked: write, validate, judge."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from onnx_qmoe.checks.validation.validator import Original, Validator
from onnx_qmoe.checks.verdict import Verdict
from onnx_qmoe.execution.memory import Resources
from onnx_qmoe.io.load import load
from onnx_qmoe.io.metadata import record
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.planning.limits import shard_note
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.writer import write_model
from onnx_qmoe.report.records import Report, Validation


class ModelFile(NamedTuple):
    """Where and how one model is written."""

    path: Path
    max_shard_size: int | None
    folder_record: Mapping[str, str | None] | None = None


class Draft(NamedTuple):
    """A model that is ready to be written. It is made by quantizing or by repacking."""

    replacements: Sequence[Replacement]
    splice: Callable[[Device], Splice]
    options: Mapping[str, Any]  # for its metadata
    original: Original | None  # None if the user has turned validation off
    spent: Path | None = None  # a folder that can go once the model is written


class TooNarrow(NamedTuple):
    """A file that must not be used."""

    too_narrow: set[int]  # the layers whose scales or biases do not fit float16


class Written(NamedTuple):
    model: ir.Model
    nbytes: int
    validation: Validation | None
    too_narrow: set[int]  # the layers whose activations do not fit float16


def write_and_validate(draft: Draft, file: ModelFile, resources: Resources) -> Written | TooNarrow:
    """Writes a draft and validates the file, unless its scales or biases turn out not to fit float16."""
    host_bytes = resources.memory.budget().host
    with contextlib.ExitStack() as stack:
        background, validator = stack.enter_context(ThreadPoolExecutor(1)), None
        if draft.original is not None:
            validator = stack.enter_context(Validator(draft.original, resources))
            host_bytes -= validator.begin(draft.replacements)
        device = dataclasses.replace(resources.device, memory_budget=host_bytes)
        splice = draft.splice(device)
        record(splice.model, draft.options, file.folder_record)
        nbytes = write_model(splice.model, splice.jobs, file.path, device, resources.progress, file.max_shard_size)
        if draft.spent is not None:  # it takes a second for every few gigabytes
            background.submit(shutil.rmtree, draft.spent, ignore_errors=True)
        too_narrow = splice.beyond_float16()
        if too_narrow:
            return TooNarrow(too_narrow)
        if validator is None:
            return Written(splice.model, nbytes, None, set())
        return Written(splice.model, nbytes, *validator.run(load(file.path)))


def judge(written: Written, draft: Draft, file: ModelFile, report: Report) -> Verdict:
    """Reports a written model, and raises if its validation failed."""
    report.bytes_after, report.validation = written.nbytes, written.validation
    if file.max_shard_size:
        report.notes.append(shard_note(file.path))
    return Verdict(written.validation, is_waived=draft.original is None)
