"""Moves an existing QMoE model to another target's layout, with the same codes."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.validator import PHASES, Original, estimate_validation
from onnx_qmoe.command import Command
from onnx_qmoe.cupy_kernels.arrays import Packed
from onnx_qmoe.cupy_kernels.layout import rearranged
from onnx_qmoe.errors import RefusedError, UsageError
from onnx_qmoe.execution.memory import Memory, MemoryEstimate, whole_matrix_bytes
from onnx_qmoe.execution.placement import usable_providers
from onnx_qmoe.io.folders import Source, file_destination
from onnx_qmoe.io.load import Loaded, ModelLike
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.ops.qmoe.activations import substitute_error
from onnx_qmoe.ops.qmoe.guards import remove_guards
from onnx_qmoe.ops.qmoe.node import ROUTER_WEIGHTS, QmoeNode, qmoe_nodes, read_qmoe
from onnx_qmoe.ops.qmoe.routing import retarget_glue
from onnx_qmoe.ops.qmoe.site import QmoeReplacement
from onnx_qmoe.ops.splice import Splice
from onnx_qmoe.options import FeedMap, PathLike
from onnx_qmoe.planning.candidates import Candidate
from onnx_qmoe.planning.describing import describe_layers
from onnx_qmoe.planning.limits import limit_warnings, why_unloadable
from onnx_qmoe.planning.settings import report_path, size_option
from onnx_qmoe.progress import ProgressCallback
from onnx_qmoe.proof.analysis import analyse
from onnx_qmoe.proof.prover import Prover
from onnx_qmoe.quantization.device import Device, choose_device
from onnx_qmoe.report.records import Report
from onnx_qmoe.rules.graph.mismatch import Mismatch
from onnx_qmoe.rules.graph.nodes import attribute, describe, optional_operand
from onnx_qmoe.rules.graph.walks import remembering
from onnx_qmoe.rules.moe.layer import Expert
from onnx_qmoe.targets import LAYOUT_NAMES, TARGETS, LayoutName, TargetName, objection
from onnx_qmoe.targets.target import Target
from onnx_qmoe.writing import Draft, ModelFile, TooNarrow, judge, write_and_validate

_FROM_FLOAT = "rewrite the float model for this target instead"


def repack(
    model: ModelLike,
    output: PathLike,
    *,
    target: TargetName,
    source_layout: LayoutName | None = None,
    max_shard_size: int | str | None = None,
    inputs: PathLike | FeedMap | None = None,
    no_validate: bool = False,
    report: PathLike | None = None,
    force: bool = False,
    progress: ProgressCallback | None = None,
    max_memory: int | str | None = None,
) -> Report:
    """Write a QMoE model, from any tool, in the layout for another target. No weight is quantized again."""
    if target not in TARGETS or source_layout not in (None, *LAYOUT_NAMES):
        raise UsageError(f"--target must be one of {', '.join(TARGETS)}; --source-layout {' or '.join(LAYOUT_NAMES)}")
    shard_bytes = size_option("max_shard_size", max_shard_size)
    limit = size_option("max_memory", max_memory)
    with Command("repack", model, report_path(report), progress, force=force) as command:
        source, result = Source(model), command.report
        command.outputs.protect(inputs, source.folder)
        loaded = command.load(source.only_model())
        destination = file_destination(loaded.source, output, force, shard_bytes is not None)
        command.outputs.check(destination)
        draft = _draft(command, loaded, TARGETS[target], source_layout, inputs, no_validate)
        result.notes += limit_warnings(TARGETS[target], loaded.model, draft.replacements, shard_bytes)
        memory, estimates = (
            Memory(limit, [loaded], uses_cupy=False),
            [MemoryEstimate(whole_matrix_bytes(draft.replacements))],
        )
        command.progress.expect([("quantizing", 1)])
        if draft.original is not None:
            providers, _ = usable_providers(command.runtime, TARGETS[target].providers)
            estimates += estimate_validation(draft.original.samples, draft.replacements, providers)
            command.progress.expect(PHASES)
        memory.budget(*estimates)
        with command.outputs.staging(destination) as stage:
            file = ModelFile(stage.result, shard_bytes)
            written = write_and_validate(draft, file, command.resources(choose_device("cpu"), memory, stage.scratch))
            if isinstance(written, TooNarrow):
                raise RefusedError(f"its scales do not fit float16; {_FROM_FLOAT}")
            command.outputs.publish(stage, destination, judge(written, draft, file, result), result)
    return command.report


def _draft(
    command: Command,
    loaded: Loaded,
    target: Target,
    source_layout: str | None,
    inputs: PathLike | FeedMap | None,
    no_validate: bool,
) -> Draft:
    """Plans each QMoE node in the target's layout, and describes that."""
    remove_guards(loaded.model)
    planned, report = _plan(loaded.model, target, source_layout), command.report
    options = recorded_options(loaded.model) | {"target": target.name}
    report.options, report.bytes_before = options, loaded.nbytes
    describe_layers([Candidate(each.site.index, each.site.match) for each in planned], list(planned), report)
    narrowed = [old for new, old in planned.items() if new.dtype.bitwidth < old.dtype.bitwidth]
    if any(old.precision.format.codec.is_integer for old in narrowed):
        report.notes.append("the codes are the same, but whatever QMoE took in float32 is rounded to float16")

    def splice(device: Device) -> Splice:
        result = Splice(loaded.model, list(planned), device)
        result.apply(ready={new.site: functools.partial(_converted, old, new) for new, old in planned.items()})
        retarget_glue(result.model, target)
        return result

    if no_validate:
        return Draft(list(planned), splice, options, None)
    analysis = analyse(loaded.model, Prover(command.runtime))
    return Draft(list(planned), splice, options, Original.of(loaded, analysis, inputs))


