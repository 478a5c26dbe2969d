"""Runs the two whole models, one at a time.

Quantization noise grows from layer to layer and flips routers, so the plain outputs cannot tell a fault
from it. The quantized model is therefore also run *guided*: each quantized operator's result is recorded
and then replaced by the original's. Every layer sees the original's input, and the outputs must agree
up to rounding.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.files.load import Loaded
from onnx_qmoe.reference import token_errors
from onnx_qmoe.report import Failure, Validation
from onnx_qmoe.rules.graph.nodes import operand, remembering
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.runtime.client import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.runtime.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.runtime.session import LayerTaps, Session, Traffic, sessions
from onnx_qmoe.runtime.taps import Override, Taps
from onnx_qmoe.runtime.tokenizer import encode, find_tokenizer
from onnx_qmoe.validation.kernel import ROUNDING
from onnx_qmoe.validation.outputs import as_tokens, compare
from onnx_qmoe.validation.pairing import DensePair, Pair

_TEXT = (
    "A mixture-of-experts model sends each token to a few of its many experts, so it can hold a great deal "
    "and still answer quickly. The river rose overnight, and by morning the lower fields were under water. "
    "To sort a list in Python, call sorted(items), or items.sort() to change it in place. What is 17 times 3? "
    "It is 51. She closed the book, switched off the lamp and listened to the rain."
)
_ATTEMPTS = ((2, 32, 0), (1, 32, 0), (2, 32, 4))  # batch, tokens, past; some exports cannot take an empty cache
_UNGUIDED_LIMIT = 0.75


class Observed(NamedTuple):
    """One layer in one step."""

    original: Traffic
    guided_y: np.ndarray
    guided_logits: np.ndarray
    free_logits: np.ndarray


@dataclasses.dataclass
class _Step:
    name: str
    feeds: Feeds
    outputs: Feeds  # the original's, with its taps


class WholeModel:
    def __init__(self, before: Loaded, after: Loaded, runtime: Runtime, scratch: Path, result: Validation) -> None:
        self.before, self.after, self.runtime, self.scratch, self.result = before, after, runtime, scratch, result
        self.folder = before.path and before.path.parent
        self.maker = FeedMaker(before.model, self.folder)
        self.names = [value.name or "" for value in before.model.graph.outputs]
        self.observed: dict[int, list[Observed]] = defaultdict(list)
        self.dense_errors: dict[ir.Node, float] = {}
        self.decode = False  # whether formats that this runtime lacks must be decoded

    def fail(self, message: str) -> None:
        self.result.failures.append(Failure("model", message))

    def run(self, pairs: Sequence[Pair], dense: Sequence[DensePair], guidable: bool, given: Feeds | None) -> None:
        taps = Taps(self.before.model)
        with remembering():
            guidable = guidable and all(pair.output is not None and taps.reaches(pair.layer.y) for pair in pairs)
            guidable = guidable and all(taps.reaches(each.original) for each in dense)
            layers = [LayerTaps(taps, p.layer, p.entry.proof.wraps) for p in pairs] if guidable else []
            originals = [taps.watch(each.original) for each in dense] if guidable else []
            replaced = [(p.output, dtype_of(p.output) or p.layer.dtype) for p in pairs if p.output is not None]
            replaced += [(each.output, dtype_of(each.original) or ir.DataType.FLOAT) for each in dense]
        if not (steps := self._run_original(given)):
            return
        try:
            guide = _Guide(self.after.model, pairs, replaced) if guidable else None
            session = Session(self.runtime, self.after.model, self.result.provider, self.maker.in_place)
            self._run_plainly(session, steps, guide)
            if guide is not None:
                if session.is_the_file:
                    session.open(self.scratch)
                for step in steps:
                    self._run_guided(
                        session, guide, step, pairs, layers, dict(zip([d.node for d in dense], originals, strict=True))
                    )
        except RuntimeFailure as failure:
            if "of memory" in str(failure):
                self.result.skipped.append(f"the whole quantized model: {failure}; its layers were checked one by one")
            else:
                self.fail(f"the quantized model does not run on {self.result.provider}: {failure}")

    def _attempts(self, given: Feeds | None) -> list[Feeds]:
        if given is not None:
            self.result.inputs = "given"
            return [given]
        tokenizer = find_tokenizer(self.folder) if self.maker.ids_name else None
        text = tokenizer and encode(tokenizer, _TEXT, self.maker.vocabulary)
        self.result.inputs = "text" if text else "drawn"
        attempts = []
        for batch, length, past in _ATTEMPTS:
            ids = self.maker.draw_ids(batch, length, np.random.default_rng(0))
            if text:  # each row starts as a text does
                ids = np.stack(
                    [np.resize(text[:1] + text[1 + row * ids.shape[1] :], ids.shape[1]) for row in range(len(ids))]
                )
            attempts.append(self.maker.make(ids, past))
        return attempts

    def _run_original(self, given: Feeds | None) -> list[_Step]:
        supply = "pass --inputs FEEDS.npz to run it; its layers were checked one by one"
        try:
            attempts = self._attempts(given)
        except CannotMakeInput as error:
            self.result.skipped.append(f"the whole model: {error}; {supply}")
            return []
        not_loaded: list[str] = []
        raised = None
        providers = list(dict.fromkeys([self.result.provider, "cpu"]))
        for session in sessions(
            self.runtime, self.before.model, providers, self.maker.in_place, self.scratch, not_loaded
        ):
            for feeds in attempts:
                try:
                    steps = [_Step("prefill" if self.maker.has_cache else "run", feeds, session.run(feeds))]
                except RuntimeFailure as failure:
                    raised = str(failure)
                    continue
                if session.provider != self.result.provider:
                    self.result.stand_ins.append(
                        f"the original ran on the CPU, since CUDA fails on it: {raised or not_loaded[0]}"
                    )
                self.result.stand_ins += [f"the original ran as {stand_in}" for stand_in in session.stand_ins]
                return steps + self._decode_step(session, steps[0])
        if raised and given is not None:
            raise InputError(f"the original model fails on the given inputs: {raised}")
        why = f"fails on the inputs that we made ({raised}); {supply}" if raised else f"does not load: {not_loaded[-1]}"
        self.result.skipped.append(f"the whole model: the original {why}")
        return []

    def _decode_step(self, session: Session, prefill: _Step) -> list[_Step]:
        if not self.maker.has_cache:
            return []
        try:
            batch = len(np.atleast_2d(prefill.feeds.get(self.maker.ids_name or "", next(iter(prefill.feeds.values())))))
            tokens = self.maker.draw_ids(batch, 1, np.random.default_rng(1))[:, 0]
            logits = prefill.outputs.get("logits")
            if logits is not None and logits.ndim == 3:
                tokens = logits[:, -1, : self.maker.vocabulary].astype(np.float32).argmax(axis=-1)
            feeds = self.maker.next_step(prefill.feeds, prefill.outputs, tokens)
            return [_Step("decode", feeds, session.run(feeds))]
        except (RuntimeFailure, CannotMakeInput, ValueError) as failure:
            self.result.stand_ins.append(
                f"no decode step, since the original cannot run one ({failure}); each QMoE node ran one token alone"
            )
            return []

    def _run_plainly(self, session: Session, steps: Sequence[_Step], guide: _Guide | None) -> None:
        result = self.result
        session.open(self.scratch, self.after.path, self.decode)
        result.stand_ins += [f"the quantized model ran as {stand_in}" for stand_in in session.stand_ins]
        result.qmoe_nodes_on_gpu = session.placed["cuda"].count("QMoE")
        if result.provider == "cuda" and (fallen := session.placed["cpu"].count("QMoE")):
            self.fail(f"{fallen} of its QMoE nodes fell back to the CPU")
        added = guide.taps.feeds() if guide and not session.is_the_file else {}
        for step in steps:
            outputs = session.run(step.feeds | added)
            for name in (name for name in self.names if name in step.outputs):
                if name not in outputs or outputs[name].shape != step.outputs[name].shape:
                    self.fail(f"its output '{name}' is missing, or differs in shape from the original's")
                elif outputs[name].size:
                    result.outputs.append(check := compare(step.name, name, outputs[name], step.outputs[name]))
                    if check.non_finite:
                        self.fail(f"its output '{name}' has {check.non_finite} NaN or infinite values ({step.name})")
                    elif guide is None and check.median_token_error > _UNGUIDED_LIMIT:
                        self.fail(
                            f"its output '{name}' is {check.median_token_error:.0%} off, more than quantizing explains"
                        )
        if guide is None:
            result.skipped.append("each layer inside the model: the two graphs' values cannot be matched up")

    def _run_guided(
        self,
        session: Session,
        guide: _Guide,
        step: _Step,
        pairs: Sequence[Pair],
        layers: Sequence[LayerTaps],
        dense: dict[ir.Node, str],
    ) -> None:
        traffic = [taps.read(step.outputs) for taps in layers]
        wanted = [each and each.y for each in traffic] + [step.outputs[name] for name in dense.values()]
        given = {
            o.given: array for o, array in zip(guide.overrides, wanted, strict=True) if array is not None and array.size
        }
        free, guided = (session.run(step.feeds | guide.taps.feeds(each)) for each in (None, given))
        for pair, original, override, logits in zip(pairs, traffic, guide.overrides, guide.logits, strict=False):
            if original is not None:
                self.observed[pair.entry.index].append(
                    Observed(original, guided[override.own], guided[logits], free[logits])
                )
        for (node, name), override in zip(dense.items(), guide.overrides[len(pairs) :], strict=True):
            if step.outputs[name].size:
                error = float(np.median(token_errors(guided[override.own], step.outputs[name])))
                self.dense_errors[node] = max(error, self.dense_errors.get(node, 0))
        limit = 3 * max(ROUNDING.get(pair.layer.dtype, 0) for pair in pairs)
        for name in (name for name in self.names if name in guided and name not in guide.outputs):
            expected = np.nan_to_num(as_tokens(step.outputs[name]), posinf=0, neginf=0)
            if guided[name].shape == step.outputs[name].shape and expected.size:
                errors = token_errors(np.nan_to_num(as_tokens(guided[name]), posinf=0, neginf=0), expected)
                if np.mean(errors > limit) > 0.2:
                    self.fail(
                        f"its output '{name}' is {np.median(errors):.1%} off even with the original's MoE "
                        "outputs put in: something else changed"
                    )
                    return


class _Guide:
    """The quantized model with a switch that replaces each quantized operator's result."""

    def __init__(
        self, model: ir.Model, pairs: Sequence[Pair], replaced: Sequence[tuple[ir.Value, ir.DataType]]
    ) -> None:
        self.taps = Taps(model)
        self.outputs = {value.name for value, _ in replaced if value.is_graph_output() and value.graph is model.graph}
        self.overrides: list[Override] = [self.taps.override(value, dtype) for value, dtype in replaced]
        self.logits = [self.taps.watch(operand(pair.found.node, 1)) for pair in pairs]
