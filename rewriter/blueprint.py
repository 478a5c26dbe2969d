"""What a rewrite of one model will do, decided before any weight is read."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping

from onnx_qmoe.dense import DensePlan, plan_dense
from onnx_qmoe.errors import RefusedError
from onnx_qmoe.files.datafile import ALIGNMENT, INLINE_BELOW
from onnx_qmoe.files.load import Loaded
from onnx_qmoe.files.tensors import tensors_of
from onnx_qmoe.proof.prover import Prover
from onnx_qmoe.qmoe.activations import substitute_error
from onnx_qmoe.qmoe.formats import Precision
from onnx_qmoe.qmoe.plan import Plan, plan_layer
from onnx_qmoe.report import Cost, Layer, Report
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import describe, remembering
from onnx_qmoe.rules.moe.layer import MoeLayer, Refusal
from onnx_qmoe.settings import Settings
from onnx_qmoe.splice import weights_key
from onnx_qmoe.survey import Entry, Survey, survey
from onnx_qmoe.text import plural, size

_BYTES_PER_NODE = 100  # a rough share of the graph file; only the estimate uses it


@dataclasses.dataclass(eq=False)
class Blueprint:
    loaded: Loaded
    settings: Settings
    survey: Survey
    wide: Collection[int] = ()  # the layers that need more range than float16 has
    plans: list[Plan] = dataclasses.field(default_factory=list)
    dense: list[DensePlan] = dataclasses.field(default_factory=list)

    def fixed_precision(self, entry: Entry) -> Precision | None:
        """The last --layer-format that names the layer."""
        return next((p for pattern, p in reversed(self.settings.layer_formats) if entry.matches(pattern)), None)

    def plan(self, entry: Entry, precision: Precision) -> Plan:
        settings = self.settings
        return plan_layer(entry, settings.target, precision, settings.method != "rtn", entry.index in self.wide)

    def make_plans(self, chosen: Mapping[int, Precision] | None = None) -> None:
        self.plans = []
        for entry in self.survey.accepted:
            precision = self.fixed_precision(entry) or (chosen or {}).get(entry.index, self.settings.precision)
            try:
                self.plans.append(self.plan(entry, precision))
            except Mismatch as mismatch:
                entry.refuse(mismatch)

    def distinct_plans(self) -> list[Plan]:
        """One for each set of weights that is stored."""
        if len({plan.layer.aliases for plan in self.plans}) == len(self.plans):
            return self.plans
        return list({weights_key(plan): plan for plan in reversed(self.plans)}.values())[::-1]

    def output_bytes(self, at_most: bool = False) -> int:
        """An estimate, or a bound."""
        nbytes, stored = self.loaded.nbytes, self.loaded.model.graph.initializers
        for plan in self.distinct_plans():
            nbytes += plan.nbytes - plan.layer.weight_bytes
        if at_most:  # the graph is taken not to shrink, and each new or moved tensor may waste its alignment
            moved = [tensor for tensor in tensors_of(self.loaded.model) if tensor.nbytes >= INLINE_BELOW]
            gone = sum(len(plan.layer.aliases) for plan in self.distinct_plans())
            biases = sum(
                4 * len(p.layer.experts) * (p.shapes[0][0] + p.hidden) for p in self.plans if p.layer.experts[0].up.bias
            )
            nbytes += biases + ALIGNMENT * (max(0, len(moved) - gone) + 8 * len(self.plans) + len(self.dense))
        else:
            nbytes -= _BYTES_PER_NODE * sum(len(plan.layer.region.nodes) for plan in self.plans if plan.layer.region)
        for each in {each.weights: each for each in self.dense}.values():
            # A head that shares the embedding's table leaves it in the file.
            users = [node for name in each.weights if name in stored for node in stored[name].consumers()]
            is_tied = any(node.op_type == "Gather" for node in users)
            nbytes += each.nbytes - (0 if is_tied else each.product.matrices[0].nbytes)
        return max(nbytes, sum(plan.nbytes for plan in self.distinct_plans()))

    def describe_in(self, report: Report) -> None:
        plans = {plan.entry.index: plan for plan in self.plans}
        report.options = self.settings.recorded()
        report.bytes_before = self.loaded.nbytes
        report.layers = [describe_layer(entry, plans.get(entry.index)) for entry in self.survey.entries]
        report.cost = sum((plan.cost() for plan in self.distinct_plans()), Cost())
        report.dense_matrices = len(self.dense)
        report.notes = list(dict.fromkeys([*report.notes, *self._notes()]))

    def _notes(self) -> list[str]:
        settings = self.settings
        notes = [warning for plan in self.plans for warning in plan.precision.warnings(settings.target)]
        notes += [
            f"{found.name}: {size(found.weight_bytes)} of routed attention are no MoE MLP, and stay in float"
            for found in self.survey.attention
        ]
        dense_weights = [name for each in self.dense for name in each.weights]
        for option, patterns in (("--exclude", settings.exclude), ("--layer-format", dict(settings.layer_formats))):
            for pattern in patterns:
                if not any(entry.matches(pattern) for entry in self.survey.entries) and not dense_weights:
                    notes.append(f"{option} '{pattern}' matches no layer; `onnx-qmoe inspect` lists their names")
        return notes

    def refusal(self) -> str | None:
        """Why nothing may be written, if that is so."""
        refused = sum(entry.is_refused for entry in self.survey.entries)
        if not self.survey.entries:
            return self.survey.why_empty
        if not self.plans and not refused:
            return "--exclude leaves no layer to rewrite"
        if refused and (not self.plans or not self.settings.allow_partial):
            first = next(entry for entry in self.survey.entries if entry.is_refused)
            assert isinstance(first.finding, Refusal)
            rest = "; --allow-partial rewrites the others" if self.plans else ""
            counted = f"{refused} of {plural(len(self.survey.entries), 'MoE layer')} refused{rest}"
            return f"{counted}. Layer {first.index}: {first.finding.reason}"
        return None

    def require_go_ahead(self, report: Report) -> None:
        self.describe_in(report)
        if reason := self.refusal():
            raise RefusedError(reason, report)


def draw_up(loaded: Loaded, settings: Settings, prover: Prover, wide: Collection[int] = ()) -> Blueprint:
    blueprint = Blueprint(loaded, settings, survey(loaded.model, prover, settings.exclude), wide)
    blueprint.make_plans()
    if settings.dense:
        with remembering(blueprint.survey.memos):
            blueprint.dense = plan_dense(loaded.model, blueprint.survey, settings)
    return blueprint


def describe_layer(entry: Entry, plan: Plan | None) -> Layer:
    found = entry.finding
    cost = plan.cost() if plan else Cost(bytes_before=found.weight_bytes, bytes_after=found.weight_bytes)
    row = Layer(entry.index, found.name, "accepted", describe(found.node), cost)
    row.status = "excluded" if entry.excluded else "accepted" if plan else "refused"
    if isinstance(found, Refusal):
        row.reason, row.remedy = found.reason, found.remedy
    if isinstance(found, MoeLayer):
        row.form, row.activation = found.form, str(found.activation)
        row.experts, row.top_k = len(found.experts), found.routing.k
        row.hidden, row.intermediate = found.hidden, found.intermediate
    if plan:
        row.padded_hidden, row.padded_intermediate = plan.hidden, plan.intermediate
        row.format, row.block_size = plan.precision.format.name, plan.precision.block or "channel"
        row.zero_points, row.dtype = plan.precision.zero_points, plan.dtype.numpy().name
        row.substitute_error = substitute_error(plan.layer.activation, plan.activation)
        row.skipped_probes = list(entry.proof.skipped)
    return row
