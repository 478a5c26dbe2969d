"""Text that a quick int4 rewrite of the model writes: without a tokenizer, or to add to the built-in text."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_qmoe.calibration.data import HELD_OUT_EVERY, Batches, of_feeds
from onnx_qmoe.calibration.workspace import Workspace, open_workspace
from onnx_qmoe.cupy_kernels.arrays import to_host
from onnx_qmoe.errors import UsageError
from onnx_qmoe.execution.decoding import Decoder
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.memory import Resources, TooLarge
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.execution.samples import drawn_feeds
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.planning.offload import Use, plan_offload
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase
from onnx_qmoe.quantization.writer import write_model
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.targets import TARGETS
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Provider

# Without text. Many short sequences sample quickly, and cover more topics.
_SAMPLED_ROWS, _SAMPLED_LENGTH, _ROWS_A_BATCH = 96, 128, 2
SAMPLED_TOKENS, SAMPLED_RUN = _SAMPLED_ROWS * _SAMPLED_LENGTH, _ROWS_A_BATCH * _SAMPLED_LENGTH
_MOST_STEPS = 1024
_PROMPT_LENGTH, PROMPTS_AT_ONCE = 16, 64
_MOST_GPU_BYTES = 14 << 30  # with experts on the host
_QUICK = Precision(FORMATS["int4"], 32)


@dataclasses.dataclass
class Sampler:
    plan: Plan
    maker: FeedMaker
    provider: Provider
    executor: Executor
    resources: Resources

    def without_text(self) -> Batches:
        """Lets the model write from drawn first tokens, and draws all the inputs if it cannot."""
        maker, random = self.maker, np.random.default_rng(0)
        rows, together = (maker.batch_shape(count, 1)[0] for count in (_ROWS_A_BATCH, _SAMPLED_ROWS))
        groups = min(_SAMPLED_ROWS // together, _MOST_STEPS // _SAMPLED_LENGTH)
        texts = self._continued([maker.draw_ids(together, 1, random) for _ in range(groups)], _SAMPLED_LENGTH)
        if texts:
            feeds = [maker.make(ids[row : row + rows]) for ids in texts for row in range(0, len(ids), rows)]
            return of_feeds(feeds, "text that the model wrote")
        runs = max(HELD_OUT_EVERY, _SAMPLED_ROWS // rows)
        return of_feeds(drawn_feeds(maker, rows, _SAMPLED_LENGTH, runs), "random inputs")

    def extended(self, batches: Batches, tokens: int) -> Batches:
        """Makes the text up to that many tokens. The model goes on from evenly spread pieces of it, if it can."""
        text = np.concatenate([self.maker.leading(feeds) for feeds in batches.feeds])
        count, length = (tokens - text.size) // text.shape[-1], text.shape[-1]
        if count < 1 or length <= _PROMPT_LENGTH or self.maker.batch_shape(0, 0) != (0, 0):
            return batches
        firsts = np.linspace(0, text.size - _PROMPT_LENGTH, count).astype(int)
        prompts = text.ravel()[firsts[:, None] + np.arange(_PROMPT_LENGTH)]
        if (text[:, 0] == text[0, 0]).all():  # the special token that begins every sequence
            prompts[:, 0] = text[0, 0]
        texts = self._continued(np.array_split(prompts, -(-count // PROMPTS_AT_ONCE)), length)
        if not texts:
            return batches
        rows = len(text) // len(batches.feeds)
        sequels = [self.maker.make(ids[row : row + rows]) for ids in texts for row in range(0, len(ids), rows)]
        feeds = [*batches.feeds, *sequels]
        return Batches(feeds, f"{batches.origin} and the model's own sequels to it", batches.probe)

    def _continued(self, prompts: Sequence[np.ndarray], length: int) -> list[np.ndarray]:
        """Makes each [B, S] group of prompts that long. Returns none if the model cannot decode here."""
        maker, executor, random = self.maker, self.executor, np.random.default_rng(1)
        if not (prompts and maker.has_cache and maker.ids_name and maker.batch_shape(1, 1)[1] == 1):
            return []
        total = sum(len(ids) * length - ids.size for ids in prompts)
        phase = Phase(self.resources.progress, "calibrating: sampling text", total, "tokens")
        with (
            contextlib.suppress(RuntimeFailure, Mismatch, CannotMakeInput, IndexError, ValueError),
            tempfile.TemporaryDirectory(dir=executor.scratch, ignore_cleanup_errors=True) as folder,
            Executor(executor.runtime, executor.budget, Path(folder)) as whole,
            open_workspace(self.resources.device, executor.budget.host) as workspace,
        ):
            quick = self._open_quick_rewrite(whole, len(prompts[0]) * length)
            pick = functools.partial(_picked, workspace, random)
            return [_sampled(whole.runtime, quick, ids, length, phase, pick) for ids in prompts]
        return []

    def _open_quick_rewrite(self, executor: Executor, cached_tokens: int) -> FeedMaker:
        """Loads it whole, and returns the maker of its inputs."""
        plan, target, layers = self.plan, TARGETS[self.provider.name], []
        for each in plan.layers:
            quick = each.site.plan(target, _QUICK, search=False, wide=each.site.index in plan.wide)
            layers.append(dataclasses.replace(quick, may_round=each.may_round))
        device = dataclasses.replace(self.resources.device, memory_budget=executor.budget.host)
        splice = Splice(plan.loaded.model, layers, device)
        splice.apply(plan.analysis.memos)
        options = {}
        if not executor.budget.holds_whole(self.provider, splice.model):
            options = self._offload_options(splice.model, cached_tokens)
        write_model(splice.model, splice.jobs, executor.scratch / "quick.onnx", device, None)
        adapt(splice.model, self.provider)
        executor.open_whole(splice.model, None, self.provider, options)
        return FeedMaker(splice.model, plan.loaded.folder)

    def _offload_options(self, model: ir.Model, cached_tokens: int) -> dict[str, str]:
        """Raises TooLarge unless the model fits with some of its experts on the host."""
        target, free_memory = TARGETS[self.provider.name], self.provider.free_memory
        if target.can_offload and free_memory is not None:
            use = Use(2 * cached_tokens, min(free_memory(), _MOST_GPU_BYTES), all_logits=False)  # past and present
            with contextlib.suppress(UsageError):
                return plan_offload(model, target, use).session_options
        raise TooLarge("the model does not fit whole")


def _sampled(
    runtime: Runtime,
    maker: FeedMaker,
    ids: np.ndarray,
    length: int,
    phase: Phase,
    pick: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    decoder = Decoder(maker)
    while ids.shape[1] < length:
        try:
            logits = decoder.step(runtime, ids[:, decoder.past :])[:, : maker.vocabulary]
        except RuntimeFailure:
            if ids.shape[1] <= length // 8:
                raise
            break  # a model with a short context
        ids = np.hstack([ids, pick(logits)[:, None]])
        phase.advance(len(ids))
    return ids


@np.errstate(all="ignore")
def _picked(workspace: Workspace, random: np.random.Generator, logits: np.ndarray) -> np.ndarray:
    """Samples a token for each row, at temperature 1."""
    scores = workspace.upload(logits).astype(np.float32)
    draws = workspace.upload(random.random((len(scores), 1), np.float32))
    cumulated = np.exp(scores - scores.max(axis=1, keepdims=True)).cumsum(axis=1)
    return to_host((cumulated < draws * cumulated[:, -1:]).sum(axis=1))
