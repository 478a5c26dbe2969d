"""What each site saw, kept on disk so that memory holds one site's at a time."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onnx_qmoe.calibration.data import HELD_OUT_EVERY
from onnx_qmoe.numerics.reference import Traffic
from onnx_qmoe.ops.site import Site


class Tokens(NamedTuple):
    x: np.ndarray  # [T, H]
    mixing: np.ndarray  # [T, E]
    held_out: np.ndarray  # [T]
    batches: dict[int, slice]  # which tokens came from each batch


def is_held_out(batch: int, batches: int) -> bool:
    """Whole batches are held out, since neighbouring tokens are alike."""
    return batches > 1 and batch % HELD_OUT_EVERY == min(HELD_OUT_EVERY, batches) // 2


class ActivationStore:
    def __init__(self, folder: Path, batches: int) -> None:
        self._folder, self._batches = folder, batches
        self._seen: dict[Site, list[int]] = defaultdict(list)

    def __contains__(self, site: Site) -> bool:
        return site in self._seen

    def add(self, site: Site, batch: int, traffic: Traffic, mask: np.ndarray | None) -> None:
        x, mixing = traffic.x, traffic.mixing
        counts = np.isfinite(x).all(axis=1) & np.isfinite(mixing).all(axis=1)
        if mask is not None and mask.size == len(x):  # padding is no text
            counts &= mask.reshape(-1) != 0
        x, mixing = (np.where(counts[:, None], array, 0).astype(np.float32) for array in (x, mixing))
        if site.scales_input:
            x, mixing = x * mixing.sum(axis=1, keepdims=True), (mixing != 0).astype(np.float32)
        np.savez(self._folder / f"{site.name}-{batch}.npz", x=x, mixing=mixing)
        self._seen[site].append(batch)

    def load(self, site: Site) -> Tokens:
        xs, mixings, held_out, batches, start = [], [], [], {}, 0
        for batch in self._seen[site]:
            with np.load(self._folder / f"{site.name}-{batch}.npz") as stored:
                xs.append(stored["x"])
                mixings.append(stored["mixing"])
            count = len(xs[-1])
            tail = np.arange(count) >= count - max(1, count // HELD_OUT_EVERY)
            held_out.append(tail if self._batches == 1 else np.full(count, is_held_out(batch, self._batches)))
            batches[batch], start = slice(start, start + count), start + count
        return Tokens(np.concatenate(xs), np.concatenate(mixings), np.concatenate(held_out), batches)
