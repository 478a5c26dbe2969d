"""A report in words and tables, for the terminal and for the page."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

from onnx_qmoe.report.records import DenseSite, Failure, Generation, Layer, OutputCheck, Report, Validation
from onnx_qmoe.targets import HOST, PROVIDERS
from onnx_qmoe.text import plural, quantity, size

Table = list[list[str]]  # the header first

INPUTS = {"text": "text", "drawn": "random inputs", "given": "your inputs", None: None}
_LISTED_OUTPUTS = 6  # more than this many, such as caches, are shown as their worst


def percent(share: float | None) -> str:
    if share is None or not math.isfinite(share):
        return "-" if share is None else "not finite"
    return f"{share:.1e}" if 0 < share < 1e-4 else f"{100 * share:.3g}%" if share < 9 else "over 900%"


def where(failure: Failure) -> str:
    places = [f"{noun} {n}" for noun, n in (("layer", failure.layer), ("expert", failure.expert)) if n is not None]
    return f"{', '.join(places)}: {failure.message}" if places else failure.message


def spans(numbers: Sequence[int]) -> str:
    """0, 1, 2, 5 as 0-2, 5."""
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def verdict(report: Report) -> str:
    validation = report.validation
    if validation is None:
        return "refused" if not report.ok else "would be rewritten" if report.command == "inspect" else "not validated"
    provider = PROVIDERS[validation.provider].label
    if validation.verdict == "failed":
        return f"FAILED on {provider}"
    if validation.verdict == "partial":
        return f"only partly checked, on {provider}: nothing failed"
    on_gpu = f", {validation.qmoe_nodes_on_gpu} of {validation.qmoe_nodes} QMoE nodes on the GPU"
    limits = ", within the limits below" if validation.stand_ins else ""
    return f"passed on {provider}{on_gpu if validation.provider != HOST.name else ''}{limits}"


def _precision(site: Layer | DenseSite) -> str:
    block = "per channel" if site.block_size == "channel" else f"block {site.block_size}"
    down = f"+{site.down_format}" if isinstance(site, Layer) and site.down_format else ""
    return f"{site.format}{down} {block}{' zero points' if site.zero_points else ''}"


def _dense(sites: Sequence[DenseSite]) -> str:
    products = Counter(_precision(site) for site in sites if site.kind == "product")
    listed = [f"{plural(count, 'product')} in {name}" for name, count in products.most_common()]
    nouns = {"embedding": "an embedding", "tied": "one table for embedding and head"}
    return "; ".join([*listed, *(f"{nouns[site.kind]} in {_precision(site)}" for site in sites if site.kind in nouns)])


def _parts(report: Report) -> str:
    sizes = Counter({name.replace("_", " "): nbytes for name, nbytes in report.bytes_by_part.items()})
    rest = (report.bytes_after or 0) - sizes.total()
    return ", ".join(f"{name} {size(nbytes)}" for name, nbytes in [*sizes.most_common(), ("the rest", rest)])


def _still_float(report: Report) -> list[str]:
    sizes = Counter(report.bytes_by_part)
    experts, others = sizes.pop("float_experts", 0), sizes.pop("float_products", 0) + sizes.pop("float_embeddings", 0)
    largest = max(experts, others, *sizes.values())
    if not largest or not report.ok:
        return []
    if experts == largest:
        return [f"the largest part is still float: {size(experts)} of experts that are excluded or refused"]
    if others == largest and report.options.get("dense") != "auto":
        return [f"the largest part is still float: {size(others)} outside the experts; --dense auto shrinks it"]
    return []


def formats(layers: Sequence[Layer]) -> str:
    (usual, _), *others = Counter(map(_precision, layers)).most_common()
    exceptions = [f"{name} in layer {spans([x.index for x in layers if _precision(x) == name])}" for name, _ in others]
    return "; ".join([usual, *exceptions])


def facts(report: Report) -> list[tuple[str, str]]:
    accepted = [layer for layer in report.layers if layer.status == "accepted"]
    cost, rows = report.cost, [("input", report.input), ("output", report.output)]
    if accepted and (report.ok or report.command == "inspect"):
        done = {"inspect": "can be rewritten", "repack": "repacked"}.get(report.command, "rewritten")
        method = f", {report.options['method']}" if report.command in ("rewrite", "convert") else ""
        rows.append(("layers", f"{len(accepted)} of {len(report.layers)} {done}: {formats(accepted)}{method}"))
        rows.append(("target", report.options.get("target")))
    if report.ok or report.command == "inspect":
        rows.append(("dense", _dense(report.dense)))
    if report.command == "inspect" and accepted:
        active = f"{quantity(cost.active_parameters)} active for each token"
        flops = f"{quantity(cost.flops_before, 'FLOP')} -> {quantity(cost.flops_after, 'FLOP')} in the experts"
        rows.append(("experts", f"{quantity(cost.parameters)} parameters, {active}"))
        rows.append(("each token", f"{flops}, {size(cost.bytes_read_before)} -> {size(cost.bytes_read_after)} read"))
    if report.bytes_after and (accepted or report.command == "validate"):
        about = "about " if report.command == "inspect" else ""
        experts = f" (experts {size(cost.bytes_before)} -> {size(cost.bytes_after)})" if cost.bytes_after else ""
        rows.append(("size", f"{size(report.bytes_before)} -> {about}{size(report.bytes_after)}{experts}"))
    if report.bytes_after and report.bytes_by_part and report.bytes_loaded:
        rows += [("made of", _parts(report)), ("in memory", f"about {size(report.bytes_loaded)} of weights")]
    if report.command != "inspect" and report.exit_status != 3:
        rows += [("device", report.device), ("time", f"{report.seconds:.1f} s")]
    if report.validation and report.validation.outputs:
        rows.append(("checked on", INPUTS[report.validation.inputs]))
    if report.ok:
        rows += [("config", change) for change in report.config_changes]
    if report.generation is not None:
        rows += _generation_facts(report.generation)
    return [(name, value) for name, value in rows if value]


def generated(generation: Generation) -> str:
    if generation.verdict == "not tried":
        return f"not tried: {generation.reason}"
    place = f"onnxruntime-genai {generation.version} on {PROVIDERS[generation.provider or HOST.name].label}"
    tokens = f"{plural(len(generation.tokens), 'token')} in {place}"
    if generation.verdict == "agrees":
        return f"{tokens}; plain ONNX Runtime picks {generation.same_tokens} of them too"
    if generation.verdict == "not compared":
        return ": ".join(filter(None, (f"{tokens}, not compared with plain ONNX Runtime", generation.reason)))
    if generation.verdict == "differs":
        return f"{place} differs from plain ONNX Runtime: {generation.reason}"
    return f"the folder {generation.verdict} in {place}: {generation.reason}"


def _generation_facts(generation: Generation) -> list[tuple[str, str | None]]:
    ids = generation.tokens and f"the token ids {' '.join(map(str, generation.tokens))}"
    answer = " ".join((generation.answer or "").split()) or ids or None
    return [("generation", generated(generation)), ("prompt", generation.prompt), ("answer", answer)]


def layer_table(report: Report) -> Table:
    table = [["layer", "name", "form", "E", "k", "H", "I", "activation", "result"]]
    for layer in report.layers:
        sizes = [
            f"{own}->{padded}" if padded not in (None, own) else str(own or "-")
            for own, padded in ((layer.hidden, layer.padded_hidden), (layer.intermediate, layer.padded_intermediate))
        ]
        result = f"{_precision(layer)}, {size(layer.cost.bytes_after)}" if layer.status == "accepted" else layer.status
        counts = [str(layer.experts or "-"), str(layer.top_k or "-")]
        table.append(
            [str(layer.index), layer.name, layer.form or "-", *counts, *sizes, layer.activation or "-", result]
        )
    return table


def refusals(report: Report) -> list[str]:
    """Layers refused for the same reason share a line."""
    groups: dict[tuple[str, str | None], list[Layer]] = {}
    for layer in report.layers:
        if layer.status == "refused":
            groups.setdefault((re.sub(r"'[^']*'", "", layer.reason or ""), layer.remedy), []).append(layer)
    return [
        f"layer {spans([layer.index for layer in group])} ({size(sum(layer.cost.bytes_before for layer in group))} of "
        f"weights; at {group[0].node}): {group[0].reason}. Remedy: {group[0].remedy}"
        for group in groups.values()
    ]


def _narrowing(report: Report) -> str:
    validations = filter(None, [report.validation, *(part.validation for part in report.models)])
    measured = [layer.float16_headroom for each in validations for layer in each.layers if layer.float16_headroom]
    headroom = "the headroom was not measured"
    if measured:
        headroom = f"float16 holds {quantity(min(measured))} times the largest value seen"
    remedy = f"--target {HOST.name} keeps float32" + (
        ", but not for int3" if report.options.get("format") == "int3" else ""
    )
    return f"the experts now run in float16, where a rare large token overflows; {headroom}. {remedy}"


def notes(report: Report) -> list[str]:
    lines = list(report.notes)
    if inexact := [layer for layer in report.layers if layer.substitute_error]:
        lines.append(
            f"layer {spans([layer.index for layer in inexact])}: this target has no exact {inexact[0].activation}; its "
            f"substitute differs by {percent(max(layer.substitute_error or 0 for layer in inexact))} on normal inputs"
        )
    if narrowed := [layer.index for layer in report.layers if layer.dtype == "float16" != layer.source_dtype]:
        lines.append(f"layer {spans(narrowed)}: {_narrowing(report)}")
    if skipping := [layer for layer in report.layers if layer.skipped_probes]:
        probes = ", ".join(dict.fromkeys(probe for layer in skipping for probe in layer.skipped_probes))
        lines.append(
            f"layer {spans([layer.index for layer in skipping])}: the proof skipped probes on which the "
            f"original itself fails: {probes}"
        )
    if excluded := [layer.index for layer in report.layers if layer.status == "excluded"]:
        lines.append(f"layer {spans(excluded)}: excluded, and left in float")
    return lines + _still_float(report)


def failures(validation: Validation) -> list[str]:
    return [f"{failure.check}: {where(failure)}" for failure in validation.failures]


def caveats(validation: Validation) -> list[str]:
    return [*validation.stand_ins, *(f"not run: {what}" for what in validation.skipped), *validation.advice]


def layer_figures(validation: Validation) -> str | None:
    """The worst of each per-layer figure."""
    figures: dict[str, list[float | None]] = {
        "structure": [layer.structure for layer in validation.layers],
        "kernel": [layer.kernel for layer in validation.layers],
        "wiring": [layer.wiring for layer in validation.layers],
        "weights": [error for layer in validation.layers for error in layer.quantization],
    }
    known = {name: [value for value in values if value is not None] for name, values in figures.items()}
    listed = [f"{name} {percent(max(values))}" for name, values in known.items() if values]
    flips = [layer.routing_flips for layer in validation.layers if layer.routing_flips is not None]
    return ", ".join(listed + ([f"{plural(max(flips), 'token')} rerouted"] if flips else [])) or None


def output_table(validation: Validation) -> Table:
    table = [["step", "output", "error", "worst token", "cosine", "largest diff", "KL", "top-1"]]
    for step, group in itertools.groupby(validation.outputs, lambda check: check.step):
        checks = list(group)
        rows: list[tuple[str, OutputCheck]] = [(check.name, check) for check in checks]
        if len(checks) > _LISTED_OUTPUTS:
            worst = max(checks[1:], key=lambda check: check.relative_error)
            rows = [rows[0], (f"worst of {len(checks) - 1} others", worst)]
        for name, check in rows:
            kl = "-" if check.kl is None else f"{check.kl:.3g}"
            errors = [percent(check.relative_error), percent(check.worst_token_error)]
            table.append(
                [
                    step,
                    name,
                    *errors,
                    f"{check.cosine:.5f}",
                    f"{check.largest_difference:.3g}",
                    kl,
                    percent(check.top1_agreement),
                ]
            )
    return table
