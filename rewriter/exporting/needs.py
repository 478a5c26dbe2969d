"""What an export takes of the disks and the memory, known before any weight is downloaded."""

from __future__ import annotations

import math
import shutil
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_qmoe.errors import OutputError, UsageError
from onnx_qmoe.execution.memory import MIB
from onnx_qmoe.exporting.checkpoint import Checkpoint
from onnx_qmoe.machine import free_memory
from onnx_qmoe.targets.target import Export
from onnx_qmoe.text import size

_IDLE = 900 * MIB  # the command, and torch with transformers and mobius
_BYTES_AN_EXPERT = 100_000  # of the graph while it is built


class Outline(NamedTuple):
    parameters: int
    largest_matrix: int = 0
    experts: int = 0  # of all layers


def require_memory(checkpoint: Checkpoint, outline: Outline, limit: int | None) -> None:
    """The checkpoint is mapped, and one tensor at a time is converted. A quantized one is decoded whole."""
    needed = _IDLE + _BYTES_AN_EXPERT * outline.experts + 12 * outline.largest_matrix
    if checkpoint.is_quantized:
        needed += 4 * outline.parameters
    if limit is not None and limit < needed:
        raise UsageError(f"--max-memory is too small: the export needs at least {math.ceil(needed / MIB)}MiB")
    if (free := free_memory() + _IDLE // 2) < needed:  # that half is in use by now
        raise UsageError(f"exporting {checkpoint.label} needs {size(needed)} of memory, and {size(free)} are free")


def require_disks(checkpoint: Checkpoint, outline: Outline, how: Export, bits: int, export: Path, output: Path) -> None:
    """Whatever shares a disk is added up, since all three are there at once."""
    wanted = [
        ("the download", checkpoint.folder, sum(checkpoint.sizes[name] for name in checkpoint.absent)),
        ("the float export", export, outline.parameters * np.dtype(how.dtype).itemsize),
        ("the output", output, outline.parameters * (bits + 1) // 8),
    ]
    disks = defaultdict(list)
    for label, path, nbytes in wanted:
        place = next(filter(Path.exists, (path.absolute(), *path.absolute().parents)))
        if nbytes:
            disks[place.stat().st_dev].append((f"{size(nbytes)} for {label}", place, nbytes))
    for shares in disks.values():
        labels, places, amounts = zip(*shares, strict=True)
        if (free := shutil.disk_usage(places[0]).free) < sum(amounts):
            raise OutputError(
                f"{checkpoint.label} needs {', '.join(labels)}, but that disk has {size(free)} free; make room, or "
                "name other disks with -o, --keep-export and HF_HOME"
            )
