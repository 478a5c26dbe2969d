"""Carries out the plans on a graph. No weight is read but the biases: the jobs say what is left to fill."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_qmoe.builder import Builder, live_nodes, remove_made_dead, unused_prefix
from onnx_qmoe.cupy_kernels.scheme import Packed
from onnx_qmoe.dense import DensePlan, declare_dense, emit_dense
from onnx_qmoe.errors import RefusedError
from onnx_qmoe.files.arrays import read_weight
from onnx_qmoe.garbage import paused_gc
from onnx_qmoe.jobs import Job, operator_shape
from onnx_qmoe.machine import Device
from onnx_qmoe.qmoe.emit import INPUTS, emit
from onnx_qmoe.qmoe.plan import Plan
from onnx_qmoe.rules.graph.nodes import Memos, remembering
from onnx_qmoe.rules.graph.views import Weight
from onnx_qmoe.rules.moe.layer import Linear
from onnx_qmoe.stream import not_finite, stream
from onnx_qmoe.version import __version__

METADATA_KEY = "onnx_qmoe"
METADATA_VERSION = 1
_COARSE_SCALE = 2.0**-18  # float16 keeps fewer than 7 bits of a scale below this

# For a layer whose codes are known already: (0 for fc1 or 1 for fc2, expert) -> that matrix.
Ready = Callable[[int, int], Packed]


def record(model: ir.Model, options: Mapping[str, Any]) -> None:
    content = {"metadata_version": METADATA_VERSION, "version": __version__, "options": options}
    model.metadata_props[METADATA_KEY] = json.dumps(content, sort_keys=True)


def recorded_options(model: ir.Model) -> dict[str, Any]:
    try:
        return dict(json.loads(model.metadata_props[METADATA_KEY])["options"])
    except (KeyError, TypeError, ValueError):
        return {}


def weights_key(plan: Plan) -> Hashable:
    """Equal for layers that can share their quantized weights, as the branches of an If do."""
    linears = (linear for expert in plan.layer.experts for linear in expert.linears)
    keys = (
        (linear.operand.key, linear.operand_bias and linear.operand_bias.key, str(linear.rows)) for linear in linears
    )
    return plan.scheme, plan.shapes, *keys


def _matrix_parts(linears: Sequence[Linear], interleave: bool) -> list[Weight]:
    """Gate and up rows that already alternate are read as the one matrix that they are."""
    alternate = [linear.rows for linear in linears] == [slice(0, None, 2), slice(1, None, 2)]
    if interleave and alternate and linears[0].operand.key == linears[1].operand.key:
        return [linears[0].operand]
    return [linear.matrix for linear in linears]


def _bias(plan: Plan, which: int) -> np.ndarray | None:
    parts = [plan.parts(expert)[which] for expert in plan.layer.experts]
    if all(linear.operand_bias is None for linears in parts for linear in linears):
        return None
    rows = plan.shapes[which][0]
    bias = np.zeros((len(parts), rows), np.float32)
    for row, linears in zip(bias, parts, strict=True):
        for number, linear in enumerate(linears):
            if linear.bias is not None:
                row[plan.scheme.rows_of_part(number, len(linears), rows)][: linear.shape[0]] = read_weight(linear.bias)
        if not np.isfinite(row).all():
            raise not_finite([linear.bias for linear in linears if linear.bias is not None])
    return bias if bias.any() else None


class Splice:
    def __init__(self, model: ir.Model, device: Device, memos: Memos | None = None) -> None:
        self._model, self._device, self._memos = model, device, memos
        self._shared: dict[Hashable, Any] = {}
        self.layer_jobs: dict[int, list[Job]] = {}  # by the layer's index
        self.dense_jobs: list[Job] = []
        self.overflowing_biases: set[int] = set()

    @property
    def jobs(self) -> list[Job]:
        ordered = [job for _, jobs in sorted(self.layer_jobs.items()) for job in jobs]
        return list(dict.fromkeys([*ordered, *self.dense_jobs]))

    def apply(
        self, plans: Sequence[Plan], dense: Sequence[DensePlan] = (), ready: Mapping[int, Ready] | None = None
    ) -> None:
        model = self._model
        with paused_gc(), remembering(self._memos):
            were_live, prefix = live_nodes(model), unused_prefix(model, "qmoe")
            # Last first, so that a layer that reads another's output is rewired along with the other users.
            for plan in reversed(plans):
                build = Builder(model, f"{prefix}layer{plan.entry.index}/")
                if (key := weights_key(plan)) not in self._shared:
                    self._shared[key] = self._declare(build, plan, (ready or {}).get(plan.entry.index))
                weights, self.layer_jobs[plan.entry.index] = self._shared[key]
                emit(build, plan, weights)
            for number, each in enumerate(dense):
                build, job = Builder(model, f"{prefix}dense{number}/"), each.job()
                if (key := (job.scheme, job.matrices[0][0].key)) not in self._shared:
                    self._shared[key] = declare_dense(build, job, self._fill)
                    self.dense_jobs.append(job)
                emit_dense(build, each, self._shared[key])
            remove_made_dead(model, were_live)

    def _fill(self, job: Job) -> None:
        """For a model that stays in memory. By now its graph is fixed, so a wider type is no way out."""
        stream([job], [], self._device, None)
        largest = job.largest_scales.max()
        if job.scheme.scale_type == np.float16 and (np.isinf(largest) or 0 < largest < _COARSE_SCALE):
            raise RefusedError(f"the scales of '{job.outputs['codes'].name}' do not fit float16; use target='cpu'")

    def _declare(self, build: Builder, plan: Plan, ready: Ready | None) -> tuple[dict[int, ir.Value], list[Job]]:
        weights, jobs = {}, []
        for which, shape in enumerate(plan.shapes):
            parts = [_matrix_parts(plan.parts(expert)[which], plan.scheme.interleave) for expert in plan.layer.experts]
            if len({len(each) for each in parts}) > 1:
                parts = [_matrix_parts(plan.parts(expert)[which], False) for expert in plan.layer.experts]
            job = Job(parts, shape, plan.scheme, ready and functools.partial(ready, which))
            tensors: dict[str, ir.TensorProtocol] = {
                name: job.declare(name, operator_shape(name, dims, shape, plan.scheme), dtype, self._fill)
                for name, (dims, dtype) in plan.scheme.arrays(len(parts), shape).items()
            }
            if (bias := _bias(plan, which)) is not None:
                with np.errstate(over="ignore"):
                    tensors["bias"] = ir.Tensor(bias.astype(plan.dtype.numpy()), plan.dtype)
                if not np.isfinite(tensors["bias"].numpy()).all():
                    self.overflowing_biases.add(plan.entry.index)
            for name, tensor in tensors.items():
                weights[INPUTS[name][which]] = build.initializer(f"fc{which + 1}_{name}", tensor)
            jobs.append(job)
        return weights, jobs

    def beyond_float16(self) -> set[int]:
        """Once the jobs are done: the layers whose scales or biases float16 cannot hold."""
        found = set(self.overflowing_biases)
        for index, (first, second) in self.layer_jobs.items():
            if first.scheme.grid == "int" and first.scheme.scale_type == np.float16:
                with np.errstate(invalid="ignore"):
                    strength = first.largest_scales * second.largest_scales
                    # A dead expert's scales may underflow: it adds nothing either way.
                    matters = (strength > 0) & (strength >= 0.01 * strength.max())
                coarse = np.minimum(first.largest_scales, second.largest_scales) < _COARSE_SCALE
                if not np.isfinite(strength).all() or (matters & coarse).any():
                    found.add(index)
        return found
