"""What an embedding makes of some tokens. Each row is used alone, so there is nothing to fit.

A tied table is fitted as the head, which comes later and is the more sensitive. Here it is plainly rounded.
"""

from __future__ import annotations

import numpy as np

from onnx_qmoe.calibration.experts import Outcome, Tokens
from onnx_qmoe.cupy_kernels.arrays import to_host
from onnx_qmoe.cupy_kernels.cpu.encoder import plainly_rounded
from onnx_qmoe.execution.runtime import RuntimeFailure
from onnx_qmoe.io.arrays import read_weight
from onnx_qmoe.ops.site import Replacement


def look_up(replacement: Replacement, tokens: Tokens) -> Outcome:
    [(_, [[linear]], (count, _), scheme)] = replacement.projections
    ids = to_host(tokens.x)[:, 0].astype(np.int64)
    outside = ids[(ids < -count) | (ids >= count)]
    if len(outside):
        raise RuntimeFailure(f"it has no embedding for the id {outside[0]}")
    distinct, places = np.unique(ids % count, return_inverse=True)
    exact = np.empty((len(distinct), linear.shape[1]), np.float32)
    for row, number in zip(exact, distinct.tolist(), strict=True):
        row[:] = read_weight(linear.matrix.taken(0, number))
    return Outcome(plainly_rounded(exact, scheme)[places[tokens.quantized]], exact[places[tokens.exact]], 0)
