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
from olive.model import CompositeModelHandler, HfModelHandler, ONNXModelHandler
from olive.model.utils import resolve_onnx_path
from olive.passes import Pass
from olive.passes.pass_config import BasePassConfig, PassConfigParam

import onnx_qmoe
from onnx_qmoe.checks.smoke import try_folder
from onnx_qmoe.checks.verdict import Verdict
from onnx_qmoe.execution.memory import Memory, Resources
from onnx_qmoe.execution.runtime import Runtime
from onnx_qmoe.genai.companions import companions, copy_new, rename_decoder
from onnx_qmoe.genai.config import NAME as GENAI_CONFIG
from onnx_qmoe.genai.folder import GenaiFolder
from onnx_qmoe.io.folders import SideFiles, models_in
from onnx_qmoe.io.load import load
from onnx_qmoe.io.output_guards import ReportGuard
from onnx_qmoe.io.scratch import scratch_folder
from onnx_qmoe.options import OPTIONS, TYPES
from onnx_qmoe.planning.effort import FAST
from onnx_qmoe.planning.settings import size_option
from onnx_qmoe.quantization.device import choose_device
from onnx_qmoe.report import summary
from onnx_qmoe.targets import PROVIDERS, TARGETS
from onnx_qmoe.text import printable

logger = logging.getLogger("olive.onnx_qmoe")  # under Olive's own, so that its log level applies

_TARGETS = {key: each.name for each in reversed(PROVIDERS.values()) for key in (each.runtime_name, each.accelerator)}
_NAMES = [name for name in OPTIONS if name != "force"]  # Olive owns the output's place
_PATHS = ("calibration", "checkpoint", "inputs", "report")
_FILES = "additional_files"  # the attribute whose files Olive carries from pass to pass
_FINAL_NAME = "model.onnx"  # Olive renames its last model to this, and genai_config.json must agree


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
            "format": PassConfigParam(type_=TYPES["format"] | None, description=OPTIONS["format"].help),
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
        try:
            if isinstance(model, CompositeModelHandler):
                return self._rewrite_parts(model, config, output_model_path)
            if isinstance(model, HfModelHandler):
                return self._convert(model, config, output_model_path)
            return self._rewrite(model, config, output_model_path)
        except onnx_qmoe.QMoEError as error:  # Olive only logs other types, and then ends with status 0
            remedies = [layer.remedy for layer in error.report.layers if layer.remedy] if error.report else []
            raise ValueError(". Remedy: ".join([str(error), *remedies[:1]])) from error

    def _options(self, config: BasePassConfig) -> Any:
        if config.report:  # unlike the output, it is the user's
            ReportGuard(Path(config.report), force=False)
        options = {name: getattr(config, name) for name in _NAMES}
        if config.effort == FAST.name:  # a config that names neither has always meant int4, for a quantized source too
            options["format"] = config.format or OPTIONS["format"].default
        return options | {"target": self._target(config.target), "force": True}

    def _convert(self, model: Any, config: BasePassConfig, output_model_path: str) -> Any:
        if model.adapter_path or config.data_config or config.validation_data_config:
            raise onnx_qmoe.UsageError(
                "with a Hugging Face model, OnnxQMoERewrite takes no adapter and no data config; merge the adapter "
                "first, and give calibration a file"
            )
        if (model.get_load_kwargs().get("revision") or "main") != "main":
            raise onnx_qmoe.UsageError("OnnxQMoERewrite takes a model's main branch; download any other to a folder")
        folder = Path(output_model_path).with_suffix("")
        _log(onnx_qmoe.convert(model.model_name_or_path, folder, **self._options(config)))
        entries = [path for path in sorted(folder.iterdir()) if not path.match("*.onnx*")]
        files = [str(path) for path in entries if not any(path.glob("*.onnx"))]
        parts = {
            path.parent.name: ONNXModelHandler(str(path.parent), onnx_file_name=path.name) for path in models_in(folder)
        }
        if len(parts) == 1:
            return ONNXModelHandler(str(folder), onnx_file_name=_FINAL_NAME, model_attributes={_FILES: files})
        attributes = {_FILES: files, "no_flatten": True}
        for part in parts.values():
            part.model_attributes = {_FILES: []}
        return CompositeModelHandler(list(parts.values()), list(parts), model_path=folder, model_attributes=attributes)

    def _rewrite_parts(self, model: Any, config: BasePassConfig, output_model_path: str) -> Any:
        folder, parts = Path(output_model_path).with_suffix(""), dict(model.get_model_components())
        has_experts = {name: bool(onnx_qmoe.inspect(part.model_path).layers) for name, part in parts.items()}
        if not any(has_experts.values()):
            raise onnx_qmoe.RefusedError("no MoE layer found in any part of the composite model")
        results = [
            self.run(part, str(folder / name)) if has_experts[name] else self._copied(part, folder / name)
            for name, part in parts.items()
        ]
        if folder / GENAI_CONFIG in copy_new(_listed_files(model), folder):
            report = onnx_qmoe.Report("rewrite", options={"target": self._target(config.target)})
            _finish(folder, None, report, config)
            _log_remarks(report)
        return CompositeModelHandler(results, list(parts), model_path=folder)

    def _copied(self, model: Any, folder: Path) -> Any:
        path = Path(model.model_path)
        SideFiles(path.parent, [path.parent / name for name in load(path).names]).copy_to(folder)
        copied = ONNXModelHandler(str(folder), onnx_file_name=path.name, model_attributes=model.model_attributes)
        Pass._carry_forward_additional_files(model, copied)
        return copied

    def _rewrite(self, model: Any, config: BasePassConfig, output_model_path: str) -> Any:
        if not isinstance(model, ONNXModelHandler):
            raise onnx_qmoe.UsageError(
                "OnnxQMoERewrite takes an ONNX or a Hugging Face model; put a conversion pass before it"
            )
        options, source = self._options(config), Path(model.model_path)
        if config.data_config:
            options["calibration"] = _batches(config.data_config, model)
        if config.validation_data_config:
            options["inputs"] = next(_batches(config.validation_data_config, model), {})
        private = [Path(getattr(config, name)) for name in _PATHS if getattr(config, name)]
        side_files = companions(source, private) | _listed_files(model)
        has_config = Path(GENAI_CONFIG) in side_files
        output = Path(resolve_onnx_path(output_model_path, _FINAL_NAME if has_config else source.name))
        report = onnx_qmoe.rewrite(source, output, **options)
        for name in (model.external_initializers_file_name, model.constant_inputs_file_name):
            if name:
                shutil.copyfile(source.with_name(name), output.with_name(name))
        copies = copy_new(side_files, output.parent)
        if output.with_name(GENAI_CONFIG) in copies:
            rename_decoder(output.parent, output.name)
            _finish(output.parent, source.parent, report, config)
        _log(report)
        attributes = dict(model.model_attributes or {})
        if copies:  # Olive carries a subfolder whole
            attributes[_FILES] = sorted(
                {str(output.with_name(each.relative_to(output.parent).parts[0])) for each in copies}
            )
        return ONNXModelHandler(
            str(output.parent),
            onnx_file_name=output.name,
            inference_settings=model.inference_settings,
            model_attributes=attributes,
            external_initializers_file_name=model.external_initializers_file_name,
            constant_inputs_file_name=model.constant_inputs_file_name,
        )


