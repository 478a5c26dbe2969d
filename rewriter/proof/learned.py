"""Tells learned weights from tables that a formula made: masks, position biases, filter banks, Fourier bases.

Training leaves a model tolerant of noise in its weights. Nothing says that of a formula's table, and a probe reads few
of its rows, so such a table is never quantized.
"""

from __future__ import annotations

import numpy as np

from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.rules.graph.views import Weight

_WINDOWS, _ROWS, _COLUMNS = 3, 32, 256  # of the sample
_MASKING = 1e4  # times the usual size
_RARER_SIGN, _FEWEST_SIZES = 0.05, 8
_UNEXPLAINED = 0.5  # of a line's variance


def why_not_learned(matrix: Weight) -> str | None:
    """What a sample of the matrix shows that training does not leave, if anything."""
    firsts = np.linspace(0, max(0, matrix.shape[0] - _ROWS), _WINDOWS).astype(int).tolist()
    windows = [read_weight(matrix.taken(0, slice(first, first + _ROWS))) for first in sorted(set(firsts))]
    numbers = np.concatenate([window[window != 0] for window in windows])
    if np.isnan(numbers).any():  # a damaged weight, which the quantizer names
        return None
    sizes = np.abs(numbers)
    if len(np.unique(sizes[:: max(1, len(sizes) // 4099)])) < _FEWEST_SIZES:
        return "it holds only a few different numbers"
    if not sizes.max() < _MASKING * max(1.0, float(np.median(sizes))):
        return "it holds the huge numbers of a mask"
    if not _RARER_SIGN < np.mean(numbers < 0) < 1 - _RARER_SIGN:
        return "its numbers have one sign"
    along_rows = [window[:, :_COLUMNS] for window in windows]
    along_columns = [window[:, :: max(1, window.shape[1] // _COLUMNS)].T for window in windows]
    if any(_is_predictable(np.concatenate(lines)) for lines in (along_rows, along_columns)):
        return "its numbers follow from their neighbours"
    return None


def _is_predictable(lines: np.ndarray) -> bool:
    """Whether most lines follow from the two entries before each, as ramps and waves do. Channels have no order."""
    lines = lines.astype(np.float64)
    shifted = np.stack([lines[:, :-2], lines[:, 1:-1], lines[:, 2:]], axis=2)
    shifted -= shifted.mean(axis=1, keepdims=True)
    shifted = shifted[shifted[:, :, 2].any(axis=1)]
    if not len(shifted):
        return True
    before, entries = shifted[:, :, :2], shifted[:, :, 2:]
    residuals = entries - before @ (np.linalg.pinv(before) @ entries)
    unexplained = np.square(residuals).sum(axis=(1, 2)) / np.square(entries).sum(axis=(1, 2))
    return bool(np.median(unexplained) < _UNEXPLAINED)
