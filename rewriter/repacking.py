"""Moves an existing QMoE model to another target's layout, with the same codes."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir

from onnx_qmoe.blueprint import describe_layer
from onnx_qmoe.command import Command
from onnx_qmoe.cupy_kernels.layout import pack, pack_bits, unpack, unpack_bits
from onnx_qmoe.cupy_kernels.scheme import Packed
from onnx_qmoe.errors import RefusedError, UsageError
from onnx_qmoe.files.folders import only_model
from onnx_qmoe.files.load import Loaded, ModelLike, load
from onnx_qmoe.files.staging import check_output, staged, without_detours
from onnx_qmoe.machine import choose_device
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.qmoe.activations import substitute_error
from onnx_qmoe.qmoe.formats import PROVIDERS
from onnx_qmoe.qmoe.node import QmoeNode, qmoe_nodes, read_node
from onnx_qmoe.qmoe.plan import Plan, plan_layer
from onnx_qmoe.report import Cost, Report
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, describe, optional_operand, remembering
from onnx_qmoe.rules.moe.layer import Expert
from onnx_qmoe.settings import report_path
from onnx_qmoe.splice import Splice, record, recorded_options
from onnx_qmoe.survey import Entry
from onnx_qmoe.validation.validator import Validator, given_feeds
from onnx_qmoe.writer import write_model

_FROM_FLOAT = "rewrite the float model for this target instead"


def repack(
    model: ModelLike,
    output: PathLike,
    *,
    target: Literal["cuda", "portable", "cpu"],
    source_layout: Literal["raw", "cuda"] | None = None,
    inputs: PathLike | FeedMap | None = None,
    no_validate: bool = False,
    report: PathLike | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
) -> Report:
    """Write a QMoE model, from any tool, in the layout for another target. No weight is quantized again."""
    if target not in PROVIDERS or source_layout not in (None, "raw", "cuda"):
        raise UsageError("--target must be cuda, portable or cpu, and --source-layout raw or cuda")
    with Command("repack", model, report_path(report), progress) as command:
        source, result = only_model(model), command.report
        command.protect(inputs)
        loaded = _marked(command.load(source), source_layout)
        check_output(destination := without_detours(Path(output)), command.inputs, is_folder=False, force=force)
        feeds = given_feeds(inputs, loaded)
        planned = _plan(loaded.model, target)
        plans = [plan for plan, _ in planned]
        result.options = recorded_options(loaded.model) | {"target": target}
        result.bytes_before = loaded.nbytes
        result.layers = [describe_layer(plan.entry, plan) for plan in plans]
        result.cost = sum((plan.cost() for plan in plans), Cost())
        if any(plan.scheme.grid == "int" and plan.dtype.bitwidth < found.dtype.bitwidth for plan, found in planned):
            result.notes.append("the codes are the same, but float32 scales and biases are rounded to CUDA's float16")
        with staged(destination) as stage:
            check_output(destination, command.inputs, is_folder=False, force=force)  # another run may have finished
            device = choose_device("cpu")
            splice = Splice(loaded.model, device)
            splice.apply(plans, ready={p.entry.index: functools.partial(_converted, found, p) for p, found in planned})
            record(loaded.model, result.options)
            result.bytes_after = write_model(loaded.model, splice.jobs, stage.result, device, progress)
            if splice.beyond_float16():
                raise RefusedError(f"its scales do not fit float16; {_FROM_FLOAT}")
            if not no_validate:
                before = _marked(load(source), source_layout)
                command.conclude(Validator(command, stage.scratch).run(before, load(stage.result), feeds, None))
            result.output = str(output)
            command.write_report()
            stage.publish()
    return command.report


def _marked(loaded: Loaded, source_layout: str | None) -> Loaded:
    """With a layout mark on every int4 and int8 node."""
    with remembering():
        for node in qmoe_nodes(loaded.model):
            try:
                if not read_node(node).layout_is_unmarked:
                    continue
            except Mismatch:
                continue  # the plan says why
            if source_layout is None:
                raise UsageError(
                    f"{describe(node)} does not say whether its weights are prepacked; pass --source-layout cuda if "
                    "the model runs on CUDA, or --source-layout raw if it runs on the CPU"
                )
            node.attributes["weights_prepacked"] = ir.AttrInt64("weights_prepacked", int(source_layout == "cuda"))
    return loaded


def _plan(model: ir.Model, target: str) -> list[tuple[Plan, QmoeNode]]:
    planned = []
    shared: dict[tuple[int, ...], tuple[Expert, ...]] = {}  # the branches of an If keep sharing their weights
    with remembering():
        for index, node in enumerate(qmoe_nodes(model)):
            try:
                found = read_node(node)
                found.precision.check(target)
                layer = found.as_layer()
                tensors = tuple(id(t) for projection in (found.fc1, found.fc2) for t in projection.tensors.values())
                layer = dataclasses.replace(layer, experts=shared.setdefault(tensors, layer.experts))
                plan = plan_layer(Entry(index, layer), target, found.precision)
                _check_lossless(found, plan)
            except Mismatch as mismatch:
                raise RefusedError(f"{describe(node)}: {mismatch.reason}; {mismatch.remedy}") from None
            planned.append((plan, found))
    if not planned:
        raise RefusedError("the model has no QMoE node; `onnx-qmoe rewrite` makes them from a float model")
    return planned


def _check_lossless(found: QmoeNode, plan: Plan) -> None:
    if plan.activation.gated != found.activation.gated or substitute_error(found.activation, plan.activation):
        raise Mismatch(f"the {plan.target} target has no {found.activation}", _FROM_FLOAT)
    if found.fc1.scheme.bits != found.fc2.scheme.bits or found.fc1.scheme.zero_points != found.fc2.scheme.zero_points:
        raise Mismatch("its fc1 and fc2 have different formats", _FROM_FLOAT)
    if optional_operand(found.node, 14) is not None or not attribute(found.node, "normalize_routing_weights"):
        raise Mismatch("the providers disagree on what its routing means", _FROM_FLOAT)
    if found.format.grid == "fp8" and (plan.shapes, plan.scheme.interleave) != (
        (found.fc1.shape, found.fc2.shape),
        found.fc1.scheme.interleave,
    ):
        raise Mismatch("fp8 has only the one layout", "use the model as it is")


def _converted(found: QmoeNode, plan: Plan, which: int, expert: int) -> Packed:
    old, scheme, (rows, columns) = (found.fc1, found.fc2)[which], plan.scheme, plan.shapes[which]
    packed, parts = old.packed(expert), 1 + (which == 0 and found.activation.gated)
    if scheme.grid == "fp8":
        return dataclasses.replace(
            packed, scales=packed.scales if packed.scales is None else packed.scales.astype(np.float32)
        )

    def moved(array: np.ndarray, width: int, fill: np.ndarray | float) -> np.ndarray:
        """[N, ...] with gate and up rows in the new order, and padded."""
        result = np.empty((rows, width), array.dtype)
        result[...] = fill
        for part in range(parts):
            source = array[old.scheme.rows_of_part(part, parts, len(array))]
            result[scheme.rows_of_part(part, parts, rows)][: len(source), : source.shape[1]] = source
        return result

    blocks, old_blocks = (size // (scheme.block or size) for size in (columns, old.shape[1]))
    zero: np.ndarray | float = scheme.middle_code if scheme.grid == "int" else 0
    zero_points = None
    if packed.zero_points is not None:
        loose = moved(unpack_bits(packed.zero_points[0], scheme.bits, old_blocks), blocks, zero)
        zero, zero_points = loose.repeat(columns // blocks, axis=1), pack_bits(loose, scheme.bits)[None]
    codes = pack(moved(unpack(packed.codes, old.shape, old.scheme)[0], columns, zero), scheme)
    assert packed.scales is not None
    scales = packed.scales.reshape(old.shape[0], -1)
    with np.errstate(over="ignore"):
        scales = (
            moved(scales.astype(scheme.scale_type), blocks, 0)
            if scheme.grid == "int"
            else moved(scales, blocks, scales.min())
        )
    return Packed(codes[None], scales[None], zero_points, packed.global_scales)
