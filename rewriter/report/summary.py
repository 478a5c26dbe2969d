"""A report in words and tables, for the terminal and for the page."""

from __future__ import annotations

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from onnx_qmoe.report.records import (
    DenseSite,
    Failure,
    Generation,
    Layer,
    Offload,
    OutputCheck,
    Report,
    TextCheck,
    Validation,
)
from onnx_qmoe.targets import PROVIDERS, TARGETS
from onnx_qmoe.targets.formats import FORMATS
from onnx_qmoe.text import plural, quantity, size

Table = list[list[str]]  # the header first
_Facts = Iterator[tuple[str, str | None]]

INPUTS = {"text": "text", "drawn": "random inputs", "given": "your inputs", None: None}
_LISTED_OUTPUTS = 6  # more than this many, such as caches, are shown as their worst
_REFUSED = 3  # the exit status


def or_dash(figure: float | None, form: Callable[[Any], str] = str) -> str:
    if figure is None:
        return "-"
    return form(figure)


def three_digits(figure: float) -> str:
    return f"{figure:.3g}"


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    if not math.isfinite(share):
        return "not finite"
    if 0 < share < 1e-4:
        return f"{share:.1e}"
    if share >= 9:
        return "over 900%"
    return f"{100 * share:.3g}%"


def where(failure: Failure) -> str:
    """Gives a failure's message, after its layer and expert if it has them."""
    places = [f"{noun} {n}" for noun, n in (("layer", failure.layer), ("expert", failure.expert)) if n is not None]
    if not places:
        return failure.message
    return f"{', '.join(places)}: {failure.message}"


def _layer_numbers(layers: Iterable[Layer]) -> str:
    """Names layers by their numbers, as in "layer 0-2, 5"."""
    spans = []
    for _, run in itertools.groupby(enumerate(layers), lambda pair: pair[1].index - pair[0]):
        first, *others = (layer.index for _, layer in run)
        if others:
            spans.append(f"{first}-{others[-1]}")
        else:
            spans.append(str(first))
    return f"layer {', '.join(spans)}"


def verdict(report: Report) -> str:
    if report.validation is not None:
        return _validation_verdict(report.validation)
    if not report.ok:
        return "refused"
    if report.command == "inspect":
        return "would be rewritten"
    return "not validated"


def _validation_verdict(validation: Validation) -> str:
    provider = PROVIDERS[validation.provider]
    if validation.verdict == "failed":
        return f"FAILED on {provider.label}"
    if validation.verdict == "partial":
        return f"only partly checked, on {provider.label}: nothing failed"
    text = f"passed on {provider.label}"
    if provider.needs_device:
        text += f", {validation.qmoe_nodes_on_gpu} of {validation.qmoe_nodes} QMoE nodes on the GPU"
    if validation.stand_ins:
        text += ", within the limits below"
    return text


def _precision(site: Layer | DenseSite) -> str:
    text = f"{site.format}"
    if isinstance(site, Layer) and site.down_format:
        text += f"+{site.down_format}"
    if site.block_size == "channel":
        text += " per channel"
    else:
        text += f" block {site.block_size}"
    if site.zero_points:
        text += " zero points"
    return text


def formats(layers: Sequence[Layer]) -> str:
    """Names the most common format, and then the layers that have another."""
    usual, *others = (name for name, _ in Counter(map(_precision, layers)).most_common())
    exceptions = [f"{name} in {_layer_numbers(x for x in layers if _precision(x) == name)}" for name in others]
    return "; ".join([usual, *exceptions])


def facts(report: Report) -> list[tuple[str, str]]:
    """Lists the labelled lines that sum a report up."""
    rows = [("input", report.input), ("output", report.output)]
    if report.command == "inspect":
        rows += _inspection_facts(report)
    else:
        rows += _run_facts(report)
    if report.text is not None:
        rows += _text_facts(report.text)
    return [(name, value) for name, value in rows if value]


def _text_facts(check: TextCheck) -> _Facts:
    if check.verdict == "not tried":
        yield "text", f"not tried: {check.reason}"
    elif check.same:
        yield "text", f"as transformers, in onnxruntime-genai {check.version}: {', '.join(check.same)}"
    yield from (("differs", difference) for difference in check.differences)