def _marked(found: QmoeNode, source_layout: str | None) -> QmoeNode:
    if not found.layout_is_unmarked:
        return found
    if source_layout is None:
        raise UsageError(
            f"{describe(found.node)} does not say whether its weights are prepacked; pass --source-layout cuda if "
            "the model runs on CUDA, or --source-layout raw if it runs on the CPU"
        )
    return found.marked(prepacked=source_layout != "raw")


def _plan(model: ir.Model, target: Target, source_layout: str | None) -> dict[QmoeReplacement, QmoeNode]:
    planned = {}
    shared: dict[tuple[int, ...], tuple[Expert, ...]] = {}  # the branches of an If keep sharing their weights
    with remembering():
        for index, node in enumerate(qmoe_nodes(model)):
            try:
                found = _marked(read_qmoe(node), source_layout)
                reason = objection(target, found.precision)
                if reason:
                    raise UsageError(f"{reason}. Only `onnx-qmoe rewrite` of the float model changes a format or block")
                site = found.as_site(index)
                tensors = tuple(id(tensor) for each in found.projections for tensor in each.tensors.values())
                site.match = dataclasses.replace(site.match, experts=shared.setdefault(tensors, site.match.experts))
                is_narrow = found.projections[0].scheme.scale_type == np.float16
                replacement = site.plan(target, found.precision, narrow_scales=is_narrow)
                replacement.may_round = attribute(node, "accuracy_level") == 4  # nothing is measured here
                _check_lossless(found, replacement)
            except Mismatch as mismatch:
                raise RefusedError(f"{describe(node)}: {mismatch.reason}; {mismatch.remedy}") from None
            planned[replacement] = found
    if not planned:
        raise RefusedError("the model has no QMoE node; `onnx-qmoe rewrite` makes them from a float model")
    reason = why_unloadable(target, model)
    if reason:
        raise RefusedError(reason)
    return planned


def _check_lossless(old: QmoeNode, new: QmoeReplacement) -> None:
    if new.activation.gated != old.activation.gated or substitute_error(old.activation, new.activation):
        raise Mismatch(f"the {new.target.name} target has no {old.activation}", _FROM_FLOAT)
    if len({(each.scheme.bits, each.scheme.zero_points) for each in old.projections}) > 1:
        raise Mismatch("its fc1 and fc2 have different formats", _FROM_FLOAT)
    if optional_operand(old.node, ROUTER_WEIGHTS) is not None or not attribute(old.node, "normalize_routing_weights"):
        raise Mismatch("the providers disagree on what its routing means", _FROM_FLOAT)
    before, after = ([(each.shape, each.scheme.interleave) for each in side.projections] for side in (old, new))
    if old.precision.format.codec.has_tiles and before != after:
        raise Mismatch("fp8 has only the one layout", "use the model as it is, or rewrite the float model")


def _converted(old: QmoeNode, new: QmoeReplacement, which: int, expert: int) -> Packed:
    source, (_, linears, shape, scheme) = old.projections[which], new.projections[which]
    return rearranged(
        source.packed(range(expert, expert + 1)), len(linears[expert]), source.scheme, source.shape, scheme, shape
    )
