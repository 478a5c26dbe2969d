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
from onnx_qmoe.numerics.measures import token_errors
from onnx_qmoe.numerics.reference import Traffic
from onnx_qmoe.ops.qmoe.stand_ins import adapt
from onnx_qmoe.ops.site import ROUNDING
from onnx_qmoe.report.records import Failure, Validation
from onnx_qmoe.rules.graph.nodes import describe, remembering
from onnx_qmoe.rules.graph.shapes import dtype_of
from onnx_qmoe.runtime.client import Feeds, Runtime, RuntimeFailure
from onnx_qmoe.runtime.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.runtime.session import Session, TooLarge
from onnx_qmoe.runtime.taps import Taps
from onnx_qmoe.runtime.tokenizer import encode, find_tokenizer
from onnx_qmoe.targets import HOST, PROVIDERS
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.validation.outputs import as_tokens, compare
from onnx_qmoe.validation.pairing import Opaque, Pair

_TEXT = (
    "A mixture-of-experts model sends each token to a few of its many experts, so it can hold a great deal "
    "and still answer quickly. The river rose overnight, and by morning the lower fields were under water. "
    "To sort a list in Python, call sorted(items), or items.sort() to change it in place. What is 17 times 3? "
    "It is 51. She closed the book, switched off the lamp and listened to the rain."
)
_ATTEMPTS = ((2, 32, 0), (1, 32, 0), (2, 32, 4))  # batch, tokens, past; some exports cannot take an empty cache
_UNGUIDED_LIMIT = 0.75
_OPAQUE_LIMIT = 0.6


class Observed(NamedTuple):
    """One site in one step."""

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
    """`decode` says that formats which this runtime lacks must be decoded."""

    def __init__(
        self, before: Loaded, after: Loaded, runtime: Runtime, scratch: Path, result: Validation, decode: bool
    ) -> None:
        self.before, self.after, self.runtime, self.scratch, self.result = before, after, runtime, scratch, result
        self.maker, self.decode = FeedMaker(before.model, before.folder), decode
        self.provider = PROVIDERS[result.provider]
        self.names = [value.name or "" for value in before.model.graph.outputs]
        self.observed: dict[Pair, list[Observed]] = defaultdict(list)

    def fail(self, message: str) -> None:
        self.result.failures.append(Failure("model", message))

    def run(self, pairs: Sequence[Pair], opaque: Sequence[Opaque], given: Feeds | None, leeway: float) -> None:
        """`leeway` is how far known differences outside the sites may move the outputs."""
        self.leeway = leeway
        taps = Taps(self.before.model)
        replaced = [(pair.site.y, pair.output) for pair in pairs] + [(each.original, each.output) for each in opaque]
        known = {old: new for old, new in replaced if old and new and taps.reaches(old)}
        with remembering():
            types = {old: dtype_of(new) or dtype_of(old) or ir.DataType.FLOAT for old, new in known.items()}
        guidable = len(known) == len(replaced)
        watched = [*known, *(value for pair in pairs for value in pair.site.watched)] if guidable else []
        names = {value: taps.watch(value) for value in watched}
        if not (steps := self._run_original(given)):
            return
        try:
            guide = _Guide(self.after.model, pairs, known, types) if guidable else None
            stand_ins = adapt(self.after.model, self.provider, self.decode)
            self.result.stand_ins += [f"the quantized model ran as {stand_in}" for stand_in in stand_ins]
            file = None if stand_ins else self.after.path
            session = self._open(self.after.model, self.provider, file)
            self._run_plainly(session, steps, guide)
            if guide is not None:
                session = self._open(self.after.model, self.provider) if file else session
                for step in steps:
                    self._run_guided(session, guide, step, pairs, opaque, names)
        except TooLarge as failure:
            self.result.skipped.append(f"the whole quantized model: {failure}; its layers were checked one by one")
        except RuntimeFailure as failure:
            self.fail(f"the quantized model does not run on {self.result.provider}: {failure}")

    def _open(self, model: ir.Model, provider: Provider, file: Path | None = None) -> Session:
        return Session(self.runtime, model, provider, self.maker.in_place, self.scratch, file)

    def _attempts(self, given: Feeds | None) -> list[Feeds]:
        if given is not None:
            self.result.inputs = "given"
            return [given]
        tokenizer = find_tokenizer(self.before.folder) if self.maker.ids_name else None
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
        for provider in dict.fromkeys([self.provider, *HOST.providers]):
            stand_ins = adapt(self.before.model, provider)
            try:
                session = self._open(self.before.model, provider)
            except RuntimeFailure as failure:
                not_loaded.append(str(failure))
                continue
            for feeds in attempts:
                try:
                    steps = [_Step("prefill" if self.maker.has_cache else "run", feeds, session.run(feeds))]
                except RuntimeFailure as failure:
                    raised = str(failure)
                    continue
                if provider != self.provider:
                    why = f"{self.provider.label} fails on it: {raised or not_loaded[0]}"
                    self.result.stand_ins.append(f"the original ran on {provider.label}, since {why}")
                self.result.stand_ins += [f"the original ran as {stand_in}" for stand_in in stand_ins]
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
        if self.provider not in HOST.providers:
            result.qmoe_nodes_on_gpu = session.placed.taken.count("QMoE")
        if fallen := session.placed.fallen.count("QMoE"):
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
        opaque: Sequence[Opaque],
        names: dict[ir.Value, str],
    ) -> None:
        # A value in a branch that did not run comes back empty.
        arrays = {value: step.outputs[name] for value, name in names.items() if step.outputs[name].size}
        given = {override.given: arrays[old] for old, override in guide.overrides.items() if old in arrays}
        free, guided = (session.run(step.feeds | guide.taps.feeds(each)) for each in (None, given))
        for pair in (pair for pair in pairs if pair.site.y in arrays):
            own = guide.overrides[pair.site.y].own
            logits = guide.logits.get(pair, own)
            self.observed[pair].append(Observed(pair.site.traffic(arrays), guided[own], guided[logits], free[logits]))
        for each in (each for each in opaque if each.original in arrays):
            assert each.original is not None
            error = np.median(token_errors(guided[guide.overrides[each.original].own], arrays[each.original]))
            if error > _OPAQUE_LIMIT:
                message = f"on the original's own input {describe(each.node)} is {min(error, 99):.0%} off"
                self.result.failures.append(Failure("quantization", f"{message}, more than quantizing explains"))
        limit = max(self.leeway, 3 * max(ROUNDING.get(pair.site.dtype, 0) for pair in pairs))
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
        self,
        model: ir.Model,
        pairs: Sequence[Pair],
        known: dict[ir.Value, ir.Value],
        types: dict[ir.Value, ir.DataType],
    ) -> None:
        self.taps = Taps(model)
        self.outputs = {new.name for new in known.values() if new.is_graph_output() and new.graph is model.graph}
        self.overrides = {old: self.taps.override(new, types[old]) for old, new in known.items()}
        self.logits = {pair: self.taps.watch(pair.found.logits) for pair in pairs if pair.found.logits}
