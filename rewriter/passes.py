"""The rewrite as an onnx-ir pass, for models in memory."""

from __future__ import annotations

import logging
from typing import Unpack

import onnx_ir as ir

from onnx_qmoe.blueprint import draw_up
from onnx_qmoe.command import Command
from onnx_qmoe.errors import UsageError
from onnx_qmoe.files.load import adopt
from onnx_qmoe.machine import choose_device
from onnx_qmoe.options import Options
from onnx_qmoe.report import Report
from onnx_qmoe.settings import settle
from onnx_qmoe.splice import Splice, record

logger = logging.getLogger(__name__)


class QMoEPass(ir.passes.InPlacePass):
    """Replaces a model's MoE layers with QMoE nodes whose weights are quantized when they are first read.

    Every match is proved, but the models are not run: save the result and call `validate`. A model with no
    float MoE layer is left alone; a refused layer raises RefusedError unless `allow_partial` is set.
    `report` describes the last call.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__()
        if running := [name for name in ("calibration", "max_size", "inputs") if options.get(name) is not None]:
            raise UsageError(f"QMoEPass does not run the model, so it has no '{running[0]}'; use onnx_qmoe.rewrite")
        self._settings = settle(options, ("plan", "run"))
        self.report: Report | None = None

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        with Command("rewrite", model, None, None) as command:
            self.report = report = command.report
            blueprint = draw_up(adopt(model), self._settings, command.prover)
            if all(entry.excluded for entry in blueprint.survey.entries):
                blueprint.describe_in(report)
                logger.warning("%s", blueprint.refusal())
                return ir.passes.PassResult(model, modified=False)
            blueprint.require_go_ahead(report)
            device = choose_device(self._settings.device)
            report.device, report.bytes_after = device.description, blueprint.output_bytes()
            Splice(model, device, blueprint.survey.memos).apply(blueprint.plans, blueprint.dense)
            record(model, report.options)
        return ir.passes.PassResult(model, modified=True)
