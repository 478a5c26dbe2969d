"""How the runtime finds the weights of a model that is no file: by UTF-8 paths below one folder."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath

from onnx_qmoe.io.datafile import INLINE_BELOW
from onnx_qmoe.io.tensors import FileTensor


def shared_folder(files: Iterable[PurePath]) -> Path:
    return Path(os.path.commonpath([file.parent for file in files]))


def _can_be_named_together(files: Collection[PurePath]) -> bool:
    try:
        depth = len(shared_folder(files).parts)
        "".join(part for file in files for part in file.parts[depth:]).encode()
    except ValueError:  # two drives, or a name that is not UTF-8
        return False
    return True


def out_of_reach(files: Collection[PurePath], spill: PurePath) -> set[PurePath]:
    """The files whose tensors must be copied to `spill`, so that the rest can be named together with it."""
    if _can_be_named_together(files):
        return set()
    return {file for file in files if not _can_be_named_together([file, spill])}


def is_mappable(tensor: object) -> bool:
    """A tensor inside a graph file may start at any byte, and kernels expect their elements to be aligned."""
    if not isinstance(tensor, FileTensor) or tensor.nbytes < INLINE_BELOW:
        return False
    return (tensor.offset or 0) % max(1, tensor.dtype.bitwidth // 8) == 0
