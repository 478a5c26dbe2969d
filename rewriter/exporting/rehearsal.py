"""Takes a miniature of the model through every step, to learn whether its family is served, and how best."""

from __future__ import annotations

import dataclasses
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_qmoe.checks.smoke import SmokeTest, plain_logits, step_errors
from onnx_qmoe.errors import RefusedError
from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.exporting.checkpoint import CONFIG, Checkpoint
from onnx_qmoe.exporting.exporter import Exporter, Reference
from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.model_types import fix_model_type
from onnx_qmoe.genai.package import Genai
from onnx_qmoe.genai.tokenizer import Prompt
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.report import summary
from onnx_qmoe.targets import cpu
from onnx_qmoe.targets.target import Export
from onnx_qmoe.text import first_line

_PROMPT = 16  # tokens; the others are decoded one by one
_TOLERANCES = {"float32": 0.005, "float16": 0.03}
_ROUNDING = {"float32": 1e-4, "float16": 0.03}
_USUALLY_RIGHT = ("granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")


class Choice(NamedTuple):
    export: Export
    longest_context: int | None = None  # where mobius leaves a sliding window out


class _Unserved(Exception):
    pass


@dataclasses.dataclass
class Rehearsal:
    exporter: Exporter
    runtime: Runtime
    scratch: Path
    refusal: Callable[[Loaded], str | None]  # why a decoder could not be rewritten
    notes: list[str]

    def choose_export(self, checkpoint: Checkpoint, exports: Sequence[Export]) -> Choice:
        """The first that computes what transformers does. Raises if none does."""
        family = checkpoint.read(CONFIG)["model_type"]
        unsupported = f"{checkpoint.label} is of the family {family}, which is not supported"
        try:
            reference = self.exporter.make_reference(checkpoint, self.scratch / "miniature")
        except ChildFailure as failure:
            cause = f"transformers cannot make a tiny model of it ({failure})"
            if family not in _USUALLY_RIGHT:
                raise RefusedError(f"{unsupported}: mobius's export cannot be checked, since {cause}") from None
            self.notes.append(f"the export was not compared with the checkpoint, since {cause}")
            return Choice(exports[-1])
        faults = []
        for how in exports:
            try:
                longest = self._try(reference, how)
            except _Unserved as fault:
                faults.append(fault)
                continue
            if faults:
                first = exports[0]
                self.notes.append(f"a slower export was made, since in {first.dtype} for {first.provider} {faults[0]}")
            return Choice(how, longest)
        raise RefusedError(f"{unsupported}: {faults[-1]}")

    def _try(self, reference: Reference, how: Export) -> int | None:
        """The longest context that the export is right for, if there is one."""
        folder, tokens = self.scratch / "-".join(how), reference.tokens
        shutil.rmtree(folder, ignore_errors=True)
        try:
            self.exporter.export(reference.checkpoint, how, folder)
        except ChildFailure as failure:
            raise _Unserved(f"mobius cannot export it ({failure})") from None
        config = GenaiConfig(folder)
        try:
            logits = plain_logits(self.runtime, config, cpu.PROVIDER, tokens[:_PROMPT], tokens[_PROMPT:])
        except RuntimeFailure as failure:
            cause = first_line(re.sub("^Load model from .* failed:", "", str(failure)), 160)
            raise _Unserved(f"mobius's export does not run ({cause})") from None
        errors = {
            longest: float(np.quantile(step_errors(logits, list(expected[_PROMPT - 1 :])), 0.75))
            for longest, expected in reference.logits.items()
        }
        longest = next((each for each in errors if errors[each] <= _TOLERANCES[how.dtype]), None)
        error = errors[longest]
        gap = f"on a tiny model, its logits are {summary.percent(error)} off those of transformers"
        if not error <= _TOLERANCES[how.dtype]:
            raise _Unserved(f"mobius exports it wrongly; {gap}")
        if reason := self.refusal(config.models["decoder"]):
            raise _Unserved(reason)
        self._generate(config, Prompt(None, tokens[:_PROMPT]))
        if error > _ROUNDING[how.dtype]:
            self.notes.append(f"mobius's export is not exact: {gap}")
        if "vision" in config.parts:
            self.notes.append("only text was compared with transformers; try an image before you rely on it")
        return longest

    def _generate(self, config: GenaiConfig, prompt: Prompt) -> None:
        with Genai(self.scratch) as genai:
            if genai.obstacle:
                return
            fix_model_type(config, genai.has_type)
            config.clear_providers()
            config.save()
            result = SmokeTest(genai, self.runtime).run(config, cpu.PROVIDER, prompt)
        if result.verdict != "agrees":
            raise _Unserved(f"onnxruntime-genai cannot serve mobius's export ({result.reason})")
