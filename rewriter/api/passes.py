"""The rewrite as an onnx-ir pass, for models in memory."""

from __future__ import annotations

import logging
from typing import Unpack

import onnx_ir as ir

from onnx_qmoe.calibration.calibration import Calibration
from onnx_qmoe.command import Command
from onnx_qmoe.editing.copying import take_over
from onnx_qmoe.errors import RefusedError, UsageError
from onnx_qmoe.execution.memory import Memory
from onnx_qmoe.io.metadata import record
from onnx_qmoe.io.scratch import scratch_folder
from onnx_qmoe.options import Options
from onnx_qmoe.pipeline import load_models, plan_models
from onnx_qmoe.planning.describing import describe_output, describe_plan
from onnx_qmoe.planning.fitting import foreseen
from onnx_qmoe.planning.planner import likely_too_narrow, widened
from onnx_qmoe.planning.settings import resolve_options
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.report.records import Report

logger = logging.getLogger(__name__)

_ONLY_FOR_REWRITE = ("calibration", "text_column", "checkpoint", "max_size", "inputs", "max_memory", "kv_cache")


class QMoEPass(ir.passes.InPlacePass):
    """Replaces a model's MoE layers with QMoE nodes whose weights are quantized when they are first read.

    Every match is proved, but nothing is validated: save the result and call `validate`. A model with no
    float MoE layer is left alone; a refused layer raises RefusedError unless `allow_partial` is set.
    `report` describes the last call.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__()
        for name in _ONLY_FOR_REWRITE:
            if options.get(name) is not None:
                raise UsageError(f"QMoEPass has no '{name}'; use onnx_qmoe.rewrite")
        self._settings = resolve_options(options, ("plan", "run"))
        if self._settings.effort.calibrates:
            raise UsageError("QMoEPass has only the effort 'fast'; use onnx_qmoe.rewrite")
        self.report: Report | None = None

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        with Command("rewrite", model, None, None) as command, scratch_folder() as scratch:
            self.report = report = command.report
            models, settings = load_models(command, self._settings, [model])
            [plan] = plan_models(command, settings, models)
            too_narrow = likely_too_narrow(plan)
            if too_narrow:
                plan = widened(plan, too_narrow)
            describe_plan(plan, report)
            refusal = plan.refusal()
            if all(layer.excluded for layer in plan.analysis.layers):
                logger.warning("%s", refusal)
                return ir.passes.PassResult(model, modified=False)
            if refusal:
                raise RefusedError(refusal)
            device = choose_device(settings.device)
            if plan.may_round:
                resources = command.resources(device, Memory(None, models, device.gpu is not None), scratch)
                screened = Calibration([plan], {}, device, command.runtime).screen(plan, resources)
                screened.describe_in(report)
                plan = screened.plan
            report.device, report.bytes_after = device.description, plan.output_bytes()
            splice = plan.spliced(device)
            describe_output(plan, splice.model, report)
            report.offload = foreseen(plan, 0, splice.model)
            take_over(model, splice.model)
            record(model, plan.settings.recorded())
        return ir.passes.PassResult(model, modified=True)
