"""Where each model runs, and whether its result there can be believed."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from onnx_qmoe.checks.evaluation.subject import Subject, Unmeasurable
from onnx_qmoe.checks.validation.namesakes import TrustedNamesakes
from onnx_qmoe.checks.validation.pairing import pair_layers
from onnx_qmoe.checks.validation.providers import looks_prepacked, recorded_target
from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.execution.placement import why_unusable, with_fallbacks
from onnx_qmoe.execution.runtime import Runtime
from onnx_qmoe.ops.qmoe.fallbacks import adapt
from onnx_qmoe.ops.qmoe.node import ROUTER_WEIGHTS, QmoeNode, readable_nodes
from onnx_qmoe.planning.candidates import Analysis
from onnx_qmoe.rules.graph.nodes import attribute, nodes_of, optional_operand
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.targets import default_target, plain_target, prepacking_target
from onnx_qmoe.targets.target import Provider


def _faults(subject: Subject, nodes: Sequence[QmoeNode], provider: Provider) -> Iterator[str]:
    for found in nodes:
        yield from found.provider_faults([provider])
        if attribute(found.node, "use_sparse_mixer"):
            yield f"{provider.label} ignores use_sparse_mixer=1"
        if provider.needs_device and optional_operand(found.node, ROUTER_WEIGHTS) is not None:
            yield f"{provider.label} ignores QMoE's router_weights input"
        if provider.prepacks and found.layout_is_unmarked and found.layout == "raw":
            yield f"{provider.label} takes raw weights for prepacked ones unless they have weights_prepacked=0"
    if provider.prepacks:
        return
    for node in nodes_of(subject.loaded.model.graph):
        if node.op_type == "MatMulNBits" and attribute(node, "weight_prepacked"):
            yield f"its MatMulNBits weights are packed for {prepacking_target().providers[0].label}"


def _require_no_fault(subject: Subject, nodes: Sequence[QmoeNode], provider: Provider) -> None:
    for fault in _faults(subject, nodes, provider):
        raise Unmeasurable(f"it does not run rightly on {provider.label}: {fault}")


class Placer:
    """Gives each model a provider: the one that the user `asked` for, or else one that they share if they can."""

    def __init__(self, original: Subject, analysis: Analysis, asked: Provider | None, runtime: Runtime) -> None:
        self._original, self._analysis, self._asked = original, analysis, asked
        self._why_unusable = functools.cache(functools.partial(why_unusable, runtime))
        self._nodes = functools.cache(self._read_nodes)
        if asked is not None and self._why_unusable(asked):
            raise UsageError(f"--provider {asked.name} does not run here: {self._why_unusable(asked)}")

    def place(self, subjects: Sequence[Subject]) -> None:
        """Gives each its provider, or its error. A model may become a fallback copy, and the original comes last."""
        meant = {subject: self._meant_for(subject) for subject in subjects}
        shared = [each for each in meant[subjects[0]] if all(each in others for others in meant.values())]
        for subject, providers in meant.items():
            try:
                self._place(subject, [*shared, *providers])
            except Unmeasurable as problem:
                subject.figures.error = str(problem)
        provider = subjects[0].provider
        try:
            if self._fault(self._original, provider):
                provider = with_fallbacks(provider)[-1]
            self.settle(self._original, provider)
        except Unmeasurable as problem:
            raise InputError(f"{self._original.label} cannot be the original: {problem}") from None

    def _read_nodes(self, subject: Subject) -> list[QmoeNode]:
        """Reads the QMoE nodes. An unmarked one gets the layout in which its bytes resemble the original's weights."""
        nodes = readable_nodes(subject.loaded.model)
        if not any(found.layout_is_unmarked for found in nodes) or not self._is_prepacked(subject, nodes):
            return nodes
        return [found.with_layout("sm80") if found.layout_is_unmarked else found for found in nodes]

    def _is_prepacked(self, subject: Subject, nodes: Sequence[QmoeNode]) -> bool:
        sites = [layer.site for layer in self._analysis.layers if layer.site]
        with remembering():
            pairs = pair_layers(sites, nodes, TrustedNamesakes(self._original.loaded.model, subject.loaded.model))
            for pair in pairs:
                if pair.found.layout_is_unmarked:
                    return looks_prepacked(pair.site, pair.found)
        reader = self._asked or plain_target().providers[0]
        subject.figures.notes.append(
            f"nothing shows the layout of its QMoE weights, so they were taken to be for {reader.label}; "
            "--provider names another"
        )
        return reader.prepacks

    def _fault(self, subject: Subject, provider: Provider) -> str | None:
        return next(_faults(subject, self._nodes(subject), provider), None)

    def _meant_for(self, subject: Subject) -> list[Provider]:
        if self._asked is not None:
            return [self._asked]
        recorded = recorded_target(subject.loaded.model)
        if recorded is not None:
            return list(recorded.providers)
        return [each for each in default_target([]).providers if not self._fault(subject, each)] or [
            plain_target().providers[0]
        ]

    def _place(self, subject: Subject, providers: Sequence[Provider]) -> None:
        provider = next((each for each in providers if not self._why_unusable(each)), None)
        if provider is not None:
            _require_no_fault(subject, self._nodes(subject), provider)
            self.settle(subject, provider)
            return
        subject.why_untimed = f"it is for {providers[0].label}, and {self._why_unusable(providers[0])}"
        fallback = with_fallbacks(providers[0])[-1]
        fault = self._fault(subject, fallback)
        if fault:
            subject.figures.notes.append(f"do not run the file itself on {fallback.label}: {fault}")
        self.settle(subject, fallback)

    def settle(self, subject: Subject, provider: Provider) -> None:
        """Changes the model, where the provider needs another form of the same function."""
        for found in self._nodes(subject):
            if not provider.needs_device and found.layout_is_unmarked and found.layout != "raw":
                found.marked(prepacked=True)
        fallbacks, nodes = adapt(subject.loaded.model, provider), self._nodes(subject)
        if fallbacks:
            nodes = readable_nodes(subject.loaded.model)
        _require_no_fault(subject, nodes, provider)
        subject.provider, subject.figures.provider = provider, provider.name
        subject.figures.stand_ins += fallbacks
        subject.figures.notes += [f"it ran on {provider.label} as {each}" for each in fallbacks]
        if fallbacks:
            subject.why_untimed = subject.why_untimed or "a copy ran, and not the file itself"
