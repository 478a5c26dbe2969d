"""Checks the options and fills in their defaults, before any file is read."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from onnx_qmoe.errors import UsageError
from onnx_qmoe.options import CHOICES, OPTIONS, flag
from onnx_qmoe.quantization.device import gpu_asked_for
from onnx_qmoe.targets import HOST, TARGETS, default_target, objection
from onnx_qmoe.targets.formats import FORMATS, Block, Precision, block_name
from onnx_qmoe.targets.target import Target
from onnx_qmoe.text import parse_size

EVERY_SCOPE = ("plan", "run", "files")
_MOST_FEEDS = 1 << 14  # more than calibration has tokens for


@dataclasses.dataclass(frozen=True)
class Settings:
    target: Target
    target_is_auto: bool
    device: str
    precision: Precision
    asked: frozenset[str]  # which of format, block_size and zero_points the user gave
    method: str
    calibration: Any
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

    @property
    def measures(self) -> bool:
        """Whether the model is run before it is written: on calibration data, or else on a short probe."""
        return self.calibration is not None or self.max_size is not None or self.dense == "auto"

    def for_a_gpu(self) -> Settings:
        """With the target that `auto` means where ONNX Runtime runs on the GPU."""
        precisions = [self.precision, *(other for _, other in self.layer_formats)]
        target = default_target(precisions, gpu_runs=True)
        for each in precisions:
            require(target, each)
        return dataclasses.replace(self, target=target)

    def recorded(self) -> dict[str, Any]:
        """What shaped the output, with no path in it."""
        calibration = self.calibration if isinstance(self.calibration, str) and self.calibration == "auto" else "data"
        return {
            "target": self.target.name,
            "format": self.precision.format.name,
            "block_size": self.precision.block or "channel",
            "zero_points": self.precision.zero_points,
            "method": self.method,
            "calibration": None if self.calibration is None else calibration,
            "max_size": self.max_size,
            "dense": self.dense,
            "exclude": list(self.exclude),
            "layer_format": [f"{glob}={p.format.name}:{block_name(p.block)}" for glob, p in self.layer_formats],
            "allow_partial": self.allow_partial,
        }


def parse_block(text: object) -> Block:
    if text == "channel":
        return None
    if not str(text).isdecimal() or not 0 < len(str(text)) < 9 or not int(str(text)):
        raise UsageError(f"--block-size must be a positive number or 'channel', not '{text}'")
    return int(str(text))


def require(target: Target, precision: Precision) -> None:
    if reason := objection(target, precision):
        raise UsageError(reason)


def size_option(name: str, request: int | str | None) -> int | None:
    if request is None:
        return None
    if not (nbytes := parse_size(str(request))):
        raise UsageError(f"{flag(name)} takes a size such as 12GB or 800MiB, not '{request}'")
    return nbytes


def report_path(value: Any) -> Path | None:
    if value is not None and Path(value).suffix.lower() not in (".json", ".html"):
        raise UsageError(f"--report must end in .json or .html, not '{value}'")
    return value and Path(value)


def _listed(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{pattern}={name}" for pattern, name in value.items()]
    return [str(value)] if isinstance(value, (str, int)) else [str(item) for item in value]


def _layer_format(entry: str, usual: Precision, block_is_asked: bool, target: Target) -> tuple[str, Precision]:
    pattern, _, choice = entry.rpartition("=")
    name, _, block = choice.partition(":")
    if not pattern or name not in FORMATS:
        raise UsageError(f"--layer-format takes GLOB=FORMAT, with one of {', '.join(FORMATS)}; not '{entry}'")
    chosen = FORMATS[name]
    inherits = chosen.grid == usual.format.grid == "int" and usual.block in target.blocks(chosen, usual.zero_points)
    default = usual.block if inherits and block_is_asked else target.default_block(chosen)
    return pattern, Precision(chosen, parse_block(block) if block else default, usual.zero_points and inherits)


def resolve_options(given: Mapping[str, Any], scopes: Collection[str] = EVERY_SCOPE) -> Settings:
    known = [name for name, option in OPTIONS.items() if option.scope in scopes]
    for name, value in given.items():
        if name not in known:
            raise UsageError(f"there is no option '{name}' here; the options are {', '.join(known)}")
        if CHOICES[name] and value is not None and value not in CHOICES[name]:
            raise UsageError(f"{flag(name)} must be one of {', '.join(CHOICES[name])}, not '{value}'")
    value_of = {name: option.default for name, option in OPTIONS.items()}
    value_of |= {name: value for name, value in given.items() if value is not None}

    chosen = FORMATS[value_of["format"]]
    named = TARGETS.get(value_of["target"], HOST)  # whichever `auto` comes to has the host's defaults
    block = named.default_block(chosen) if value_of["block_size"] is None else parse_block(value_of["block_size"])
    precision = Precision(chosen, block, bool(value_of["zero_points"]))
    matmul_block = None if value_of["block_size"] is None else block  # the experts' own default says nothing of it
    layer_formats = tuple(
        _layer_format(entry, precision, value_of["block_size"] is not None, named)
        for entry in _listed(value_of["layer_format"])
    )
    precisions = [precision, *(other for _, other in layer_formats)]
    target = TARGETS.get(value_of["target"]) or default_target(precisions)
    for each in precisions:
        require(target, each)
    gpu_asked_for(str(value_of["device"]))
    calibration, dense = value_of["calibration"], value_of["dense"]
    if value_of["text_column"] is not None and calibration is None:
        raise UsageError("--text-column names a column of the calibration file; add --calibration FILE")
    return Settings(
        target=target,
        target_is_auto=value_of["target"] == "auto",
        device=value_of["device"],
        precision=precision,
        asked=frozenset(filter(given.get, ("format", "block_size", "zero_points"))),
        method=_method(value_of["method"], calibration is not None, precision),
        calibration=_calibration(calibration),
        text_column=value_of["text_column"],
        checkpoint=None if value_of["checkpoint"] is None else Path(value_of["checkpoint"]),
        max_size=size_option("max_size", value_of["max_size"]),
        dense=dense,
        matmul_precision=Precision(FORMATS[dense], matmul_block) if dense in FORMATS else None,
        exclude=tuple(_listed(value_of["exclude"])),
        layer_formats=layer_formats,
        allow_partial=bool(value_of["allow_partial"]),
        inputs=value_of["inputs"],
        max_memory=size_option("max_memory", value_of["max_memory"]),
        validate=not value_of["no_validate"],
        max_shard_size=size_option("max_shard_size", value_of["max_shard_size"]),
        report=report_path(value_of["report"]),
        force=bool(value_of["force"]),
    )


def _calibration(source: Any) -> Any:
    """A path as text; feeds as a list, since a folder's models each go through them."""
    if source is None or isinstance(source, (str, os.PathLike)):
        return source and os.fspath(source)
    if not isinstance(source, Iterable):
        raise UsageError("calibration must be a path, 'auto', or an iterable of feeds")
    return [source] if isinstance(source, Mapping) else list(itertools.islice(source, _MOST_FEEDS))


def _method(request: str | None, calibrated: bool, precision: Precision) -> str:
    if request == "gptq" and not calibrated:
        raise UsageError("--method gptq needs statistics; add --calibration FILE or --calibration auto")
    has_feedback = precision.format.grid != "fp8"
    if request == "gptq" and not has_feedback:
        raise UsageError(f"--method gptq does not work on {precision.format.name}; use search")
    return request or ("gptq" if calibrated and has_feedback else "search")