def _inspection_facts(report: Report) -> _Facts:
    accepted, cost = _with_status(report, "accepted"), report.cost
    if accepted:
        yield "layers", f"{len(accepted)} of {len(report.layers)} can be rewritten: {formats(accepted)}"
        yield "target", report.options.get("target")
    yield "dense", _dense(report.dense)
    if accepted:
        active = quantity(cost.active_parameters)
        yield "experts", f"{quantity(cost.parameters)} parameters, {active} active for each token"
        flops = f"{quantity(cost.flops_before, 'FLOP')} -> {quantity(cost.flops_after, 'FLOP')} in the experts"
        yield "each token", f"{flops}, {size(cost.bytes_read_before)} -> {size(cost.bytes_read_after)} read"
    yield from _size_facts(report)


def _run_facts(report: Report) -> _Facts:
    accepted = _with_status(report, "accepted")
    if report.ok and accepted:
        count = f"{len(accepted)} of {len(report.layers)}"
        if report.command == "repack":
            yield "layers", f"{count} repacked: {formats(accepted)}"
        else:
            yield "layers", f"{count} rewritten: {formats(accepted)}, {report.options['method']}"
        yield "target", report.options.get("target")
    if report.ok:
        yield "dense", _dense(report.dense)
    yield from _size_facts(report)
    if report.exit_status != _REFUSED:
        yield "device", report.device
        yield "time", f"{report.seconds:.1f} s"
    if report.validation and report.validation.outputs:
        yield "checked on", INPUTS[report.validation.inputs]
    if report.ok:
        yield from (("config", change) for change in report.config_changes)
    if report.generation is not None:
        yield from _generation_facts(report.generation)


def _with_status(report: Report, status: str) -> list[Layer]:
    return [layer for layer in report.layers if layer.status == status]


def _dense(sites: Sequence[DenseSite]) -> str:
    linears = Counter(_precision(site) for site in sites if site.kind == "product")
    listed = [f"{plural(count, 'linear')} in {name}" for name, count in linears.most_common()]
    nouns = {"embedding": "an embedding", "tied": "one table for embedding and head"}
    return "; ".join([*listed, *(f"{nouns[site.kind]} in {_precision(site)}" for site in sites if site.kind in nouns)])


def _size_facts(report: Report) -> _Facts:
    if not report.bytes_after:
        return
    if _with_status(report, "accepted") or report.command == "validate":
        after = size(report.bytes_after)
        if report.command == "inspect":
            after = f"about {after}"
        if report.cost.bytes_after:
            after += f" (experts {size(report.cost.bytes_before)} -> {size(report.cost.bytes_after)})"
        yield "size", f"{size(report.bytes_before)} -> {after}"
    if report.bytes_by_part and report.bytes_loaded:
        sizes = Counter(report.bytes_by_part)
        parts = [*sizes.most_common(), ("the rest", report.bytes_after - sizes.total())]
        yield "made of", ", ".join(f"{_part_name(key)} {size(nbytes)}" for key, nbytes in parts)
        yield "in memory", f"about {size(report.bytes_loaded)} of weights"
    if report.offload is not None:
        yield from _offload_facts(report.offload, report.bytes_after)


def _offload_facts(plan: Offload, file_bytes: int) -> _Facts:
    fixed = (
        f"{size(plan.resident_bytes)} of weights, {size(plan.cache_bytes)} of cache for {plan.context:,} tokens and "
        f"{size(plan.working_bytes)} to work in"
    )
    if not plan.movable_bytes:
        yield "GPU", f"about {size(plan.whole_gpu_bytes)}: {fixed}"
    elif plan.gpu_memory is None or plan.experts_on_gpu_bytes is None:
        yield "GPU", f"from {size(plan.least_gpu_bytes)}: {fixed}; all experts fit from {size(plan.whole_gpu_bytes)}"
        yield "host", f"up to {size(plan.movable_bytes)} of experts, whichever the GPU has no room for"
    else:
        yield "GPU", f"{size(plan.experts_on_gpu_bytes)} of the {size(plan.movable_bytes)} of experts, {fixed}"
        lacking = plan.whole_gpu_bytes - plan.gpu_memory
        if lacking > 0:
            host = f"{size(plan.movable_bytes)} of memory, since any expert may be needed there"
            yield "host", f"{host}; --max-size {(file_bytes - lacking) // 10**6}MB would fit the GPU whole"
    if plan.resident_layers:
        why = "only SwiGLU in int4 block 32 without zero points, int3 or nvfp4 can"
        yield "resident", f"{plural(plan.resident_layers, 'layer')} cannot leave the GPU: {why}"


