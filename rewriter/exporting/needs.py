"""What a conversion takes of the disks and the memory, known before any weight is downloaded."""

from __future__ import annotations

import math
import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from onnx_qmoe.errors import OutputError, UsageError
from onnx_qmoe.execution.memory import MIB
from onnx_qmoe.text import size

EXPORTER_MEMORY = 1000 * MIB  # the command, and torch with transformers, a tiny model and a slab of weights


def require_memory(limit: int | None) -> None:
    if limit is not None and limit < EXPORTER_MEMORY:
        raise UsageError(f"--max-memory is too small: tracing needs at least {math.ceil(EXPORTER_MEMORY / MIB)}MiB")


def require_disks(label: str, wanted: Iterable[tuple[str, Path, int]]) -> None:
    """Takes what is to be stored, where, and its bytes. Whatever shares a disk is added up."""
    disks = defaultdict(list)
    for what, path, nbytes in wanted:
        place = next(filter(Path.exists, (path.absolute(), *path.absolute().parents)))
        if nbytes:
            disks[place.stat().st_dev].append((f"{size(nbytes)} for {what}", place, nbytes))
    for shares in disks.values():
        labels, places, amounts = zip(*shares, strict=True)
        free = shutil.disk_usage(places[0]).free
        if free < sum(amounts):
            raise OutputError(
                f"{label} needs {', '.join(labels)}, but that disk has {size(free)} free; make room, or "
                "name other disks with -o, --keep-export and HF_HOME"
            )
