"""Puts the replacements into a copy of the graph. Only biases are read: the jobs say what is left to fill."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.cupy_kernels.arrays import Packed
from onnx_qmoe.editing.builder import Builder, unused_prefix
from onnx_qmoe.editing.copying import ModelCopy, live_nodes, remove_made_dead
from onnx_qmoe.errors import RefusedError
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.ops.merging import merged_siblings
from onnx_qmoe.ops.qmoe.guards import add_guard
from onnx_qmoe.ops.rotary import Table
from onnx_qmoe.ops.site import Projection, Replacement, Site
from onnx_qmoe.quantization.device import Device
from onnx_qmoe.quantization.jobs import Job, declare, matrices_of
from onnx_qmoe.quantization.stream import not_finite, stream
from onnx_qmoe.rules.graph.constants import stored
from onnx_qmoe.rules.graph.walks import Memos, remembering
from onnx_qmoe.targets import target_that

_COARSE_SCALE = 2.0**-18  # float16 keeps fewer than 7 bits of a scale below this

# For a site whose codes are known already: (projection, expert) -> that matrix.
Ready = Callable[[int, int], Packed]


def _bias(projection: Projection) -> np.ndarray | None:
    """Read the padded [experts, N] biases, or return None if all are zero."""
    if all(linear.operand_bias is None for linears in projection.linears for linear in linears):
        return None
    rows, scheme = projection.shape[0], projection.scheme
    bias = np.zeros((len(projection.linears), rows), np.float32)
    for row, linears in zip(bias, projection.linears, strict=True):
        for number, linear in enumerate(linears):
            if linear.bias is not None:
                row[scheme.rows_of_part(number, len(linears), rows)][: linear.shape[0]] = read_weight(linear.bias)
        if not np.isfinite(row).all():
            raise not_finite([linear.bias for linear in linears if linear.bias is not None])
    if not bias.any():
        return None
    return bias


def _jobs_of(replacement: Replacement, ready: Ready | None) -> list[Job]:
    if replacement.keeps_codes:
        ready = replacement.stored_matrix
    return [
        Job(matrices_of(linears, scheme), shape, scheme, ready and functools.partial(ready, which))
        for which, (_, linears, shape, scheme) in enumerate(replacement.projections)
    ]


def sharing_weights(replacements: Sequence[Replacement]) -> list[list[Replacement]]:
    """Group the replacements that can store one set of tensors between them."""
    if len({each.projections[0].linears[0][0].key for each in replacements}) == len(replacements):
        return [[each] for each in replacements]
    groups: dict[Hashable, list[Replacement]] = {}
    for each in replacements:
        groups.setdefault(each.weights_key, []).append(each)
    return list(groups.values())


class _Declared(NamedTuple):
    tensors: list[dict[str, ir.Value]]  # for each projection
    jobs: list[list[Job]]  # for each replacement that has rows in them


class Splice:
    """A copy of a model that takes the replacements. The original stays as it is, for calibration and validation."""

    def __init__(
        self,
        original: ir.Model,
        replacements: Sequence[Replacement],
        device: Device,
        tables: Mapping[ir.Value, Table] | None = None,
    ) -> None:
        inputs = {each.site.y.producer(): each.site.inputs for each in replacements}
        cuts = {node: values for node, values in inputs.items() if node is not None}
        self.copy = ModelCopy(original, cuts)
        self.model = self.copy.model
        self._replacements, self._device, self._prefix = replacements, device, unused_prefix(original, "qmoe")
        self._tables = tables or {}
        self._jobs: dict[Site, list[Job]] = {}
        self._overflowing_biases: set[Site] = set()

    @property
    def jobs(self) -> list[Job]:
        return list(dict.fromkeys(job for each in self._replacements for job in self._jobs[each.site]))

    def apply(self, memos: Memos | None = None, ready: Mapping[Site, Ready] | None = None) -> None:
        """Write the replacements' nodes. `memos` are what the rules know of the original, such as its shapes."""
        were_live = live_nodes(self.model)
        with remembering(memos):
            self._replace_sites(ready or {})
            self._replace_tables()
        remove_made_dead(self.model, were_live)
        misreaders = {provider for each in self._replacements for provider in each.misreaders()}
        if misreaders:
            add_guard(self.model, self._replacements[0].target, misreaders)

    def _replace_sites(self, ready: Mapping[Site, Ready]) -> None:
        first_of = {each: group[0] for group in sharing_weights(self._replacements) for each in group}
        merged = merged_siblings(self._replacements, first_of)
        declared: dict[tuple[Replacement, ...], _Declared] = {}
        # The order of the tensors in the file: the layers from the last to the first, and then the rest.
        layers = [each for each in reversed(self._replacements) if each.site.has_experts]
        for each in dict.fromkeys([*layers, *self._replacements]):
            build = Builder(self.model, f"{self._prefix}{each.site.name}/", self.copy.values)
            members: Sequence[Replacement] = [each]
            emit = each.emit
            if each in merged:
                members, emit = merged[each].members, functools.partial(merged[each].emit, member=each)
            owners = tuple(first_of[member] for member in members)
            if owners not in declared:
                declared[owners] = self._declare(build, members, ready)
            tensors, jobs = declared[owners]
            self._jobs[each.site] = jobs[members.index(each)]
            build.replace(each.site.y, emit(build, tensors))

    def _replace_tables(self) -> None:
        for number, (value, table) in enumerate(self._tables.items()):
            tensor = stored(value)
            if tensor is not None and value in self.copy.values:
                build = Builder(self.model, f"{self._prefix}rotary{number}/", self.copy.values)
                build.replace_stored(value, build.cast(table.emit(build), tensor.dtype))

    def _fill(self, job: Job) -> None:
        """Quantize into a model that stays in memory. By now its graph is fixed, so a wider type is no way out."""
        stream([job], [], self._device, None)
        largest = job.largest_scales.max()
        if job.scheme.scale_type == np.float16 and (np.isinf(largest) or 0 < largest < _COARSE_SCALE):
            name = job.outputs["codes"].tensor.name
            wider = target_that(lambda target: all("float32" in each.types for each in target.providers))
            raise RefusedError(
                f"the scales of '{name}' do not fit float16; use onnx_qmoe.rewrite, or target='{wider.name}'"
            )

    def _declare(self, build: Builder, members: Sequence[Replacement], ready: Mapping[Site, Ready]) -> _Declared:
        """Declare one replacement's tensors, or those that hold the rows of several."""
        first = members[0]
        declared = _Declared([], [_jobs_of(each, ready.get(each.site)) for each in members])
        for which, projection in enumerate(first.projections):
            jobs = [own[which] for own in declared.jobs]
            shape = sum(job.shape[0] for job in jobs), projection.shape[1]
            tensors: dict[str, ir.TensorProtocol] = {
                name: declare(jobs, name, first.declared_shape(name, dims, projection), dtype, self._fill)
                for name, (dims, dtype) in projection.scheme.arrays(first.experts, shape).items()
            }
            bias = _bias(projection)
            if bias is not None:
                with np.errstate(over="ignore"):
                    tensors["bias"] = ir.Tensor(bias.astype(first.dtype.numpy()), first.dtype)
                if not np.isfinite(tensors["bias"].numpy()).all():
                    self._overflowing_biases.add(first.site)
            values = {name: build.initializer(projection.prefix + name, tensor) for name, tensor in tensors.items()}
            declared.tensors.append(values)
        return declared

    def beyond_float16(self) -> set[int]:
        """List the layers whose scales or biases float16 cannot hold. The jobs must be done."""
        found = self._overflowing_biases | {site for site, jobs in self._jobs.items() if _scales_exceed_float16(jobs)}
        return {site.index for site in found if site.has_experts}


def _scales_exceed_float16(jobs: Sequence[Job]) -> bool:
    """Whether a site has float16 scales that overflow, or that are too coarse in an expert that matters."""
    scheme = jobs[0].scheme
    if not scheme.codec.is_integer or scheme.scale_type != np.float16:
        return False
    scales = np.array([job.largest_scales for job in jobs])
    with np.errstate(invalid="ignore"):
        strength = scales.prod(axis=0)
    if not np.isfinite(strength).all():
        return True
    # A dead expert's scales may underflow: it adds nothing either way.
    matters = (strength > 0) & (strength >= 0.01 * strength.max())
    return bool((matters & (scales.min(axis=0) < _COARSE_SCALE)).any())