def _listed_files(model: Any) -> dict[Path, Path]:
    """By their names, under which Olive lays them side by side. The first of a name counts."""
    files = [Path(file) for file in (model.model_attributes or {}).get(_FILES) or ()]
    return {Path(file.name): file for file in reversed(files) if file.is_file()}


def _finish(folder: Path, source: Path | None, report: onnx_qmoe.Report, config: BasePassConfig) -> None:
    """As `rewrite` does for a folder, but with no card: later passes would outdate it."""
    with scratch_folder() as scratch, Runtime() as runtime:
        served = GenaiFolder(folder, TARGETS[report.options["target"]], report, scratch)
        served.fix(report.options.get("context"), report.options.get("gpu_memory"))
        if report.validation is not None:
            memory = Memory(size_option("max_memory", config.max_memory), [], uses_cupy=False)
            resources = Resources(runtime, choose_device("cpu"), memory, scratch, None)
            try_folder(served, report.validation, source, resources)
            Verdict(report.validation)


def _log(report: onnx_qmoe.Report) -> None:
    logger.info("validation: %s", summary.verdict(report))
    _log_remarks(report)


def _log_remarks(report: onnx_qmoe.Report) -> None:
    for name, text in summary.facts(report):
        logger.info("%s: %s", name, printable(text))
    caveats = summary.caveats(report.validation) if report.validation else []
    for line in (*summary.refusals(report), *caveats, *summary.notes(report)):
        logger.warning("%s", printable(line))


def _batches(data_config: Any, model: Any) -> Iterator[dict[str, Any]]:
    for batch in validate_config(data_config, DataConfig).to_data_container().create_dataloader():
        is_labelled = isinstance(batch, (tuple, list)) and len(batch) == 2
        data = batch[0] if is_labelled else batch
        yield format_data(dict(data) if hasattr(data, "keys") else data, model.io_config)
