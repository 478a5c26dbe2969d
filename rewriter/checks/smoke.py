"""Generates a few tokens in onnxruntime-genai, and feeds the same ones to the model in plain ONNX Runtime."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.execution.comparison import Comparison
from onnx_qmoe.execution.decoding import Decoder
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.memory import Memory, MemoryEstimate, Resources, whole_footprint
from onnx_qmoe.execution.placement import with_fallbacks
from onnx_qmoe.execution.runtime import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.genai.config import NAME, GenaiConfig
from onnx_qmoe.genai.folder import GenaiFolder
from onnx_qmoe.genai.package import Genai, has_provider
from onnx_qmoe.genai.tokenizer import Prompt, make_prompt
from onnx_qmoe.genai.tuning import configured_options, selected_provider, use_in
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.ops.kv_cache import has_quantized_caches
from onnx_qmoe.ops.qmoe.fallbacks import has_bfloat16
from onnx_qmoe.planning.offload import PREFIX, is_offload_option, plan_offload
from onnx_qmoe.progress import Phase
from onnx_qmoe.report import summary
from onnx_qmoe.report.records import Failure, Generation, Validation
from onnx_qmoe.targets import PROVIDERS, TARGETS
from onnx_qmoe.targets.target import Provider, Target
from onnx_qmoe.text import size

_NEW_TOKENS = 16
# Of a step's logits. Kernels that round their inputs to int8 grow a last bit's difference into 5% on Granite.
# Quantized caches grow it further.
_ROUNDING, _NOISE = 0.08, 0.25
_FAULTS = ("does not load", "does not generate", "differs")  # the worst first


def try_folder(folder: GenaiFolder, validation: Validation, source: Path | None, resources: Resources) -> None:
    """Adds the smoke test to a folder's validation.

    A fault fails it unless the `source` folder has one as bad. An export of our own has no source.
    """
    if folder.config is None:
        return
    result = _smoke_test(folder.config, folder.target, PROVIDERS[validation.provider], source, resources)
    folder.report.generation = result.generation
    folder.report.notes += result.notes
    if result.is_our_fault:
        validation.failures.append(Failure("generation", summary.generated(result.generation)))
        validation.verdict = "failed"


class _Result(NamedTuple):
    generation: Generation
    notes: Sequence[str] = ()
    is_our_fault: bool = False


def _smoke_test(
    config: GenaiConfig, target: Target, checked_on: Provider, source: Path | None, resources: Resources
) -> _Result:
    with Genai(resources.scratch) as genai:
        if genai.obstacle:
            return _Result(Generation("not tried", genai.obstacle))
        provider = _choose_provider(config, target, checked_on)
        if provider is None:
            why = f"it takes {target.providers[0].serving.package}, a GPU, and a {NAME} that selects it"
            return _Result(Generation("not tried", why))
        Phase(resources.progress, "validating: generating in onnxruntime-genai")
        test, notes = SmokeTest(genai, resources.runtime, resources.memory), list[str]()
        prompt = make_prompt(genai, config, notes)
        result = test.run(config, provider, prompt)
        if result.verdict != "not tried" and selected_provider(config) != provider.name:
            notes.append(f"generation ran on {provider.label}, in place of the provider that {NAME} selects")
        if result.verdict not in _FAULTS:
            return _Result(result, notes)
        if source is None:
            return _Result(result, notes, is_our_fault=True)
        try:
            before = test.run(GenaiConfig(source), provider, prompt)
        except (OSError, ValueError, InputError):
            before = Generation("does not load")
    if before.verdict == "not tried":
        note = f"onnxruntime-genai fails on this folder; its input was not tried: {before.reason}"
        return _Result(result, [*notes, note])
    if before.verdict in _FAULTS[: _FAULTS.index(result.verdict) + 1]:
        return _Result(result, [*notes, "onnxruntime-genai fails on this folder, as it does on the input"])
    return _Result(result, notes, is_our_fault=True)


def _choose_provider(config: GenaiConfig, target: Target, checked_on: Provider) -> Provider | None:
    """Takes the folder's own provider, or else its fallback, which cannot read prepacked weights."""
    if selected_provider(config) == checked_on.name and checked_on in target.providers and has_provider(checked_on):
        return checked_on
    if all(provider.prepacks for provider in target.providers):
        return None
    return with_fallbacks(checked_on)[-1]


