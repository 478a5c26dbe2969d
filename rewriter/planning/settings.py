"""Checks the options and fills in their defaults, before any file is read."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from onnx_qmoe.errors import UsageError
from onnx_qmoe.options import CHOICES, OPTIONS, PathLike, flag
from onnx_qmoe.planning.effort import EFFORTS, Effort
from onnx_qmoe.quantization.device import gpu_asked_for
from onnx_qmoe.targets import TARGETS, default_target, objection, plain_target
from onnx_qmoe.targets.formats import FORMATS, Block, Precision, block_name
from onnx_qmoe.targets.target import Target
from onnx_qmoe.text import parse_size

EVERY_SCOPE = ("plan", "run", "files")
_MOST_FEEDS = 1 << 17  # more than calibration has tokens for


@dataclasses.dataclass(frozen=True)
class Settings:
    target: Target
    target_is_auto: bool
    device: str
    precision: Precision
    asked: frozenset[str]  # which of format, block_size and zero_points the user gave
    effort: Effort
    method: str
    calibration: Any
    calibration_is_implied: bool  # by --effort alone
    text_column: str | None
    checkpoint: Path | None
    max_size: int | None
    dense: str | None
    matmul_precision: Precision | None  # where --dense names a format
    exclude: tuple[str, ...]
    layer_formats: tuple[tuple[str, Precision], ...]
    allow_partial: bool
    inputs: Any
    max_memory: int | None
    validate: bool
    max_shard_size: int | None
    report: Path | None
    force: bool
    gpu_memory: int | None
    context: int | None
    kv_cache: str | None
    may_offload: bool  # whether formats that can leave the GPU are preferred, where that loses nothing
    must_offload: bool = False  # whether they are taken even if a source's codes are then lost
    all_logits: bool = True  # `convert` may keep only those of a prompt's last token

    @property
    def keeps_experts_movable(self) -> bool:
        """Whether a budget buys only formats that can leave the GPU. A --max-size alone is meant to fit it whole."""
        return self.may_offload and (self.max_size is None or self.gpu_memory is not None)

    @property
    def mixes_layers(self) -> bool:
        """Whether layers may get other formats than the usual one. --effort alone leaves an asked format as it is."""
        if self.max_size is not None:
            return True
        return self.calibration is not None and not (self.calibration_is_implied and self.asked)

    @property
    def measures(self) -> bool:
        """Whether the model is run before it is written: on calibration data, or else on a short probe."""
        return self.calibration is not None or self.max_size is not None or self.dense == "auto"

    @property
    def precisions(self) -> list[Precision]:
        """Those that the options name for experts."""
        return [self.precision, *(other for _, other in self.layer_formats)]

    @property
    def private_files(self) -> list[Path]:
        """The files and folders that belong to the run, and not to its model."""
        given = [self.inputs, self.report, self.checkpoint]
        if self.calibration != "auto":
            given.append(self.calibration)
        return [Path(each) for each in given if isinstance(each, (str, os.PathLike))]

    def recorded(self) -> dict[str, Any]:
        """Lists what shaped the output, with no path in it."""
        calibration = self.calibration
        if calibration not in (None, "auto"):
            calibration = "data"
        return {
            "target": self.target.name,
            "format": self.precision.format.name,
            "block_size": self.precision.block or "channel",
            "zero_points": self.precision.zero_points,
            "effort": self.effort.name,
            "method": self.method,
            "calibration": calibration,
            "max_size": self.max_size,
            "dense": self.dense,
            "exclude": list(self.exclude),
            "layer_format": [f"{glob}={p.format.name}:{block_name(p.block)}" for glob, p in self.layer_formats],
            "allow_partial": self.allow_partial,
            **{name: getattr(self, name) for name in ("gpu_memory", "context", "kv_cache") if getattr(self, name)},
        }


def parse_block(text: object) -> Block:
    if text == "channel":
        return None
    if not str(text).isdecimal() or not 0 < len(str(text)) < 9 or not int(str(text)):
        raise UsageError(f"--block-size must be a positive number or 'channel', not '{text}'")
    return int(str(text))


def require(target: Target, *precisions: Precision) -> None:
    for precision in precisions:
        reason = objection(target, precision)
        if reason:
            raise UsageError(reason)


def size_option(name: str, request: int | str | None) -> int | None:
    if request is None:
        return None
    nbytes = parse_size(str(request))
    if not nbytes:
        raise UsageError(f"{flag(name)} takes a size such as 12GB or 800MiB, not '{request}'")
    return nbytes


def _path(value: PathLike | None) -> Path | None:
    if value is None:
        return None
    return Path(value)


def report_path(value: PathLike | None) -> Path | None:
    if value is not None and Path(value).suffix.lower() not in (".json", ".html"):
        raise UsageError(f"--report must end in .json or .html, not '{value}'")
    return _path(value)


def _listed(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{pattern}={name}" for pattern, name in value.items()]
    if isinstance(value, (str, int)):
        return [str(value)]
    return [str(item) for item in value]


def _layer_format(entry: str, usual: Precision, block_is_asked: bool, target: Target) -> tuple[str, Precision]:
    """Parses GLOB=FORMAT[:BLOCK]. Integers take the usual zero points, and a block that was asked for."""
    pattern, _, choice = entry.rpartition("=")
    name, _, own_block = choice.partition(":")
    if not pattern or name not in FORMATS:
        raise UsageError(f"--layer-format takes GLOB=FORMAT, with one of {', '.join(FORMATS)}; not '{entry}'")
    chosen = FORMATS[name]
    are_integers = chosen.codec.is_integer and usual.format.codec.is_integer
    inherits = are_integers and usual.block in target.blocks(chosen, usual.zero_points)
    block = target.default_block(chosen)
    if own_block:
        block = parse_block(own_block)
    elif inherits and block_is_asked:
        block = usual.block
    return pattern, Precision(chosen, block, usual.zero_points and inherits)


def _with_defaults(given: Mapping[str, Any], scopes: Collection[str]) -> dict[str, Any]:
    known = [name for name, option in OPTIONS.items() if option.scope in scopes]
    for name, value in given.items():
        if name not in known:
            raise UsageError(f"there is no option '{name}' here; the options are {', '.join(known)}")
        if CHOICES[name] and value is not None and value not in CHOICES[name]:
            raise UsageError(f"{flag(name)} must be one of {', '.join(CHOICES[name])}, not '{value}'")
    defaults = {name: option.default for name, option in OPTIONS.items()}
    return defaults | {name: value for name, value in given.items() if value is not None}


def resolve_options(given: Mapping[str, Any], scopes: Collection[str] = EVERY_SCOPE) -> Settings:
    values = _with_defaults(given, scopes)
    chosen, block_is_asked = FORMATS[values["format"]], values["block_size"] is not None
    named = TARGETS.get(values["target"], plain_target())  # whichever `auto` comes to has its default blocks
    block, dense_block = named.default_block(chosen), None  # the experts' own default says nothing of the others'
    if block_is_asked:
        block = dense_block = parse_block(values["block_size"])
    precision = Precision(chosen, block, bool(values["zero_points"]))
    layer_formats = [_layer_format(each, precision, block_is_asked, named) for each in _listed(values["layer_format"])]
    precisions = [precision, *(other for _, other in layer_formats)]
    gpu_memory = size_option("gpu_memory", values["gpu_memory"])
    target = TARGETS.get(values["target"]) or default_target(precisions, gpu_runs=gpu_memory is not None)
    if gpu_memory is not None and not target.can_offload:
        raise UsageError(f"--gpu-memory plans for --target {default_target([], True).name}, not {target.name}")
    if values["kv_cache"] and not all(provider.quantizes_caches for provider in target.providers):
        raise UsageError(f"--kv-cache: the attention of the {target.name} target takes only floats")
    require(target, *precisions)
    gpu_asked_for(str(values["device"]))
    if values["text_column"] is not None and values["calibration"] is None:
        raise UsageError("--text-column names a column of the calibration file; add --calibration FILE")
    effort = EFFORTS[values["effort"]]
    # The other two methods have always meant their uncalibrated selves, unless there is a --calibration.
    is_implied = effort.calibrates and values["calibration"] is None and values["method"] in (None, "gptq")
    calibration = "auto" if is_implied else _calibration(values["calibration"])
    matmul_precision = None
    if values["dense"] in FORMATS:
        matmul_precision = Precision(FORMATS[values["dense"]], dense_block)
    return Settings(
        target=target,
        target_is_auto=values["target"] == "auto" and gpu_memory is None,
        device=values["device"],
        precision=precision,
        asked=frozenset(filter(given.get, ("format", "block_size", "zero_points"))),
        effort=effort,
        method=_method(values["method"], calibration is not None, precision),
        calibration=calibration,
        calibration_is_implied=is_implied,
        text_column=values["text_column"],
        checkpoint=_path(values["checkpoint"]),
        max_size=size_option("max_size", values["max_size"]),
        dense=values["dense"],
        matmul_precision=matmul_precision,
        exclude=tuple(_listed(values["exclude"])),
        layer_formats=tuple(layer_formats),
        allow_partial=bool(values["allow_partial"]),
        inputs=values["inputs"],
        max_memory=size_option("max_memory", values["max_memory"]),
        validate=not values["no_validate"],
        max_shard_size=size_option("max_shard_size", values["max_shard_size"]),
        report=report_path(values["report"]),
        force=bool(values["force"]),
        gpu_memory=gpu_memory,
        context=_context(values["context"]),
        kv_cache=values["kv_cache"],
        may_offload=gpu_memory is not None,
    )


def _context(request: object) -> int | None:
    if request is None:
        return None
    if not str(request).isdecimal() or int(str(request)) < 2:
        raise UsageError(f"--context takes a number of tokens, not '{request}'")
    return int(str(request))


def _calibration(source: Any) -> str | list[Any] | None:
    """Turns a path into text, and feeds into a list, since each of a folder's models goes through them."""
    if source is None:
        return None
    if isinstance(source, (str, os.PathLike)):
        return os.fspath(source)
    if isinstance(source, Mapping):
        return [source]
    if not isinstance(source, Iterable):
        raise UsageError("calibration must be a path, 'auto', or an iterable of feeds")
    return list(itertools.islice(source, _MOST_FEEDS))


def _method(request: str | None, calibrated: bool, precision: Precision) -> str:
    has_feedback = precision.format.codec.can_be_calibrated
    if request == "gptq" and not calibrated:
        raise UsageError("--method gptq needs statistics; add --calibration FILE or --calibration auto")
    if request == "gptq" and not has_feedback:
        raise UsageError(f"--method gptq does not work on {precision.format.name}; use search")
    if request:
        return request
    if calibrated and has_feedback:
        return "gptq"
    return "search"
