"""The kernels alone, on weights that are already on the GPU, against a device copy and eager PyTorch."""

from __future__ import annotations

import dataclasses
import itertools
import statistics

import numpy as np

from benchmarks.common import show
from onnx_qmoe.cupy_kernels.arrays import FLOAT16, FLOAT32
from onnx_qmoe.cupy_kernels.scheme import Scheme

EXPERTS, ROWS, COLUMNS = 256, 1536, 2048  # 1.6 GB of float16, far more than the cache holds
SCHEMES = {
    "int4 block 32": Scheme(layout="sm80"),
    "int8 block 32": Scheme(bits=8, layout="sm80"),
    "int4 block 128": Scheme(block=128, layout="sm80"),
    "int4 per channel": Scheme(block=None, layout="sm80"),
}


def gpu_seconds(work) -> float:
    import cupy

    events = [cupy.cuda.Event() for _ in range(16)]
    for event in events:  # the launches queue up, so the GPU never waits for Python
        work()
        event.record()
    events[-1].synchronize()
    return statistics.median(cupy.cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(events[3:])) / 1000


def eager_pytorch(weights) -> float:
    """Signed-maximum int4 in blocks of 32, packed two to a byte but not for CUTLASS."""
    import torch

    blocks = torch.from_dlpack(weights).reshape(-1, 32)

    def quantize():
        scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)).float() / -8
        codes = (blocks / scales).round().clamp(-8, 7).add(8).to(torch.uint8)
        return codes[:, ::2] | codes[:, 1::2] << 4

    return gpu_seconds(quantize)


def main() -> None:
    import cupy

    from onnx_qmoe.cupy_kernels.cuda.launch import Launch, resident_matrices

    wide = cupy.random.standard_normal((EXPERTS, ROWS, COLUMNS), np.float32) * 0.02
    half, spare = wide.astype(np.float16), cupy.empty(wide.shape, np.float16)
    copy_rate = 2 * half.nbytes / gpu_seconds(lambda: spare.data.copy_from_device_async(half.data, half.nbytes))
    rows = [["kernel", "source", "rtn, GB/s moved", "of a copy", "search, GB/s of input"]]
    for name, scheme in SCHEMES.items():
        for weights, dtype in ((half, FLOAT16), (wide, FLOAT32))[: 2 if name == "int4 block 32" else 1]:
            for order, stack in (("[N, K]", weights), ("[K, N]", weights.reshape(-1, COLUMNS, ROWS).swapaxes(1, 2))):
                # Gate and up are separate sources whose rows alternate in the output, as in a real fc1.
                halves = [resident_matrices(part) for part in (stack[:, : ROWS // 2], stack[:, ROWS // 2 :])]
                matrices = [gate + up for gate, up in zip(*halves, strict=True)]
                rtn, search = (
                    Launch(matrices, dtype, (ROWS, COLUMNS), dataclasses.replace(scheme, search=on))
                    for on in (False, True)
                )
                rate = (weights.nbytes + sum(array.nbytes for array in rtn.outputs.values())) / gpu_seconds(rtn.run)
                searched = weights.nbytes / gpu_seconds(search.run)
                rows.append(
                    [name, f"{dtype} {order}", f"{rate / 1e9:.0f}", f"{rate / copy_rate:.0%}", f"{searched / 1e9:.0f}"]
                )
    show(f"Kernels; a device copy moves {copy_rate / 1e9:.0f} GB/s", rows)
    try:
        print(f"\nEager PyTorch, rtn without prepacking: {half.nbytes / eager_pytorch(half) / 1e9:.0f} GB/s of input")
    except ImportError:
        print("\nEager PyTorch: not installed")
