"""What a rewrite of one model will do, decided before any weight is read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnx_qmoe.errors import RefusedError
from onnx_qmoe.io.datafile import INLINE_BELOW, DataFile, aligned
from onnx_qmoe.io.load import Loaded, serialize
from onnx_qmoe.io.tensors import tensors_of
from onnx_qmoe.ops.qmoe.site import MoeSite, QmoeReplacement
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.splice import Ready, Splice, sharing_weights
from onnx_qmoe.planning.candidates import Analysis, Candidate
from onnx_qmoe.planning.fragility import UNMEASURED, SiteErrors, fastest_borne, worst_of
from onnx_qmoe.planning.limits import limit_warnings, why_unloadable
from onnx_qmoe.planning.quantized_sources import (
    asked_precision,
    grid_to_keep,
    notes_on_sources,
    precision_for,
    target_for,
)
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.planning.sizes import bytes_by_part, loaded_bytes
from onnx_qmoe.quantization.device import Device, choose_device
from onnx_qmoe.report.records import Cost, DenseSite, Layer, Report
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import describe
from onnx_qmoe.rules.moe.layer import MoeLayer, Refusal
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Kernel
from onnx_qmoe.text import plural, some_names

_BYTES_PER_NODE = 100  # a rough share of the graph file; only the estimate uses it
_METADATA_BYTES, _LONGEST_NAME = 4096, 255
_MOST_GLUE_BYTES = 2048  # that another format may add to a site: padding, zero points, or nodes no longer merged


class Plan:
    """`wide` are the layers that need more range than float16 has."""

    def __init__(self, loaded: Loaded, analysis: Analysis, settings: Settings, wide: Collection[int] = ()) -> None:
        self.loaded, self.analysis, self.settings, self.wide = loaded, analysis, settings, wide
        self.replacements: list[Replacement] = []
        self.errors: dict[Site, SiteErrors] = {}  # no kernel is asked to round the input of a site that has none
        self._in_float: dict[Site, str] = {}  # with the reason
        self._notes: list[str] = []
        grids = list(filter(None, (grid_to_keep(layer.site, settings) for layer in analysis.layers if layer.site)))
        if grids and settings.target_is_auto and settings.target.wider:
            settings = self.settings = dataclasses.replace(settings, target=target_for(grids, settings.target))
        if settings.target_is_auto and settings.target.wider and (obstacle := self._obstacle()):
            self.settings = dataclasses.replace(settings, target=settings.target.wider)
            if self._obstacle():
                self.settings = settings
            else:
                self._notes.append(f"the target is {self.settings.target.name}, not {settings.target.name}: {obstacle}")
        self.choose({})

    def _obstacle(self) -> str | None:
        """Why the target cannot run one of the layers."""
        for site in (layer.site for layer in self.analysis.layers if layer.site):
            try:
                self.replacement(site, self.fixed_precision(site) or self.usual_precision(site))
            except Mismatch as mismatch:
                return mismatch.reason
        return None

    @property
    def layers(self) -> list[QmoeReplacement]:
        return [each for each in self.replacements if isinstance(each, QmoeReplacement)]

    def usual_precision(self, site: Site) -> Precision:
        """Experts that are block-quantized already keep their grid, unless the user asks for another."""
        grid, settings = grid_to_keep(site, self.settings), self.settings
        if not isinstance(site, MoeSite):
            return self._usual_dense_precision(site)
        if grid is not None:
            return precision_for(grid, settings.target, settings.precision)
        return asked_precision(site, settings)

    def fixed_precision(self, site: Site) -> Precision | None:
        """What --dense or the last --layer-format that names the site asks for."""
        if not isinstance(site, MoeSite):
            return self.settings.matmul_precision
        layer = self.analysis.layers[site.index]
        return next((p for pattern, p in reversed(self.settings.layer_formats) if layer.matches(pattern)), None)

    def replacement(self, site: Site, precision: Precision) -> Replacement:
        planned = self._as_asked(site, precision)
        if not self.errors.get(site, UNMEASURED).inputs:
            return planned
        return fastest_borne(planned, self.errors[site], functools.partial(self._as_asked, site))

    def _usual_dense_precision(self, site: Site) -> Precision:
        """int8, in the longest block at which it bears the fast kernel. int4 is for sites measured to bear it."""
        target, errors = self.settings.target, self.errors.get(site, UNMEASURED)
        in_int8 = [each for each in target.matmul_precisions() if each.format.bits == 8]
        fast = [each for each in in_int8 if errors.bears(Kernel(each, target.matmul_accuracy_level, False), target)]
        return (fast or in_int8)[0]

    def _as_asked(self, site: Site, precision: Precision) -> Replacement:
        is_wide = isinstance(site, MoeSite) and site.index in self.wide
        narrows = site.stored_grid is None  # else its scales are kept as they are
        return site.plan(self.settings.target, precision, self.settings.method != "rtn", is_wide, narrows)

    def choose(self, chosen: Mapping[Site, Precision]) -> None:
        """Give each site its fixed precision, else the chosen one, else the usual one."""
        self.replacements = []
        others = [site for site in self.analysis.others if site not in self._in_float]
        for site in [*(layer.site for layer in self.analysis.layers if layer.site), *others]:
            precision = self.fixed_precision(site) or chosen.get(site) or self.usual_precision(site)
            try:
                self.replacements.append(self.replacement(site, precision))
            except Mismatch as mismatch:
                self.analysis.layers[site.index].refuse(mismatch)

    @property
    def may_round(self) -> bool:
        """Whether a kernel may round the input of a site, in the format that it has or in one that it may get."""
        kernels = [dataclasses.replace(each, may_round=True) for each in self.replacements]
        if self.settings.measures:
            kernels += [dataclasses.replace(each, precision=Precision(FORMATS["int8"], 64)) for each in self.layers]
        return any(each.input_block() for each in kernels)

    def heed(self, errors: Mapping[Site, SiteErrors]) -> None:
        """Plans every site again, for what rounding was measured to cost it."""
        for group in sharing_weights(self.replacements):
            found = [errors[each.site] for each in group if each.site in errors]
            if not found:
                continue
            sites, worst = [each.site for each in group], worst_of(found)
            self.errors |= dict.fromkeys(sites, worst)
            if not worst.bears_weights_in(group[0].precision):
                self.leave_in_float(sites, f"{group[0].precision.format.name} weights change its result too much")
        self.choose({})

    def leave_in_float(self, sites: Collection[Site], reason: str) -> None:
        """For sites outside the experts. It takes effect with the next `choose`."""
        self._in_float |= dict.fromkeys(sites, reason)
        vars(self).pop("bytes_beside_the_codes", None)

    def spliced(self, device: Device, ready: Mapping[Site, Ready] | None = None) -> Splice:
        splice = Splice(self.loaded.model, self.replacements, device, self.analysis.tables)
        splice.apply(self.analysis.memos, ready)
        return splice

    def output_bytes(self) -> int:
        """A quick estimate."""
        written = sum(group[0].nbytes for group in sharing_weights(self.replacements))
        freed = {each.site.match.aliases: each.site.freed_bytes for each in self.replacements if each.site.freed_bytes}
        regions = filter(None, (layer.site.match.region for layer in self.layers))
        graph = _BYTES_PER_NODE * sum(len(region.nodes) for region in regions)
        return max(self.loaded.nbytes + written - sum(freed.values()) - graph, written)

    def draft(self) -> tuple[ir.Model, int]:
        """The output without any of its data, and its bytes but for the metadata."""
        model, data = self.spliced(choose_device("cpu")).model, DataFile(Path("model.onnx.data"))
        data.lay_out(model)
        return model, data.nbytes + serialize(model).ByteSize()

    @functools.cached_property
    def bytes_beside_the_codes(self) -> int:
        """A bound, whatever formats the sites get and whatever the output is called."""
        splice = self.spliced(choose_device("cpu"))
        codes = {id(output.tensor) for job in splice.jobs for output in job.outputs.values()}
        tensors = [tensor for tensor in tensors_of(splice.model) if tensor.dtype != ir.DataType.STRING]
        large = [tensor for tensor in tensors if tensor.nbytes >= INLINE_BELOW and id(tensor) not in codes]
        DataFile(Path("data")).lay_out(splice.model)
        graph = serialize(splice.model).ByteSize() + _METADATA_BYTES
        graph += _LONGEST_NAME * (len(large) + len(codes)) + _MOST_GLUE_BYTES * len(self.replacements)
        return graph + sum(aligned(tensor.nbytes) for tensor in large)

    def describe_output(self, output: ir.Model, report: Report) -> None:
        """Once the formats are final."""
        report.notes = list(dict.fromkeys([*report.notes, *self._notes_on_formats()]))
        report.bytes_by_part = dict(bytes_by_part(output, self.float_experts))
        report.bytes_loaded = loaded_bytes(output, self.settings.target)

    @property
    def float_experts(self) -> set[str]:
        """The names of the weights of the layers that stay as they are."""
        return {name for layer in self.analysis.layers if not layer.site for name in layer.finding.aliases}

    def describe_in(self, report: Report) -> None:
        report.options, report.bytes_before = self.settings.recorded(), self.loaded.nbytes
        describe_layers(report, self.analysis.layers, self.layers)
        report.dense = _dense_rows(self.replacements)
        report.dense_matrices = sum(not site.looks_up for site in self.analysis.others if site not in self._in_float)
        notes = [
            f"--layer-format '{pattern}' matches no layer; `onnx-qmoe inspect` lists their names"
            for pattern, _ in self.settings.layer_formats
            if not any(layer.matches(pattern) for layer in self.analysis.layers)
        ]
        notes += self.loaded.notes
        report.notes = list(dict.fromkeys([*report.notes, *self._notes, *notes, *self.analysis.notes]))

    def _notes_on_formats(self) -> Iterator[str]:
        settings = self.settings
        for layer in self.layers:
            yield from layer.target.warnings(layer.precision)
            yield from (detour.description for detour in layer.detours())
        yield from limit_warnings(settings.target, self.loaded.model, self.replacements, settings.max_shard_size)
        yield from notes_on_sources(self.replacements)
        for reason in dict.fromkeys(self._in_float.values()):
            names = (site.match.weights_name for site, its in self._in_float.items() if its == reason)
            yield f"{some_names(names)} left in float: {reason}"
        measured = [each for each in self.replacements if self.errors.get(each.site, UNMEASURED).inputs]
        slowed = [each.site.match.name for each in measured if not each.may_round]
        if slowed:
            yield f"{some_names(slowed)}: a slower kernel, since the fastest one's int8 activations cost too much there"

    def refusal(self) -> str | None:
        """Why nothing may be written, if that is so."""
        refused = [(layer.index, layer.refusal.reason) for layer in self.analysis.layers if layer.refusal]
        if not self.analysis.layers:
            return self.analysis.why_empty
        if not self.layers and not refused:
            return "--exclude leaves no layer to rewrite"
        if refused and (not self.layers or not self.settings.allow_partial):
            rest = "; --allow-partial rewrites the others" if self.layers else ""
            counted = f"{len(refused)} of {plural(len(self.analysis.layers), 'MoE layer')} refused{rest}"
            return f"{counted}. Layer {refused[0][0]}: {refused[0][1]}"
        return why_unloadable(self.settings.target, self.loaded.model)

    def require_go_ahead(self, report: Report) -> None:
        self.describe_in(report)
        if reason := self.refusal():
            raise RefusedError(reason, report)


def describe_layers(report: Report, layers: Sequence[Candidate], replacements: Sequence[QmoeReplacement]) -> None:
    report.layers = list(map(_row, layers))
    for each in replacements:
        report.layers[each.site.index].status = "accepted"
        each.describe_in(report.layers[each.site.index])
    report.cost = sum((group[0].cost() for group in sharing_weights(replacements)), Cost())


def _dense_rows(replacements: Sequence[Replacement]) -> list[DenseSite]:
    rows = []
    for first, *others in sharing_weights([each for each in replacements if not isinstance(each.site, MoeSite)]):
        kind: Any = "embedding" if first.site.looks_up else "product"
        if any(each.site.looks_up != first.site.looks_up for each in others):
            kind = "tied"
        found, precision = first.site.match, first.precision
        sizes = found.weight_bytes, first.nbytes
        name = found.weights_name
        rows.append(DenseSite(name, kind, precision.format.name, precision.block, precision.zero_points, *sizes))
    return rows


def _row(layer: Candidate) -> Layer:
    found = layer.finding
    cost = Cost(bytes_before=found.weight_bytes, bytes_after=found.weight_bytes)
    row = Layer(layer.index, found.name, "excluded" if layer.excluded else "refused", describe(found.node), cost)
    if isinstance(found, Refusal):
        row.reason, row.remedy = found.reason, found.remedy
    if isinstance(found, MoeLayer):
        row.form, row.activation = found.form, str(found.activation)
        row.experts, row.top_k = len(found.experts), found.routing.k
        row.hidden, row.intermediate = found.hidden, found.intermediate
    return row
