"""Generates a few tokens in onnxruntime-genai, and feeds the same ones to the model in plain ONNX Runtime."""

from __future__ import annotations

import dataclasses

import numpy as np

from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.execution.client import Runtime, RuntimeFailure
from onnx_qmoe.execution.memory import Memory, MemoryEstimate
from onnx_qmoe.execution.models import has_bfloat16
from onnx_qmoe.genai.config import NAME, GenaiConfig
from onnx_qmoe.genai.package import Genai, has_provider
from onnx_qmoe.genai.plain import plain_logits, step_errors
from onnx_qmoe.genai.tokenizer import Prompt
from onnx_qmoe.genai.tuning import selected_provider
from onnx_qmoe.io.tensors import tensors_of
from onnx_qmoe.report.records import Generation
from onnx_qmoe.targets import HOST, PREPACKING
from onnx_qmoe.targets.target import Provider, Target
from onnx_qmoe.text import size

_NEW_TOKENS = 16
# Of a step's logits. Kernels that round their inputs to int8 grow a last bit's difference into 5% on Granite.
_ROUNDING, _NOISE = 0.08, 0.25


@dataclasses.dataclass
class SmokeTest:
    genai: Genai
    runtime: Runtime
    memory: Memory | None = None  # None for a model that is known to be small

    def choose_provider(self, config: GenaiConfig, target: Target, checked_on: Provider) -> Provider | Generation:
        """The folder's own, or the host in its place, or why neither will do."""
        if self.genai.obstacle:
            return Generation("not tried", self.genai.obstacle)
        is_selected = selected_provider(config) == checked_on.name
        if is_selected and checked_on in target.providers and has_provider(checked_on):
            return checked_on
        if target is PREPACKING:
            own = target.providers[0]
            return Generation("not tried", f"it takes {own.serving.package}, a GPU, and a {NAME} that selects it")
        return HOST.providers[0]

    def run(self, config: GenaiConfig, provider: Provider, prompt: Prompt) -> Generation:
        if obstacle := self._obstacle(config, provider):
            return Generation("not tried", obstacle)
        result = Generation("does not load", None, provider.name, self.genai.version)
        folder = str(config.folder.absolute())
        self.runtime.close()
        try:
            self.genai.ask("load", folder, provider in HOST.providers)
            result.verdict = "does not generate"
            length = config.length_for(len(prompt.tokens) + _NEW_TOKENS)
            result.tokens, logits = self.genai.ask("generate", prompt.tokens, _NEW_TOKENS, length)
            if prompt.text is not None:
                result.prompt, result.answer = prompt.text, self.genai.ask("decode", folder, result.tokens)
        except ChildFailure as failure:
            result.reason = str(failure).replace(folder, ".")
            return result
        finally:
            self.genai.stop()
        if not logits or not all(np.isfinite(each.max()) for each in logits):
            result.reason = "its logits are not finite" if logits else "it gives no token"
            return result
        try:
            expected = plain_logits(self.runtime, config, provider, prompt.tokens, result.tokens[:-1])
        except RuntimeFailure as failure:
            result.verdict, result.reason = "not compared", str(failure)
            return result
        result.same_tokens = sum(int(t == each.argmax()) for t, each in zip(result.tokens, expected, strict=True))
        result.reason = _difference(logits, expected, result.same_tokens)
        result.verdict = "differs" if result.reason else "agrees"
        return result

    def _obstacle(self, config: GenaiConfig, provider: Provider) -> str | None:
        if config.loads_a_library:
            return f"{NAME} names a custom_ops_library, and we run no code that comes with a model"
        if provider in HOST.providers and any(has_bfloat16(each.model) for each in config.models.values()):
            return f"{provider.label} has no kernels for bfloat16"
        if self.memory is None:
            return None
        room = self.memory.room(MemoryEstimate(provider=provider))
        tensors = [tensor for each in config.models.values() for tensor in tensors_of(each.model)]
        needed = sum(map(room.footprint(provider), tensors))
        if needed > room.for_weights(provider):
            return f"whole, the model takes {size(needed)} of memory; a larger --max-memory allows that"
        return None


def _difference(logits: list[np.ndarray], expected: list[np.ndarray], same_tokens: int) -> str | None:
    """By the median step, since rounding may tip a router or a near tie in any one."""
    if logits[0].shape != expected[0].shape:
        return f"it takes the logits to be {logits[0].size} wide, and they are {expected[0].size}"
    error = np.median(step_errors(logits, expected))
    if error <= _ROUNDING or (error <= _NOISE and 4 * same_tokens >= 3 * len(logits)):
        return None
    return f"its logits are {error:.0%} off, and {same_tokens} of its {len(logits)} tokens are the same"
