"""The calibration set as batches of feeds: the user's text or feeds, our own text, or what the model itself writes."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_qmoe.datasets.documents import read_documents
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.decoding import Decoder
from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.memory import Resources, TooLarge
from onnx_qmoe.execution.runtime import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.execution.samples import drawn_feeds, read_given, read_npz, split_rows
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.execution.text import TokenizedText, tokenize, tokenize_built_in
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.progress import Phase
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.writer import write_model
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.targets import TARGETS
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Provider

MOST_TOKENS = 1 << 14
_USUAL_LEAST_TOKENS = 1 << 13
_TOKENS_A_COLUMN = 3  # for the average expert; twice as many lower its error by a twentieth
HELD_OUT_EVERY = 12  # batches
_SEQUENCE_LENGTHS = (256, 128, 32)  # the shorter ones are for a model that fails on the longer
_FEWEST_TOKENS = 16
PROBE_TOKENS = 8192  # over all measured sites, unless that leaves each too few
PROBE_LENGTH, _MOST_PROBE_ROWS = 64, 4

# Without text. Many short sequences sample quickly, and cover more topics.
_SAMPLED_ROWS, _SAMPLED_LENGTH, _ROWS_A_BATCH = 96, 128, 2
SAMPLED_TOKENS, SAMPLED_RUN = _SAMPLED_ROWS * _SAMPLED_LENGTH, _ROWS_A_BATCH * _SAMPLED_LENGTH
_MOST_STEPS = 1024
_QUICK = Precision(FORMATS["int4"], 32)


class Batches(NamedTuple):
    feeds: Sequence[Feeds]  # none without calibration
    origin: str
    probe: Feeds  # held-out tokens, on which each site's sensitivity is measured


def is_held_out(batch: int, batches: int) -> bool:
    """Whether a batch is held out. Whole ones are, since neighbouring tokens are alike."""
    return batches > 1 and batch % HELD_OUT_EVERY == min(HELD_OUT_EVERY, batches) // 2


def _of_feeds(feeds: Sequence[Feeds], origin: str) -> Batches:
    return Batches(feeds, origin, feeds[min(HELD_OUT_EVERY, len(feeds)) // 2])


def most_measured_sites(plan: Plan) -> int:
    if plan.settings.dense == "auto":
        return len(plan.replacements)
    return len(plan.layers)


def load_batches(plan: Plan, maker: FeedMaker) -> list[Batches]:
    """Returns attempts that ask ever less of the model. There are none if it is to read our own text, and cannot."""
    source, folder = plan.settings.calibration, plan.loaded.folder
    if source is None or not plan.layers:
        return [each._replace(feeds=[]) for each in _probes(plan, maker)]
    if source == "auto":
        return _of_our_text(plan, maker)
    if not isinstance(source, str):
        return [_of_given(source, "calibration", maker)]
    if Path(source).suffix.lower() == ".npz":
        return [_of_given([read_npz(source)], source, maker)]
    documents = read_documents(Path(source), plan.settings.text_column, folder)
    return _of_text(tokenize(documents, source, maker, folder), source, "the given data", maker, plan)


def _probes(plan: Plan, maker: FeedMaker) -> list[Batches]:
    attempts = _of_our_text(plan, maker)
    if attempts or plan.settings.inputs is None or not plan.layers:
        return attempts
    label, arrays = read_given(plan.settings.inputs)
    return [_of_given([arrays], label, maker)]


def _of_our_text(plan: Plan, maker: FeedMaker) -> list[Batches]:
    text = tokenize_built_in("calibration", maker, plan.loaded.folder)
    if text is not None:
        with contextlib.suppress(InputError):
            return _of_text(text, "auto", "the built-in text", maker, plan)
    return []


def _of_text(text: TokenizedText, label: str, origin: str, maker: FeedMaker, plan: Plan) -> list[Batches]:
    longest = max(_FEWEST_TOKENS, len(text) // HELD_OUT_EVERY)
    cuts = [_cut(text, label, maker, min(length, longest), _enough_tokens(plan)) for length in _SEQUENCE_LENGTHS]
    try:
        attempts = [_of_feeds([maker.make(ids) for ids in batches], origin) for batches in cuts]
        attempts[0] = attempts[0]._replace(probe=maker.make(_probe_ids(cuts[0], maker, most_measured_sites(plan))))
    except CannotMakeInput as error:
        raise InputError(f"calibration: {error}; give feeds in an .npz file") from None
    return attempts


def _enough_tokens(plan: Plan) -> int:
    layers = [layer for layer in plan.analysis.float_layers if any(each.site.match is layer for each in plan.layers)]
    columns = [max(each.hidden, each.intermediate) * len(each.experts) // each.routing.k for each in layers]
    return min(MOST_TOKENS, max(_USUAL_LEAST_TOKENS, _TOKENS_A_COLUMN * max(columns, default=0)))


def _cut(text: TokenizedText, label: str, maker: FeedMaker, length: int, most_tokens: int) -> list[np.ndarray]:
    """Cuts batches from evenly spread places, each [1, length] unless the model fixes its own sizes."""
    rows, length = maker.batch_shape(1, length)
    batches = min(len(text) // text.step(length), max(rows, most_tokens // length)) // rows
    if batches == 0:
        raise InputError(f"{label} has only {len(text)} tokens, of {rows * text.step(length)} at least; add more text")
    return np.split(text.spread(length, batches * rows), batches)


def _probe_ids(batches: Sequence[np.ndarray], maker: FeedMaker, sites: int) -> np.ndarray:
    """Takes the beginnings of several sequences, since a sequence's first token may decide much."""
    held_out = [ids for number, ids in enumerate(batches) if is_held_out(number, len(batches))]
    rows = np.concatenate(held_out or batches)
    count = min(len(rows), _MOST_PROBE_ROWS, max(1, PROBE_TOKENS // max(1, sites) // PROBE_LENGTH))
    count, length = maker.batch_shape(count, PROBE_LENGTH)
    return rows[np.linspace(0, len(rows) - 1, count).astype(int), :length]


def _of_given(samples: Sequence[Any], label: str, maker: FeedMaker) -> Batches:
    """Cuts the user's feeds along their first axis into runs of about one sequence's worth of tokens."""
    batches, tokens = [], 0
    for sample in samples:
        if not isinstance(sample, Mapping) or not sample:
            raise InputError("each item of calibration must map input names to arrays")
        arrays = read_given(sample).arrays
        count, length = (*maker.leading(arrays).shape, 1, 1)[:2]
        rows = max(1, min(_SEQUENCE_LENGTHS[0] // max(1, length), count // HELD_OUT_EVERY))
        for feeds in split_rows(arrays, maker, rows):
            if tokens < MOST_TOKENS:
                batches.append(maker.complete(feeds, label))
                tokens += maker.token_count(batches[-1])
    if not tokens:
        raise InputError(f"{label} holds no tokens")
    return _of_feeds(batches, "the given data")


def drawn_probe(maker: FeedMaker) -> Batches:
    return Batches([], "random inputs", drawn_feeds(maker, 1, PROBE_LENGTH, runs=1)[0])


def made_up_batches(
    plan: Plan, maker: FeedMaker, provider: Provider, executor: Executor, resources: Resources
) -> Batches:
    """Serves `--calibration auto` without a tokenizer: a quick int4 rewrite writes the text, or inputs are drawn."""
    rows = maker.batch_shape(_ROWS_A_BATCH, 1)[0]
    together, length = maker.batch_shape(_SAMPLED_ROWS, 1)
    if maker.has_cache and maker.ids_name and length == 1 and together <= _SAMPLED_ROWS:
        groups = min(_SAMPLED_ROWS // together, _MOST_STEPS // _SAMPLED_LENGTH)
        total = groups * together * (_SAMPLED_LENGTH - 1)
        phase, random = (
            Phase(resources.progress, "calibrating: sampling text", total, "tokens"),
            np.random.default_rng(0),
        )
        with (
            contextlib.suppress(RuntimeFailure, Mismatch, CannotMakeInput, IndexError, ValueError),  # it cannot decode
            tempfile.TemporaryDirectory(dir=executor.scratch, ignore_cleanup_errors=True) as folder,
            Executor(executor.runtime, executor.budget, Path(folder)) as whole,
        ):
            quick = _open_quick_rewrite(plan, provider, whole, resources.device)
            texts = [_sampled(whole.runtime, quick, together, phase, random) for _ in range(groups)]
            feeds = [maker.make(ids[row : row + rows]) for ids in texts for row in range(0, len(ids), rows)]
            return _of_feeds(feeds, "text that the model wrote")
    runs = max(HELD_OUT_EVERY, _SAMPLED_ROWS // rows)
    return _of_feeds(drawn_feeds(maker, rows, _SAMPLED_LENGTH, runs), "random inputs")


def _open_quick_rewrite(plan: Plan, provider: Provider, executor: Executor, device: Device) -> FeedMaker:
    """Loads it whole, and returns the maker of its inputs. Raises TooLarge if it does not fit."""
    layers = []
    for each in plan.layers:
        quick = each.site.plan(TARGETS[provider.name], _QUICK, search=False, wide=each.site.index in plan.wide)
        layers.append(dataclasses.replace(quick, may_round=each.may_round))
    device = dataclasses.replace(device, memory_budget=executor.budget.host)
    splice = Splice(plan.loaded.model, layers, device)
    splice.apply(plan.analysis.memos)
    if not executor.budget.holds_whole(provider, splice.model):
        raise TooLarge("the model does not fit whole")
    write_model(splice.model, splice.jobs, executor.scratch / "quick.onnx", device, None)
    adapt(splice.model, provider)
    executor.open_whole(splice.model, None, provider)
    return FeedMaker(splice.model, plan.loaded.folder)


def _sampled(runtime: Runtime, maker: FeedMaker, rows: int, phase: Phase, random: np.random.Generator) -> np.ndarray:
    """Samples sequences at temperature 1, from drawn first tokens."""
    ids, decoder = maker.draw_ids(rows, 1, random), Decoder(maker)
    for position in range(_SAMPLED_LENGTH - 1):
        try:
            logits = decoder.step(runtime, ids[:, -1:])[:, : maker.vocabulary]
        except RuntimeFailure:
            if position < _SAMPLED_LENGTH // 8:
                raise
            break  # a model with a short context
        noise = -np.log(random.standard_exponential(logits.shape, np.float32) + 1e-30)
        chosen = (np.nan_to_num(logits, nan=-np.inf) + noise).argmax(axis=1)
        ids = np.hstack([ids, chosen[:, None]])
        phase.advance(rows)
    return ids
