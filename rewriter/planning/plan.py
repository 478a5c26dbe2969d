"""What a rewrite of one model will do, decided before any weight is read."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from onnx_qmoe.io.datafile import INLINE_BELOW, DataFile, aligned
from onnx_qmoe.io.load import Loaded, serialize
from onnx_qmoe.io.tensors import tensors_of
from onnx_qmoe.ops.qmoe.node import readable_nodes
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.ops.splice import Ready, Splice, sharing_weights
from onnx_qmoe.planning.candidates import Analysis
from onnx_qmoe.planning.fragility import UNMEASURED, SiteErrors, fastest_borne, worst_of
from onnx_qmoe.planning.limits import why_unloadable
from onnx_qmoe.planning.quantized_sources import expert_precision, kept_matmul_precision
from onnx_qmoe.planning.settings import Settings
from onnx_qmoe.quantization.device import Device, choose_device
from onnx_qmoe.targets.formats import FORMATS, Precision
from onnx_qmoe.targets.target import Kernel
from onnx_qmoe.text import plural

_BYTES_PER_NODE = 100  # a rough share of the graph file; only the estimate uses it
_METADATA_BYTES, _LONGEST_NAME = 4096, 255
_MOST_GLUE_BYTES = 2048  # that another format may add to a site: padding, zero points, or nodes no longer merged


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A plan never changes: what is measured later gives a new one. `make_plan` makes the first."""

    loaded: Loaded
    analysis: Analysis
    settings: Settings
    wide: frozenset[int] = frozenset()  # the layers that need more range than float16 has
    notes: tuple[str, ...] = ()
    formats: Mapping[Site, Precision] = dataclasses.field(default_factory=dict)  # as a budget chose them
    errors: Mapping[Site, SiteErrors] = dataclasses.field(default_factory=dict)  # without any, no input is rounded
    in_float: Mapping[Site, str] = dataclasses.field(default_factory=dict)  # with the reason
    # Shared with the plans that are made from this one, so that a size which one accepts holds for all.
    _sizes: dict[frozenset[Site], int] = dataclasses.field(default_factory=dict)

    def with_formats(self, formats: Mapping[Site, Precision]) -> Plan:
        return dataclasses.replace(self, formats=formats)

    def leaving_in_float(self, sites: Mapping[Site, str]) -> Plan:
        """Takes sites outside the experts out of the plan, each for a reason."""
        return dataclasses.replace(self, formats={}, in_float={**self.in_float, **sites})

    def with_errors(self, measured: Mapping[Site, SiteErrors]) -> Plan:
        """Plans every site again, for what rounding was measured to cost it."""
        errors, fragile = dict(self.errors), dict[Site, str]()
        for group in sharing_weights(self.replacements):
            found = [measured[each.site] for each in group if each.site in measured]
            if not found:
                continue
            sites, worst = [each.site for each in group], worst_of(found)
            errors |= dict.fromkeys(sites, worst)
            if not worst.bears_weights_in(group[0].precision):
                fragile |= dict.fromkeys(sites, f"{group[0].precision.format.name} weights change its result too much")
        return dataclasses.replace(self, errors=errors).leaving_in_float(fragile)

    @functools.cached_property
    def replacements(self) -> list[Replacement]:
        return [self.planned(site) for site in self.analysis.sites if site not in self.in_float]

    @property
    def layers(self) -> list[Replacement]:
        return [each for each in self.replacements if each.site.has_experts]

    def planned(self, site: Site) -> Replacement:
        """Gives a site its fixed precision, else the chosen one, else the usual one. Raises Mismatch."""
        return self.replacement(site, self.fixed_precision(site) or self.formats.get(site) or self._usual(site))

    def fixed_precision(self, site: Site) -> Precision | None:
        """Returns what --dense, or the last --layer-format that names the site, asks for."""
        if not site.has_experts:
            asked = self.settings.matmul_precision
            return asked and (kept_matmul_precision(site, self.settings) or asked)
        for pattern, precision in reversed(self.settings.layer_formats):
            if self.analysis.layers[site.index].matches(pattern):
                return precision
        return None

    def _usual(self, site: Site) -> Precision:
        if site.has_experts:
            return expert_precision(site, self.settings)
        kept = kept_matmul_precision(site, self.settings)
        if kept is not None:
            return kept
        # int8, in the longest block at which it bears the fast kernel. int4 is for sites that are measured to bear it.
        target, errors = self.settings.target, self.errors.get(site, UNMEASURED)
        in_int8 = [each for each in target.matmul_precisions() if each.format.bits == 8]
        fast = [each for each in in_int8 if errors.bears(Kernel(each, target.matmul_accuracy_level, False), target)]
        return (fast or in_int8)[0]

    def replacement(self, site: Site, precision: Precision) -> Replacement:
        """Plans a site in a precision, with the fastest kernel that it bears. Raises Mismatch."""
        as_asked = self._as_asked(site, precision)
        if not self.errors.get(site, UNMEASURED).inputs:
            return as_asked
        return fastest_borne(as_asked, self.errors[site], functools.partial(self._as_asked, site))

    def _as_asked(self, site: Site, precision: Precision) -> Replacement:
        is_wide = site.has_experts and site.index in self.wide
        narrows = site.stored_grid is None  # else its scales are kept as they are
        return site.plan(self.settings.target, precision, self.settings.method != "rtn", is_wide, narrows)

    @property
    def may_round(self) -> bool:
        """Whether a kernel may round the input of a site, in the format that it has or in one that it may get."""
        kernels = [dataclasses.replace(each, may_round=True) for each in self.replacements]
        if self.settings.measures:
            kernels += [dataclasses.replace(each, precision=Precision(FORMATS["int8"], 64)) for each in self.layers]
        return any(each.input_block() for each in kernels)

    @property
    def float_experts(self) -> set[str]:
        """The names of the weights of the layers that stay as they are."""
        return {name for layer in self.analysis.layers if not layer.site for name in layer.finding.aliases}

    def refusal(self) -> str | None:
        """Says why nothing may be written, if that is so."""
        candidates = self.analysis.layers
        refused = [(layer.index, layer.refusal.reason) for layer in candidates if layer.refusal]
        if not candidates:
            return self.analysis.why_empty
        if not self.layers and not refused:
            return "--exclude leaves no layer to rewrite"
        if not refused or (self.layers and self.settings.allow_partial):
            return why_unloadable(self.settings.target, self.loaded.model)
        counted = f"{len(refused)} of {plural(len(candidates), 'MoE layer')} refused"
        if self.layers:
            counted += "; --allow-partial rewrites the others"
        return f"{counted}. Layer {refused[0][0]}: {refused[0][1]}"

    def spliced(self, device: Device, ready: Mapping[Site, Ready] | None = None) -> Splice:
        """Builds the output's graph. Its weights are quantized when they are read, unless they are `ready`."""
        splice = Splice(self.loaded.model, self.replacements, device, self.analysis.tables)
        splice.apply(self.analysis.memos, ready)
        return splice

    @property
    def code_bytes(self) -> int:
        return sum(group[0].nbytes for group in sharing_weights(self.replacements))

    def output_bytes(self) -> int:
        """Estimates the output's size quickly."""
        freed = {each.site.match.aliases: each.site.freed_bytes for each in self.replacements if each.site.freed_bytes}
        graph = _BYTES_PER_NODE * sum(len(each.site.replaced_nodes) for each in self.replacements)
        return self.code_bytes + max(self.loaded.nbytes - sum(freed.values()) - graph, 0)

    def draft(self) -> tuple[ir.Model, int]:
        """Returns the output without any of its data, and its bytes but for the metadata."""
        model, data = self.spliced(choose_device("cpu")).model, DataFile(Path("model.onnx.data"))
        data.lay_out(model)
        return model, data.nbytes + serialize(model).ByteSize()

    @property
    def bytes_beside_the_codes(self) -> int:
        """A bound that holds whatever formats the sites get, and whatever the output is called."""
        key = frozenset(self.in_float)
        if key not in self._sizes:
            offloads = self.settings.may_offload and self.settings.target.can_offload
            splice = self.spliced(choose_device("cpu"))
            self._sizes[key] = _bytes_beside_the_codes(splice, len(self.replacements), offloads)
        return self._sizes[key]


def _bytes_beside_the_codes(splice: Splice, sites: int, offloads: bool) -> int:
    codes = {id(output.tensor) for job in splice.jobs for output in job.outputs.values()}
    tensors = [tensor for tensor in tensors_of(splice.model) if tensor.dtype != ir.DataType.STRING]
    large = [tensor for tensor in tensors if tensor.nbytes >= INLINE_BELOW and id(tensor) not in codes]
    DataFile(Path("data")).lay_out(splice.model)
    graph = serialize(splice.model).ByteSize() + _METADATA_BYTES
    graph += _LONGEST_NAME * (len(large) + len(codes)) + _MOST_GLUE_BYTES * sites
    if offloads:  # a folder then has a resident graph too, and 4 bytes for each expert's rank
        graph += graph + 4 * sum(layer.experts for layer in readable_nodes(splice.model, has_data=False))
    return graph + sum(aligned(tensor.nbytes) for tensor in large)
