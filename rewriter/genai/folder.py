"""The last steps for a folder: fix its config, and write its card."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnx_qmoe.genai import card
from onnx_qmoe.genai.config import NAME, GenaiConfig
from onnx_qmoe.genai.faults import faults_of
from onnx_qmoe.genai.model_types import fix_model_type
from onnx_qmoe.genai.package import Genai
from onnx_qmoe.genai.popularity import add_popularity
from onnx_qmoe.genai.resident import add_resident_graph, remove_resident_graph
from onnx_qmoe.genai.tokenizer import fix_tokenizer, missing_tokenizer
from onnx_qmoe.genai.tuning import Tuner, provider_warnings, use_in
from onnx_qmoe.planning.offload import plan_offload
from onnx_qmoe.report.records import Report
from onnx_qmoe.targets.target import Target
from onnx_qmoe.text import first_line


class GenaiFolder:
    """A written folder. `config` is None, and nothing is done, unless its genai_config.json names a decoder in it."""

    def __init__(self, folder: Path, target: Target, report: Report, scratch: Path) -> None:
        self.folder, self.target, self.report, self._scratch = folder, target, report, scratch
        self.config: GenaiConfig | None = None
        self._written: GenaiConfig | None = None  # whatever it names
        if (folder / NAME).is_file():
            try:
                self._written = GenaiConfig(folder)
            except ValueError as error:
                report.notes.append(f"{NAME} is left as it is, since it cannot be read: {first_line(error, 120)}")
        if self._written and self._written.file(self._written.decoder):
            self.config = self._written

    def fix(self, context: int | None, gpu_memory: int | None, is_ours: bool = False) -> None:
        """Mends the config and the tokenizer's settings. With `is_ours`, no setting is the user's."""
        config, report = self.config, self.report
        if config is not None:
            tuner, changes = Tuner(config, is_ours), list[str]()
            with Genai(self._scratch) as genai:
                fix_model_type(config, None if genai.obstacle else genai.has_type)
                missing = missing_tokenizer(self.folder)
                report.notes += missing
                if not missing and not genai.obstacle and not is_ours:
                    report.notes += fix_tokenizer(genai, self.folder, changes)
            if not is_ours:
                report.notes += faults_of(config)
            tuner.tune(self.target)
            use = use_in(config, context, gpu_memory)
            if context or gpu_memory:
                config.put_search("max_length", use.context)
            remove_resident_graph(config)
            if self.target.can_offload:
                report.offload = plan_offload(config.models["decoder"].model, self.target, use)
                tuner.offload(report.offload, self.target)
                add_popularity(config, report.layers, report.offload)
                add_resident_graph(config, report.offload, self.target)
            config.save()
            report.config_changes += config.changes + changes
            report.notes += tuner.notes
        if self._written is not None:
            report.notes += provider_warnings(self._written, self.target)

    def write_card(
        self, origin: card.Origin | None, options: Mapping[str, Any], is_taken: Callable[[str], bool]
    ) -> None:
        """Writes the model card. `is_taken` says whether the output has a file of the user's under a name."""
        if self.config is None:
            return
        path, notes = self.folder / card.NAME, self.report.notes
        copied = [file for file in self.folder.iterdir() if file.name.lower() == card.NAME.lower()]
        if is_taken(card.NAME):
            path.unlink(missing_ok=True)
            notes.append(f"the output's {card.NAME} is your own and stays, so there is no new model card")
        elif not all(map(card.is_our_card, copied)):
            notes.append(f"the input's {copied[0].name} is your own and is copied, so there is no model card")
        else:
            if origin is None:
                name = self._base_model(self.config)
                origin = card.Origin(card.Published(name) if name else None)
            text = card.render_card(self.report, origin, options, self.config)
            path.write_text(text, encoding="utf-8", newline="\n")
            known = {"base_model": origin.base_model, "license": origin.licence.get("license")}
            unknown = [key for key, value in known.items() if not value]
            if unknown:
                notes.append(f"the model card lacks the {' and '.join(unknown)}; add that before you upload it")

    def _base_model(self, config: GenaiConfig) -> str | None:
        """Finds the model's name on the Hub, as transformers or the exporter recorded it."""
        graph = config.models["decoder"].model.graph
        names = [(graph.name or "").rpartition("/")[0]]
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            names.insert(0, json.loads((self.folder / "config.json").read_bytes())["_name_or_path"])
        return next(filter(None, (card.hub_name(name, Path(self.report.input or "")) for name in names)), None)