def _part_name(key: str) -> str:
    return key.replace("_", " ").replace("products", "linears")


def generated(generation: Generation) -> str:
    """Says what came of generating tokens in onnxruntime-genai."""
    if generation.verdict == "not tried":
        return f"not tried: {generation.reason}"
    assert generation.provider is not None
    place = f"onnxruntime-genai {generation.version} on {PROVIDERS[generation.provider].label}"
    tokens = f"{plural(len(generation.tokens), 'token')} in {place}"
    if generation.verdict == "agrees":
        return f"{tokens}; plain ONNX Runtime picks {generation.same_tokens} of them too"
    if generation.verdict == "not compared":
        text = f"{tokens}, not compared with plain ONNX Runtime"
        if generation.reason:
            text += f": {generation.reason}"
        return text
    if generation.verdict == "differs":
        return f"{place} differs from plain ONNX Runtime: {generation.reason}"
    return f"the folder {generation.verdict} in {place}: {generation.reason}"


def _generation_facts(generation: Generation) -> _Facts:
    yield "generation", generated(generation)
    yield "prompt", generation.prompt
    if generation.answer and generation.answer.strip():
        yield "answer", " ".join(generation.answer.split())
    elif generation.tokens:
        yield "answer", f"the token ids {' '.join(map(str, generation.tokens))}"


def layer_table(report: Report) -> Table:
    return [["layer", "name", "form", "E", "k", "H", "I", "activation", "result"], *map(_layer_row, report.layers)]


def _layer_row(layer: Layer) -> list[str]:
    result: str = layer.status
    if layer.status == "accepted":
        result = f"{_precision(layer)}, {size(layer.cost.bytes_after)}"
    hidden = _with_padding(layer.hidden, layer.padded_hidden)
    intermediate = _with_padding(layer.intermediate, layer.padded_intermediate)
    details = (layer.form, layer.experts, layer.top_k, hidden, intermediate, layer.activation)
    return [str(layer.index), layer.name, *(str(detail or "-") for detail in details), result]


def _with_padding(own: int | None, padded: int | None) -> int | str | None:
    if padded in (None, own):
        return own
    return f"{own}->{padded}"


def refusals(report: Report) -> list[str]:
    """Gives a line for each reason why layers were refused."""
    groups: dict[tuple[str, str | None], list[Layer]] = {}
    for layer in _with_status(report, "refused"):
        without_names = re.sub(r"'[^']*'", "", layer.reason or "")
        groups.setdefault((without_names, layer.remedy), []).append(layer)
    return [
        f"{_layer_numbers(group)} ({size(sum(layer.cost.bytes_before for layer in group))} of "
        f"weights; at {group[0].node}): {group[0].reason}. Remedy: {group[0].remedy}"
        for group in groups.values()
    ]


def notes(report: Report) -> list[str]:
    """Lists the report's own notes, and those that follow from its layers and sizes."""
    lines = list(report.notes)
    inexact = [layer for layer in report.layers if layer.substitute_error]
    if inexact:
        lines.append(
            f"{_layer_numbers(inexact)}: this target has no exact {inexact[0].activation}; its "
            f"substitute differs by {percent(max(layer.substitute_error or 0 for layer in inexact))} on normal inputs"
        )
    narrowed = [layer for layer in report.layers if layer.dtype == "float16" and layer.source_dtype != "float16"]
    if narrowed:
        lines.append(
            f"{_layer_numbers(narrowed)}: the experts now run in float16, where a rare large token overflows; "
            f"{_headroom(report)}. {_how_to_keep_float32(narrowed[0].format)}"
        )
    skipping = [layer for layer in report.layers if layer.skipped_probes]
    if skipping:
        probes = ", ".join(dict.fromkeys(probe for layer in skipping for probe in layer.skipped_probes))
        lines.append(
            f"{_layer_numbers(skipping)}: the proof skipped probes on which the original itself fails: {probes}"
        )
    excluded = _with_status(report, "excluded")
    if excluded:
        lines.append(f"{_layer_numbers(excluded)}: excluded, and left in float")
    return lines + _second_rounding(report) + _largest_float_part(report)


