"""Tries the usual faults on a matrix that does not fit its original."""

from __future__ import annotations

import dataclasses

import numpy as np

from onnx_qmoe.cupy_kernels.layout import decode
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.ops.site import QuantizedNode, Site, StoredProjection

_MOST_ROWS = 1024  # a fault of the whole matrix shows in its first rows


def first_rows(stored: StoredProjection, expert: int, parts: int) -> list[np.ndarray]:
    """Of each of the matrix's parts, decoded."""
    scheme, rows = stored.scheme, range(stored.shape[0])
    if scheme.can_be_cut:
        rows = rows[:_MOST_ROWS]
    matrix = decode(stored.packed(range(expert, expert + 1), rows), (len(rows), stored.shape[1]), scheme)[0]
    return [matrix[scheme.rows_of_part(part, parts, len(rows))] for part in range(parts)]


@np.errstate(all="ignore")
def likeness(decoded: np.ndarray, original: np.ndarray) -> float:
    """The squared cosine, over the rows and columns that both have."""
    rows, columns = np.minimum(decoded.shape, original.shape)
    left, right = (each[:rows, :columns].astype(np.float64).ravel() for each in (decoded, original))
    return float(np.nan_to_num((left @ right) ** 2 / (left @ left) / (right @ right)))


def _resembles(decoded: np.ndarray, original: np.ndarray) -> bool:
    return likeness(decoded, original) > 0.6


def likely_cause(found: QuantizedNode, site: Site, expert: int, which: int, part: int, gain: float) -> str:
    stored, originals = found.projections[which], found.originals(site)[which]
    scheme, parts = stored.scheme, len(originals[0])
    siblings = first_rows(stored, expert, parts)
    decoded = siblings.pop(part)

    def original(index: int) -> np.ndarray:
        return read_weight(originals[index][part].matrix.taken(0, slice(len(decoded))))

    wanted = original(expert)
    if not np.isfinite(decoded).all():
        return "its scales are NaN or infinite"
    if not decoded.any():
        return "it is all zeros"
    if _resembles(decoded, wanted):
        return f"it is scaled by {gain:.2f}" if abs(gain - 1) > 0.02 else "some of its codes or scales are damaged"
    guesses = {"gate and up are swapped": siblings[0]} if siblings else {}
    if scheme.codec.packed_layout == "sm80" and not any(size % 64 for size in stored.shape):
        other = dataclasses.replace(scheme, layout="raw" if scheme.layout == "sm80" else "sm80")
        mark = f"the layout mark is wrong: the bytes are {'prepacked' if other.layout == 'sm80' else 'raw'}"
        guesses[mark] = first_rows(dataclasses.replace(stored, scheme=other), expert, parts)[part]
    if scheme.bits == 4:
        swap = {"raw": 1, "sm80": 8}.get(scheme.layout, 0)  # the column that shares a byte with column 0
        guesses["the nibbles of each byte are swapped"] = decoded[:, np.arange(decoded.shape[1]) ^ swap]
    for cause, guess in guesses.items():
        if _resembles(guess, wanted):
            return cause
    if _resembles(np.abs(decoded) - np.abs(decoded).mean(), np.abs(wanted) - np.abs(wanted).mean()):
        return "its scales have lost their signs"
    for index in range(len(originals)):
        if _resembles(decoded, original(index)):
            return f"it holds the weights of expert {index}"
    return "these are not the original's weights, or not in the order that its attributes say"
