"""The rewrite as an onnx-ir pass, for models in memory."""

from __future__ import annotations

import logging
from typing import Unpack

import numpy as np
import onnx_ir as ir

from onnx_qmoe.calibration.command import Calibration
from onnx_qmoe.command import Command
from onnx_qmoe.editing.copying import take_over
from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.memory import Memory
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.io.metadata import record
from onnx_qmoe.io.scratch import scratch_folder
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.options import Options
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.settings import resolve_options
from onnx_qmoe.quantization.device import Device, choose_device
from onnx_qmoe.report.records import Report

logger = logging.getLogger(__name__)

_NEED_A_RUN = ("calibration", "text_column", "checkpoint", "max_size", "inputs")
_SAMPLED_ROWS = 16
_SAFE_SCALES = 2.0**-17, 2.0**6  # in float16, with room for outliers


def _needs_float32_scales(layer: Replacement) -> bool:
    """By a sample. The graph is fixed before the weights are read, so there is no second try as in `rewrite`."""
    for _, linears, _, scheme in layer.projections:
        if scheme.scale_type == layer.dtype.numpy():
            continue
        sample = read_weight(linears[0][-1].matrix.taken(0, slice(_SAMPLED_ROWS)))
        if not _SAFE_SCALES[0] < np.abs(sample).max() / scheme.middle_code < _SAFE_SCALES[1]:
            return True
    return False


def _screen(plan: Plan, device: Device, command: Command) -> None:
    """Finds the sites that bear int8 activations. It takes the float model, so no weight is quantized yet."""
    memory = Memory(None, [plan.loaded], device.gpu is not None)
    with scratch_folder() as scratch:
        calibration = Calibration(plan.settings, [plan], {}, device, command.runtime)
        command.report.notes += calibration.screen(plan, memory, scratch, None)


class QMoEPass(ir.passes.InPlacePass):
    """Replaces a model's MoE layers with QMoE nodes whose weights are quantized when they are first read.

    Every match is proved, but nothing is validated: save the result and call `validate`. A model with no
    float MoE layer is left alone; a refused layer raises RefusedError unless `allow_partial` is set.
    `report` describes the last call.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__()
        if running := [name for name in _NEED_A_RUN if options.get(name) is not None]:
            raise UsageError(f"QMoEPass has no '{running[0]}'; use onnx_qmoe.rewrite")
        if options.get("max_memory") is not None:
            raise UsageError("QMoEPass leaves saving to its caller, so it has no 'max_memory'; use onnx_qmoe.rewrite")
        self._settings = resolve_options(options, ("plan", "run"))
        self.report: Report | None = None

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        with Command("rewrite", model, None, None) as command:
            self.report = report = command.report
            [loaded], settings = command.load_for(self._settings, [model])
            plan = command.plan(loaded, settings)
            if all(layer.excluded for layer in plan.analysis.layers):
                plan.describe_in(report)
                logger.warning("%s", plan.refusal())
                return ir.passes.PassResult(model, modified=False)
            if wide := {each.site.index for each in plan.layers if _needs_float32_scales(each)}:
                plan = Plan(loaded, plan.analysis, settings, wide)
            plan.require_go_ahead(report)
            device = choose_device(self._settings.device)
            if plan.may_round:
                _screen(plan, device, command)
            plan.describe_in(report)
            report.device, report.bytes_after = device.description, plan.output_bytes()
            splice = plan.spliced(device)
            plan.describe_output(splice.model, report)
            take_over(model, splice.model)
            record(model, report.options)
        return ir.passes.PassResult(model, modified=True)
