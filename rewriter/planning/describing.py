"""Writes plans into reports. No step reads them back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnx_qmoe.errors import RefusedError
from onnx_qmoe.ops.site import Replacement
from onnx_qmoe.ops.splice import sharing_weights
from onnx_qmoe.planning.candidates import Candidate
from onnx_qmoe.planning.fragility import UNMEASURED
from onnx_qmoe.planning.limits import limit_warnings
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.planning.planner import Selection
from onnx_qmoe.planning.quantized_sources import notes_on_sources
from onnx_qmoe.planning.sizes import bytes_by_part, loaded_bytes
from onnx_qmoe.report.records import Cost, DenseSite, Layer, Report, Validation
from onnx_qmoe.rules.graph.nodes import describe
from onnx_qmoe.rules.moe.layer import MoeLayer, Refusal
from onnx_qmoe.text import some_names

_VERDICTS = ("passed", "partial", "failed")  # the best first


def add_notes(report: Report, notes: Iterable[str]) -> None:
    report.notes = list(dict.fromkeys([*report.notes, *notes]))


def describe_selection(selection: Selection, is_folder: bool, report: Report) -> list[Report]:
    """Describes each model that gets rewritten, and returns their reports. Raises if one is refused."""
    parts = [report]
    if is_folder:
        parts = report.models = [Report(report.command, str(plan.loaded.path)) for plan in selection.rewritten]
    for plan, part in zip(selection.rewritten, parts, strict=True):
        describe_plan(plan, part)
    sum_up(report, 0)
    report.notes += selection.notes
    if selection.refusal:
        raise RefusedError(selection.refusal)
    return parts


def describe_plan(plan: Plan, report: Report) -> None:
    analysis = plan.analysis
    report.options, report.bytes_before = plan.settings.recorded(), plan.loaded.nbytes
    describe_layers(analysis.layers, plan.layers, report)
    report.dense = list(map(_dense_row, sharing_weights([e for e in plan.replacements if not e.site.has_experts])))
    report.dense_matrices = len([site for site in analysis.others if not site.looks_up and site not in plan.in_float])
    unmatched = [
        f"--layer-format '{pattern}' matches no layer; `onnx-qmoe inspect` lists their names"
        for pattern, _ in plan.settings.layer_formats
        if not any(layer.matches(pattern) for layer in analysis.layers)
    ]
    add_notes(report, [*plan.notes, *unmatched, *plan.loaded.notes, *analysis.notes])


def describe_output(plan: Plan, output: ir.Model, report: Report) -> None:
    """Adds what depends on the formats, once they are final."""
    add_notes(report, _notes_on_formats(plan))
    report.bytes_by_part = dict(bytes_by_part(output, plan.float_experts))
    report.bytes_loaded = loaded_bytes(output, plan.settings.target)


def _notes_on_formats(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    for layer in plan.layers:
        yield from layer.warnings()
    yield from limit_warnings(settings.target, plan.loaded.model, plan.replacements, settings.max_shard_size)
    yield from notes_on_sources(plan.replacements)
    for reason in dict.fromkeys(plan.in_float.values()):
        names = (site.match.weights_name for site, its in plan.in_float.items() if its == reason)
        yield f"{some_names(names)} left in float: {reason}"
    measured = [each for each in plan.replacements if plan.errors.get(each.site, UNMEASURED).inputs]
    slowed = [each.site.match.name for each in measured if not each.may_round]
    if slowed:
        yield f"{some_names(slowed)}: a slower kernel, since the fastest one's int8 activations cost too much there"


def describe_layers(layers: Sequence[Candidate], replacements: Sequence[Replacement], report: Report) -> None:
    report.layers = list(map(_layer_row, layers))
    for each in replacements:
        report.layers[each.site.index].status = "accepted"
        each.describe_in(report.layers[each.site.index])
    report.cost = sum((group[0].cost() for group in sharing_weights(replacements)), Cost())


def _layer_row(layer: Candidate) -> Layer:
    found = layer.finding
    cost = Cost(bytes_before=found.weight_bytes, bytes_after=found.weight_bytes)
    row = Layer(layer.index, found.name, "refused", describe(found.node), cost)
    if layer.excluded:
        row.status = "excluded"
    if isinstance(found, Refusal):
        row.reason, row.remedy = found.reason, found.remedy
    if isinstance(found, MoeLayer):
        row.form, row.activation = found.form, str(found.activation)
        row.experts, row.top_k = len(found.experts), found.routing.k
        row.hidden, row.intermediate = found.hidden, found.intermediate
    return row


def _dense_row(group: Sequence[Replacement]) -> DenseSite:
    """Describes the sites that share one matrix."""
    lookups = [each.site.looks_up for each in group]
    kind: Any = "product"
    if all(lookups):
        kind = "embedding"
    elif any(lookups):
        kind = "tied"
    found, precision = group[0].site.match, group[0].precision
    rest = found.weight_bytes, group[0].nbytes, group[0].source_format, group[0].is_exact
    return DenseSite(found.weights_name, kind, precision.format.name, precision.block, precision.zero_points, *rest)


def worst_validation(validations: Iterable[Validation | None]) -> Validation | None:
    return max(filter(None, validations), key=lambda each: _VERDICTS.index(each.verdict), default=None)


def sum_up(report: Report, carried_bytes: int, carried: Sequence[Plan] = ()) -> None:
    """Fills a folder's report from those of its models. The `carried` ones are copied as they are."""
    parts = report.models
    if not parts:
        return
    report.layers = [layer for part in parts for layer in part.layers]
    report.cost = sum((part.cost for part in parts), Cost())
    report.dense_matrices = sum(part.dense_matrices for part in parts)
    report.dense = [site for part in parts for site in part.dense]
    sizes = [Counter(part.bytes_by_part) for part in parts]
    sizes += [bytes_by_part(plan.loaded.model, plan.float_experts) for plan in carried]
    report.bytes_by_part = dict(sum(sizes, Counter()))
    if all(part.bytes_loaded for part in parts):
        report.bytes_loaded = sum(part.bytes_loaded or 0 for part in parts)
        report.bytes_loaded += sum(plan.loaded.nbytes for plan in carried)
    report.bytes_before = carried_bytes + sum(part.bytes_before for part in parts)
    report.bytes_after = carried_bytes + sum(part.bytes_after or 0 for part in parts)
    add_notes(report, (note for part in parts for note in part.notes))
    for part in parts:
        if part.layers:
            report.options, report.device = part.options, part.device or report.device
    report.validation = worst_validation(part.validation for part in parts)
