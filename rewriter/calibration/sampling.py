"""`--calibration auto` for a model without a tokenizer: a quick int4 rewrite writes the text, or inputs are drawn."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from onnx_qmoe.calibration.data import HELD_OUT_EVERY, PROBE_LENGTH, Batches, of_feeds
from onnx_qmoe.execution.client import Feeds, RuntimeFailure
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.models import open_model
from onnx_qmoe.execution.room import TooLarge
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.io.tensors import tensors_of
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.writer import write_model
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Target

_SEQUENCES, _LENGTH = 96, 128  # many short ones sample quickly, and cover more topics
SAMPLED_TOKENS = _SEQUENCES * _LENGTH
_ROWS_A_BATCH = 2
SAMPLED_RUN = _ROWS_A_BATCH * _LENGTH
_MOST_STEPS = 1024
_QUICK = Precision(FORMATS["int4"], 32)


def drawn_probe(maker: FeedMaker) -> Batches:
    ids = maker.draw_ids(1, PROBE_LENGTH, np.random.default_rng(0))
    return Batches([], "random inputs", maker.make(ids, seed=0))


def make_batches(
    plan: Plan, maker: FeedMaker, target: Target, device: Device, executor: Executor, progress: ProgressCallback | None
) -> Batches:
    random = np.random.default_rng(0)
    batch, length = maker.batch_shape(_SEQUENCES, 1)
    rows = maker.batch_shape(_ROWS_A_BATCH, 1)[0]
    if plan.settings.calibration is None:
        return drawn_probe(maker)
    if maker.has_cache and maker.ids_name and length == 1 and batch <= _SEQUENCES:
        groups = min(_SEQUENCES // batch, _MOST_STEPS // _LENGTH)
        phase = Phase(progress, "calibrating: sampling text", groups * batch * (_LENGTH - 1), "tokens")
        with (
            contextlib.suppress(RuntimeFailure, Mismatch, CannotMakeInput, IndexError, ValueError),  # it cannot decode
            tempfile.TemporaryDirectory(dir=executor.scratch, ignore_cleanup_errors=True) as folder,
            contextlib.closing(executor.started[0]),
        ):
            step = _open_quick_rewrite(plan, maker, target, device, executor, Path(folder))
            texts = [_sampled(step, maker, batch, phase, random) for _ in range(groups)]
            feeds = [maker.make(ids[row : row + rows]) for ids in texts for row in range(0, len(ids), rows)]
            return of_feeds(feeds, "text that the model wrote")
    seeds = range(max(HELD_OUT_EVERY, _SEQUENCES // rows))
    return of_feeds([maker.make(maker.draw_ids(rows, _LENGTH, random), seed=seed) for seed in seeds], "random inputs")


def _open_quick_rewrite(
    plan: Plan, maker: FeedMaker, target: Target, device: Device, executor: Executor, folder: Path
) -> Callable[[Feeds], np.ndarray]:
    """Gives one decoding step's logits; the caches stay in the runtime. Raises TooLarge if it does not fit whole."""
    provider, room, runtime = target.providers[0], executor.room, executor.started[0]
    layers = [each.site.plan(target, _QUICK, False, each.site.index in plan.wide) for each in plan.layers]
    for quick, layer in zip(layers, plan.layers, strict=True):
        quick.may_round = layer.may_round
    splice = Splice(plan.loaded.model, layers, device)
    splice.apply(plan.analysis.memos)
    if sum(map(room.footprint(provider), tensors_of(splice.model))) > room.for_weights(provider):
        raise TooLarge("the model does not fit whole")
    write_model(splice.model, splice.jobs, folder / "quick.onnx", device, None)
    adapt(splice.model, provider)
    types = {value.name: value.dtype.numpy() for value in splice.model.graph.inputs if value.dtype}
    open_model(runtime, splice.model, provider, folder)

    def step(feeds: Feeds) -> np.ndarray:
        cast = {name: array.astype(types[name]) for name, array in feeds.items()}
        return runtime.run(cast, maker.in_place, ["logits"], maker.carry)["logits"][:, -1, : maker.vocabulary]

    return step


def _sampled(
    step: Callable[[Feeds], np.ndarray], maker: FeedMaker, rows: int, phase: Phase, random: np.random.Generator
) -> np.ndarray:
    """At temperature 1, from drawn first tokens."""
    ids = maker.draw_ids(rows, 1, random)
    for position in range(_LENGTH - 1):
        try:
            logits = step(maker.make(ids[:, -1:], position, with_caches=not position))
        except RuntimeFailure:
            if position < _LENGTH // 8:
                raise
            break  # a model with a short context
        noise = -np.log(random.standard_exponential(logits.shape, np.float32) + 1e-30)
        chosen = (np.nan_to_num(logits.astype(np.float32), nan=-np.inf) + noise).argmax(axis=1)
        ids = np.hstack([ids, chosen[:, None]])
        phase.advance(rows)
    return ids