@dataclasses.dataclass
class SmokeTest:
    genai: Genai
    runtime: Runtime
    memory: Memory | None = None  # None for a model that is known to be small

    def run(self, config: GenaiConfig, provider: Provider, prompt: Prompt) -> Generation:
        obstacle = self._obstacle(config, provider)
        if obstacle:
            return Generation("not tried", obstacle)
        result = Generation("does not load", None, provider.name, self.genai.version)
        folder = str(config.folder.absolute())
        self.runtime.close()
        try:
            self.genai.ask("load", folder, not provider.needs_device)
            result.verdict = "does not generate"
            length = config.length_for(len(prompt.tokens) + _NEW_TOKENS)
            result.tokens, logits = self.genai.ask("generate", prompt.tokens, _NEW_TOKENS, length)
            if prompt.text is not None:
                result.prompt, result.answer = prompt.text, self.genai.ask("decode", folder, result.tokens)
        except ChildFailure as failure:
            return dataclasses.replace(result, reason=str(failure).replace(folder, "."))
        finally:
            self.genai.stop()
        if not logits:
            return dataclasses.replace(result, reason="it gives no token")
        if not all(np.isfinite(each.max()) for each in logits):
            return dataclasses.replace(result, reason="its logits are not finite")
        try:
            expected = plain_logits(
                self.runtime, config, provider, [prompt.tokens, *([each] for each in result.tokens[:-1])]
            )
        except RuntimeFailure as failure:
            return dataclasses.replace(result, verdict="not compared", reason=str(failure))
        result.same_tokens = int(np.count_nonzero(np.argmax(expected, axis=1) == result.tokens))
        is_coarse = has_quantized_caches(config.models["decoder"].model)
        difference = _difference(logits, expected, result.same_tokens, _NOISE if is_coarse else _ROUNDING)
        if difference:
            return dataclasses.replace(result, verdict="differs", reason=difference)
        return dataclasses.replace(result, verdict="agrees")

    def _obstacle(self, config: GenaiConfig, provider: Provider) -> str | None:
        models = [each.model for each in config.models.values()]
        if config.loads_a_library:
            return f"{NAME} names a custom_ops_library, and we run no code that comes with a model"
        if "bfloat16" not in provider.types and any(map(has_bfloat16, models)):
            return f"{provider.label} has no kernels for bfloat16"
        if self.memory is None or self.memory.budget(MemoryEstimate(provider=provider)).holds_whole(provider, *models):
            return None
        if provider.free_memory is not None and f"{PREFIX}mode" in configured_options(config.folder, provider):
            least = plan_offload(config.models["decoder"].model, TARGETS[provider.name], use_in(config, None, None))
            if least.least_gpu_bytes <= provider.free_memory():
                return None
            return f"it takes {size(least.least_gpu_bytes)} of the GPU, which has {size(provider.free_memory())} free"
        needed = size(whole_footprint(provider, *models))
        return f"whole, the model takes {needed} of memory; a larger --max-memory allows that"


def _difference(logits: list[np.ndarray], expected: list[np.ndarray], same_tokens: int, rounding: float) -> str | None:
    """Judges by the median step, since rounding may tip a router or a near tie in any one."""
    if logits[0].shape != expected[0].shape:
        return f"it takes the logits to be {logits[0].size} wide, and they are {expected[0].size}"
    error = np.median(step_errors(logits, expected))
    if error <= rounding or (error <= _NOISE and 4 * same_tokens >= 3 * len(logits)):
        return None
    return f"its logits are {error:.0%} off, and {same_tokens} of its {len(logits)} tokens are the same"


def step_errors(logits: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> list[float]:
    got, wanted = (np.stack([each.ravel() for each in side]) for side in (logits, expected))
    return Comparison([(got, wanted)], are_logits=True).errors.tolist()


def plain_logits(
    runtime: Runtime, config: GenaiConfig, provider: Provider, chunks: Sequence[Sequence[int]]
) -> list[np.ndarray]:
    """Returns the logits after each chunk of one sequence, as onnxruntime-genai would run them."""
    steps = [np.array([chunk]) for chunk in chunks]
    loaded = config.models["decoder"]
    maker = FeedMaker(loaded.model, config.folder)
    if not maker.has_cache:
        raise RuntimeFailure("its caches cannot be told from their names")
    decoder, logits = Decoder(maker), config.decoder.get("outputs", {}).get("logits", "logits")
    offloading = {k: v for k, v in configured_options(config.folder, provider).items() if is_offload_option(k)}
    try:
        embedded = _embedded(runtime, config.models.get("embedding"), provider, steps)
        runtime.open(Path(loaded.path or ""), provider, entries=offloading)
        results = (decoder.step(runtime, ids, given, logits) for ids, given in zip(steps, embedded, strict=True))
        return [result[0].astype(np.float32) for result in results]
    except CannotMakeInput as error:
        raise RuntimeFailure(str(error)) from None
    finally:
        runtime.close()


def _embedded(runtime: Runtime, embedding: Loaded | None, provider: Provider, steps: list[np.ndarray]) -> list[Feeds]:
    """Runs a folder's embedding model, if it has one, on text alone: the features of images and sound get no rows."""
    if embedding is None:
        return [{} for _ in steps]
    maker = FeedMaker(embedding.model, embedding.folder)
    features = {
        value.name or "": np.zeros([size if isinstance(size, int) else 0 for size in value.shape])
        for value in embedding.model.graph.inputs
        if value.shape is not None and value.dtype is not None and value.dtype.is_floating_point()
    }
    runtime.open(Path(embedding.path or ""), provider)
    return [runtime.run(maker.make(ids, given=features)) for ids in steps]
