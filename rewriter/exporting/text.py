"""A converted folder from text to text: its tokenizer, mended before the download, and the last look at it."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path

from onnx_qmoe.errors import InputError, ValidationError
from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.exporting.exporter import Exporter
from onnx_qmoe.exporting.folder import copy_companions
from onnx_qmoe.genai.config import NAME, GenaiConfig
from onnx_qmoe.genai.mending import Difference, Mender, differences, verdict
from onnx_qmoe.genai.package import Genai
from onnx_qmoe.genai.samples import PLAIN, Expected, Sample
from onnx_qmoe.report.records import Report, TextCheck

_NO_MODEL = {"model": {"type": "decoder", "context_length": 1, "vocab_size": 1, "decoder": {}}}


@dataclasses.dataclass
class Text:
    """`folder` has the files that go beside the models. With `is_strict`, a difference that matters raises."""

    folder: Path
    expected: Expected | None
    report: Report
    is_strict: bool = True

    @classmethod
    def of(cls, checkpoint: Checkpoint, exporter: Exporter, folder: Path, report: Report) -> Text:
        copy_companions(checkpoint, folder)
        try:
            return cls(folder, exporter.settle_tokenizer(checkpoint, folder), report)
        except ChildFailure as failure:
            raise InputError(f"transformers cannot use the tokenizer of {checkpoint.label}: {failure}") from None

    def mend(self, scratch: Path) -> None:
        with Genai(scratch) as genai:
            if genai.obstacle or self.expected is None:
                self.report.text = TextCheck("not tried", genai.obstacle or "the checkpoint has no tokenizer.json")
                return
            (self.folder / NAME).write_text(json.dumps(_NO_MODEL), encoding="utf-8")
            changes, found = Mender(genai, self.folder, self.expected).mend()
            (self.folder / NAME).unlink()
            self.report.config_changes += changes
            self._judge(verdict(genai, self.expected.samples, found))

    def check(self, config: GenaiConfig, scratch: Path) -> None:
        """Compares the finished folder. Chats whose text has today's date were compared when it was mended."""
        earlier = self.report.text
        if self.expected is None or earlier is None or earlier.verdict != "agrees":
            return
        is_dated = any("strftime_now" in text for text in self.expected.templates.values())
        samples = [each for each in self.expected.samples if not (is_dated and each.messages)]
        with Genai(scratch) as genai:
            found = differences(genai, config.folder, samples)
            stops = genai.ask("stop_tokens", str(config.folder.absolute()))
            lost = [each for each in self.expected.ids["eos_token_id"] if each is not None and each not in stops]
            if lost:
                found.append(Difference(Sample(PLAIN, "stop tokens"), f"the model lacks the tokenizer's {lost}"))
            final = verdict(genai, samples, found)
        if final.verdict == "agrees":
            final = dataclasses.replace(earlier, same=[*earlier.same, "stop tokens"])
        self._judge(final)

    def _judge(self, check: TextCheck) -> None:
        self.report.text = check
        if check.verdict == "differs" and self.is_strict:
            raise ValidationError(
                f"onnxruntime-genai would not read text as transformers does, in {check.reason}; --no-validate makes "
                "the folder anyway, for token ids from transformers and for `onnx-qmoe chat`"
            )