def _second_rounding(report: Report) -> list[str]:
    """Says what it has cost to requantize a source, if validation has measured that."""
    errors = []
    for part in report.models or [report]:
        rounded = {layer.index for layer in part.layers if layer.source_format and not layer.is_exact}
        checks = part.validation.layers if part.validation else []
        errors += [error for check in checks if check.index in rounded for error in check.quantization]
    if not errors:
        return []
    return [f"the second rounding leaves the experts' weights {percent(statistics.fmean(errors))} off the source's"]


def _headroom(report: Report) -> str:
    validations = [part.validation for part in (report, *report.models) if part.validation]
    measured = [layer.float16_headroom for each in validations for layer in each.layers if layer.float16_headroom]
    if not measured:
        return "the headroom was not measured"
    return f"float16 holds {quantity(min(measured))} times the largest value seen"


def _how_to_keep_float32(format_name: str | None) -> str:
    target = next(each for each in TARGETS.values() if all("float32" in one.types for one in each.providers))
    remedy = f"--target {target.name} keeps float32"
    if format_name in FORMATS and "float32" not in target.types(FORMATS[format_name]):
        remedy += f", but not for {format_name}"
    return remedy


def _largest_float_part(report: Report) -> list[str]:
    """Gives a note if the largest part of the output is still in float."""
    sizes = Counter(report.bytes_by_part)
    experts = sizes.pop("float_experts", 0)
    others = sizes.pop("float_products", 0) + sizes.pop("float_embeddings", 0)
    largest = max(experts, others, *sizes.values())
    if not largest or not report.ok:
        return []
    if experts == largest:
        return [f"the largest part is still float: {size(experts)} of experts that are excluded or refused"]
    if others == largest and report.options.get("dense") != "auto":
        return [f"the largest part is still float: {size(others)} outside the experts; --dense auto shrinks it"]
    return []


def failures(validation: Validation) -> list[str]:
    return [f"{failure.check}: {where(failure)}" for failure in validation.failures]


def caveats(validation: Validation) -> list[str]:
    return [*validation.stand_ins, *(f"not run: {what}" for what in validation.skipped), *validation.advice]


def layer_figures(validation: Validation) -> str:
    """Lists the worst layer's value of each figure that was measured."""
    figures: dict[str, list[float | None]] = {
        "structure": [layer.structure for layer in validation.layers],
        "kernel": [layer.kernel for layer in validation.layers],
        "wiring": [layer.wiring for layer in validation.layers],
        "weights": [error for layer in validation.layers for error in layer.quantization],
    }
    known = {name: [value for value in values if value is not None] for name, values in figures.items()}
    listed = [f"{name} {percent(max(values))}" for name, values in known.items() if values]
    flips = [layer.routing_flips for layer in validation.layers if layer.routing_flips is not None]
    if flips:
        listed.append(f"{plural(max(flips), 'token')} rerouted")
    return ", ".join(listed)


def output_table(validation: Validation) -> Table:
    table = [["step", "output", "error", "worst token", "cosine", "largest diff", "KL", "top-1"]]
    for _, checks in itertools.groupby(validation.outputs, lambda check: check.step):
        first, *others = checks
        table.append(_output_row(first, first.name))
        if len(others) < _LISTED_OUTPUTS:
            table += [_output_row(check, check.name) for check in others]
        else:
            worst = max(others, key=lambda check: check.relative_error)
            table.append(_output_row(worst, f"worst of {len(others)} others"))
    return table


def _output_row(check: OutputCheck, name: str) -> list[str]:
    return [
        check.step,
        name,
        percent(check.relative_error),
        percent(check.worst_token_error),
        f"{check.cosine:.5f}",
        three_digits(check.largest_difference),
        or_dash(check.kl, three_digits),
        percent(check.top1_agreement),
    ]
