"""The rewrite as an Olive pass. Its options are the command line's."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from olive.common.config_utils import validate_config
from olive.common.utils import format_data
from olive.data.config import DataConfig
from olive.hardware.accelerator import AcceleratorSpec
from olive.model import CompositeModelHandler, ONNXModelHandler
from olive.model.utils import resolve_onnx_path
from olive.passes import Pass
from olive.passes.pass_config import BasePassConfig, PassConfigParam

import onnx_qmoe
from onnx_qmoe.files.claims import ReportClaim
from onnx_qmoe.files.folders import SideFiles
from onnx_qmoe.files.load import load
from onnx_qmoe.options import OPTIONS, TYPES
from onnx_qmoe.report import summary
from onnx_qmoe.targets import PROVIDERS

logger = logging.getLogger("olive.onnx_qmoe")  # under Olive's own, so that its log level applies

_TARGETS = {key: each.name for each in reversed(PROVIDERS.values()) for key in (each.runtime_name, each.accelerator)}
_NAMES = [name for name in OPTIONS if name != "force"]  # Olive owns the output's place
_PATHS = ("calibration", "checkpoint", "inputs", "report")


class OnnxQMoERewrite(Pass):  # type: ignore[misc]
    """Rewrite float mixture-of-experts layers into ONNX Runtime's QMoE operator."""

    _accepts_composite_model = True

    @classmethod
    def _default_config(cls, accelerator_spec: AcceleratorSpec) -> dict[str, PassConfigParam]:
        options = {
            name: PassConfigParam(
                type_=str if name in _PATHS else TYPES[name],
                default_value=[] if OPTIONS[name].repeats else OPTIONS[name].default,
                description=OPTIONS[name].help,
            )
            for name in _NAMES
        }
        return options | {
            "data_config": PassConfigParam(type_=DataConfig | dict, description="Calibration data."),
            "validation_data_config": PassConfigParam(type_=DataConfig | dict, description="The validator's inputs."),
            "onnx_qmoe_version": PassConfigParam(
                type_=str,
                default_value=onnx_qmoe.__version__,
                description="Keeps Olive's cache from outliving an upgrade.",
            ),
        }

    @staticmethod
    def is_accelerator_agnostic(accelerator_spec: AcceleratorSpec) -> bool:
        return False

    def _target(self, asked: str) -> str:
        if asked != "auto":
            return asked
        wanted = self.accelerator_spec.execution_provider or self.accelerator_spec.accelerator_type
        if (name := str(getattr(wanted, "value", wanted))) not in _TARGETS:
            raise onnx_qmoe.UsageError(f"no target is made for {name}; set the pass's target")
        return _TARGETS[name]

    def _run_for_config(self, model: Any, config: BasePassConfig, output_model_path: str) -> Any:
        rewrite = self._rewrite_parts if isinstance(model, CompositeModelHandler) else self._rewrite
        try:
            return rewrite(model, config, output_model_path)
        except onnx_qmoe.QMoEError as error:  # Olive only logs other types, and then ends with status 0
            raise ValueError(str(error)) from error

    def _rewrite_parts(self, model: Any, _: BasePassConfig, output_model_path: str) -> Any:
        folder, parts = Path(output_model_path).with_suffix(""), dict(model.get_model_components())
        has_experts = {name: bool(onnx_qmoe.inspect(part.model_path).layers) for name, part in parts.items()}
        if not any(has_experts.values()):
            raise onnx_qmoe.RefusedError("no MoE layer found in any part of the composite model")
        results = [
            self.run(part, str(folder / name)) if has_experts[name] else self._copied(part, folder / name)
            for name, part in parts.items()
        ]
        return CompositeModelHandler(results, list(parts), model_path=folder)

    def _copied(self, model: Any, folder: Path) -> Any:
        path = Path(model.model_path)
        SideFiles(path.parent, [path.parent / name for name in load(path).names]).copy_to(folder)
        copied = ONNXModelHandler(str(folder), onnx_file_name=path.name, model_attributes=model.model_attributes)
        Pass._carry_forward_additional_files(model, copied)
        return copied

    def _rewrite(self, model: Any, config: BasePassConfig, output_model_path: str) -> Any:
        if not isinstance(model, ONNXModelHandler):
            raise onnx_qmoe.UsageError("OnnxQMoERewrite takes an ONNX model; put a conversion pass before it")
        options: Any = {name: getattr(config, name) for name in _NAMES} | {
            "target": self._target(config.target),
            "force": True,
        }
        if config.report:  # unlike the output, it is the user's
            ReportClaim(Path(config.report), force=False)
        if config.data_config:
            options["calibration"] = _batches(config.data_config, model)
        if config.validation_data_config:
            options["inputs"] = next(_batches(config.validation_data_config, model), {})
        output = Path(resolve_onnx_path(output_model_path, Path(model.model_path).name))
        report = onnx_qmoe.rewrite(model.model_path, output, **options)
        caveats = summary.caveats(report.validation) if report.validation else []
        for name, text in [*summary.facts(report), ("validation", summary.verdict(report))]:
            logger.info("%s: %s", name, text)
        for line in (*summary.refusals(report), *caveats, *summary.notes(report)):
            logger.warning("%s", line)
        for name in (model.external_initializers_file_name, model.constant_inputs_file_name):
            if name:
                shutil.copyfile(Path(model.model_path).with_name(name), output.with_name(name))
        return ONNXModelHandler(
            str(output.parent),
            onnx_file_name=output.name,
            inference_settings=model.inference_settings,
            external_initializers_file_name=model.external_initializers_file_name,
            constant_inputs_file_name=model.constant_inputs_file_name,
        )


def _batches(data_config: Any, model: Any) -> Iterator[dict[str, Any]]:
    for batch in validate_config(data_config, DataConfig).to_data_container().create_dataloader():
        is_labelled = isinstance(batch, (tuple, list)) and len(batch) == 2
        data = batch[0] if is_labelled else batch
        yield format_data(dict(data) if hasattr(data, "keys") else data, model.io_config)
