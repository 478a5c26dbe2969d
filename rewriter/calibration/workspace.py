"""Where the fitting runs, NumPy or CuPy, and how much of a site it takes at a time."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from onnx_qmoe.calibration import matrices
from onnx_qmoe.cupy_kernels.arrays import BFLOAT16, Array
from onnx_qmoe.errors import UsageError
from onnx_qmoe.machine import thread_count
from onnx_qmoe.ops.site import Projection, Replacement
from onnx_qmoe.planning.effort import FAST
from onnx_qmoe.planning.plan import Plan
from onnx_qmoe.quantization.device import Device

_LARGEST_RESULT = 256 << 20
_PIECE_WEIGHTS = 1 << 23  # a larger matrix is cut by rows. It is fixed, since each piece is judged by itself.
_ROW_MULTIPLE = 128
_COPIES_OF_A_PIECE, _COPIES_OF_A_HESSIAN = 7, 4
_THREAD_BYTES, _GPU_BYTES = 400 << 20, 4 << 30  # larger groups are no faster
_GPU_THREADS = 2  # one reads and writes while the other computes
_GPU_ACTIVATION_BYTES = 8 << 30
_BYTES_AT_ONCE = 64 << 20


def pieces(projection: Projection) -> list[range]:
    rows, columns = projection.shape
    if not projection.scheme.can_be_cut:
        return [range(rows)]
    step = max(1, _PIECE_WEIGHTS // columns // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return [range(first, min(first + step, rows)) for first in range(0, rows, step)]


def site_bytes(replacement: Replacement, tokens: int) -> int:
    """Estimates what all experts share: the inputs, the routing, the result and the layer's own Hessian."""
    columns = replacement.projections[0].shape[1]
    shared_hessian = 0
    if replacement.experts > 1:
        shared_hessian = 4 * columns**2
    result = min(4 * tokens * replacement.width, max(_LARGEST_RESULT, 4 * tokens * columns))
    return 4 * tokens * (columns + 2 * replacement.experts) + result + shared_hessian


def expert_bytes(replacement: Replacement, tokens: int) -> int:
    """Estimates what one expert takes if this many tokens reach it."""
    needs = []
    for projection in replacement.projections:
        rows, columns = len(pieces(projection)[0]), projection.shape[1]
        is_last = projection is replacement.projections[-1]
        matrices = _COPIES_OF_A_PIECE * rows * columns + _COPIES_OF_A_HESSIAN * columns**2
        needs.append(matrices + tokens * (2 * columns + (rows if is_last else projection.shape[0])))
    return 4 * max(needs)


def fitting_bytes(replacement: Replacement, tokens: int, device: Device) -> int:
    """Estimates the least host memory in which a site can be fitted."""
    codes = max(projection.scheme.nbytes(1, projection.shape) for projection in replacement.projections)
    shared = site_bytes(replacement, tokens)
    if device.gpu is None:
        return max(shared + expert_bytes(replacement, tokens), 2 * codes)
    return 2 * max(shared, codes)


def most_tokens(plan: Plan, device: Device) -> int:
    """On a GPU, the widest site's activations must fit half of the card. Its size is the same in every run."""
    effort = plan.settings.effort
    if device.gpu is None or effort.most_tokens == effort.most_tokens_on_a_gpu:
        return effort.most_tokens
    import cupy

    card = min(cupy.cuda.Device(device.gpu).mem_info[1] // 2, _GPU_ACTIVATION_BYTES)
    widest = max((4 * 4 * each.projections[0].shape[1] for each in plan.replacements), default=1)  # four copies
    return min(effort.most_tokens_on_a_gpu, max(FAST.most_tokens, card // widest))


@dataclasses.dataclass(frozen=True)
class Workspace:
    xp: Any  # NumPy or CuPy
    nbytes: int
    active: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext  # for another thread
    read_matrices: Callable[[Projection, range, range], Array] = matrices.read_matrices

    @property
    def largest_result(self) -> int:
        """In bytes. A larger one, such as a head's, is gathered in a file."""
        if self.xp is np:
            return _LARGEST_RESULT
        return max(_LARGEST_RESULT, self.nbytes // 2)

    def upload(self, array: np.ndarray) -> Array:
        """Brings an array to where the fitting runs. It travels unwidened, since the GPU widens far faster."""
        if self.xp is np:
            return array
        if array.dtype == BFLOAT16:  # CuPy may lack the type
            return (self.upload(array.view(np.uint16)).astype(np.uint32) << 16).view(np.float32)
        return self.xp.asarray(array)

    def each(self, work: Callable[..., Any], tasks: Iterable[tuple], nbytes: int) -> list[Any]:
        """Runs tasks that each hold a few arrays of `nbytes` on threads. Beside a GPU, one core would set the pace."""

        def run(task: tuple) -> Any:
            with self.active():
                return work(*task)

        with ThreadPoolExecutor(max(1, min(thread_count(), _BYTES_AT_ONCE // max(1, nbytes)))) as pool:
            return list(pool.map(run, tasks))

    def share_out(self, replacement: Replacement, tokens: int, loads: list[int]) -> tuple[list[range], int]:
        """Returns the experts in groups that are fitted together, and how many groups may be at work at once."""
        spare = self.nbytes - site_bytes(replacement, tokens)
        needs = [expert_bytes(replacement, load) for load in loads]
        most_threads, most_bytes = (thread_count(), _THREAD_BYTES) if self.xp is np else (_GPU_THREADS, _GPU_BYTES)
        threads = max(1, min(most_threads, len(loads), spare // max(needs)))
        limit = min(spare // threads, most_bytes)
        groups, first = [], 0
        for expert in range(1, len(needs)):
            if sum(needs[first : expert + 1]) > limit:
                groups.append(range(first, expert))
                first = expert
        groups.append(range(first, len(needs)))
        return groups, min(threads, len(groups))


@contextlib.contextmanager
def open_workspace(device: Device, host_bytes: int) -> Iterator[Workspace]:
    if device.gpu is None:
        yield Workspace(np, host_bytes)
        return
    import cupy

    pool = cupy.cuda.MemoryPool()  # of our own, so that emptying it leaves the host's alone

    @contextlib.contextmanager
    def active() -> Iterator[None]:
        with cupy.cuda.Device(device.gpu), cupy.cuda.using_allocator(pool.malloc):
            yield

    with active(), ThreadPoolExecutor(device.threads) as readers:
        nbytes = min(cupy.cuda.Device().mem_info[0] // 2, _GPU_THREADS * _GPU_BYTES)
        try:
            yield Workspace(cupy, nbytes, active, matrices.GpuReader(device.gpu, readers).read_matrices)
        except cupy.cuda.memory.OutOfMemoryError:
            raise UsageError(
                "the GPU has not enough memory to calibrate; free some, or use --device cpu or --effort fast"
            ) from None
        finally:
            pool.free_all_blocks()
