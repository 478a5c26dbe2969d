"""The options, defined once for the command line, the Python functions and the Olive pass."""

from __future__ import annotations

import dataclasses
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from onnx_qmoe.targets import TargetName
from onnx_qmoe.targets.formats import FormatName

PathLike = str | os.PathLike[str]
FeedMap = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Option:
    """How one option appears as a flag, and which commands take it."""

    help: str
    default: Any = None
    metavar: str | None = None
    repeats: bool = False
    scope: Literal["plan", "run", "files"] = "plan"  # `inspect` takes the first, a pass the first two


class Options(TypedDict, total=False):
    """The keyword arguments of `rewrite`, named as the flags."""

    target: Annotated[
        Literal["auto"] | TargetName,
        Option("Where the result runs. auto: cuda if it runs on this machine, else portable.", "auto"),
    ]
    device: Annotated[
        str, Option("Where to quantize. Any device writes any target.", "auto", "[auto|cpu|cuda|cuda:N]", scope="run")
    ]
    format: Annotated[FormatName, Option("The experts' weight format.", "int4")]
    block_size: Annotated[
        int | str | None,
        Option("Weights that share a scale. Default: 32, or what the format and target need.", metavar="N|channel"),
    ]
    zero_points: Annotated[bool, Option("Asymmetric integers: a little more accurate, and slower on CUDA.", False)]
    effort: Annotated[
        Literal["fast", "default", "best"],
        Option("Trade time for quality. fast does not calibrate; the others do, on our text if you give none.", "fast"),
    ]
    method: Annotated[
        Literal["rtn", "search", "gptq"] | None,
        Option("How codes and scales are chosen. Default: search, or gptq with calibration.", scope="run"),
    ]
    calibration: Annotated[
        PathLike | Iterable[FeedMap] | None,
        Option(
            "Text or chats (a file or a folder) or feeds (.npz) to calibrate on; auto needs none.",
            metavar="FILE|auto",
            scope="run",
        ),
    ]
    text_column: Annotated[
        str | None,
        Option("The column or key that holds the text, where there are several.", metavar="NAME", scope="run"),
    ]
    checkpoint: Annotated[
        PathLike | None,
        Option("Keep calibration's work here, so that a stopped run continues.", metavar="DIR", scope="run"),
    ]
    max_size: Annotated[
        int | str | None,
        Option("The largest output, such as 12GB. Formats are mixed to fit.", metavar="SIZE", scope="run"),
    ]
    gpu_memory: Annotated[
        int | str | None,
        Option("Plan for a GPU with this much free, such as 8GiB. Default: whichever loads it.", metavar="SIZE"),
    ]
    context: Annotated[
        int | None, Option("The tokens to plan the cache for, and a folder's max_length.", metavar="TOKENS")
    ]
    kv_cache: Annotated[Literal["int8", "int4"] | None, Option("Quantize the cache of keys and values.")]
    dense: Annotated[
        Literal["auto", "int4", "int8"] | None,
        Option("Also quantize the other constant MatMuls. auto: each as it needs, and the embedding too."),
    ]
    exclude: Annotated[
        str | Sequence[str], Option("Leave layers in float, by number, name or weight name.", (), "GLOB", repeats=True)
    ]
    layer_format: Annotated[
        str | Sequence[str] | Mapping[str, str],
        Option("Another format for some layers, as in 5=int8 or 5=int8:128.", (), "GLOB=FORMAT", repeats=True),
    ]
    allow_partial: Annotated[bool, Option("Rewrite the other layers when some are refused.", False)]
    inputs: Annotated[
        PathLike | FeedMap | None, Option("Your own inputs to check the model on.", metavar="FEEDS.npz", scope="run")
    ]
    max_memory: Annotated[
        int | str | None,
        Option(
            "The most memory to use, such as 8GiB. Default: half of what is free, up to that.",
            metavar="SIZE",
            scope="run",
        ),
    ]
    no_validate: Annotated[bool, Option("Do not run the two models. Matches are still proved.", False, scope="run")]
    max_shard_size: Annotated[
        int | str | None,
        Option("Split the data into files of at most this size, such as 2GB.", metavar="SIZE", scope="files"),
    ]
    report: Annotated[PathLike | None, Option("Write a report.", metavar="FILE.json|FILE.html", scope="files")]
    force: Annotated[bool, Option("Replace an existing output or report.", False, scope="files")]


def _literals(annotation: Any) -> tuple[str, ...]:
    if typing.get_origin(annotation) is Literal:
        return typing.get_args(annotation)
    return tuple(choice for part in typing.get_args(annotation) for choice in _literals(part))


_HINTS = typing.get_type_hints(Options, include_extras=True)
OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in _HINTS.items()}
TYPES: dict[str, Any] = {name: hint.__origin__ for name, hint in _HINTS.items()}
CHOICES: dict[str, tuple[str, ...]] = {name: _literals(annotation) for name, annotation in TYPES.items()}
CONVERT_DEFAULTS = {"dense": "auto", "effort": "default"}
OFF = "none"  # the flag's value that turns such a default off


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
