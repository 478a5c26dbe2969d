"""What calibration has finished, in files: memory holds one site's at a time, and a checkpoint outlives the process."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.calibration.ledger import Ledger, reading, writing
from onnx_qmoe.cupy_kernels.arrays import Packed
from onnx_qmoe.execution.segments import Run
from onnx_qmoe.execution.spilled import Held, spill
from onnx_qmoe.io.tensors import bytes_of
from onnx_qmoe.ops.site import Replacement, Site
from onnx_qmoe.report.records import LayerCalibration

_SNAPSHOT = "snapshot"
_WAITING_WRITES = 3


class Snapshot(NamedTuple):
    """The runs as they left a site."""

    after: str
    values: Sequence[Mapping[ir.Value, Held]]  # of each run


class _Saved(NamedTuple):
    """An array in a file."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Store:
    """A folder of work. Data counts once a record names it; in a `lasting` store it is on the disk by then."""

    def __init__(self, folder: Path, lasting: bool, owner: str = "") -> None:
        self._folder = folder
        self._records: dict[str, Any] = {}  # where there is no ledger
        self._ledger: Ledger | None = None
        if lasting:
            self._ledger = Ledger(folder, owner)
        else:
            folder.mkdir(exist_ok=True)

    def record(self, name: str, contents: Any, files: Collection[Path] = ()) -> None:
        if self._ledger is None:
            self._records[name] = contents
        else:
            self._ledger.add(name, contents, files)

    def recorded(self, name: str) -> Any:
        if self._ledger is None:
            return self._records.get(name)
        return self._ledger.get(name)

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        """A failed write names the checkpoint, if there is one. Otherwise the store is on the output's disk."""
        if self._ledger is None:
            return contextlib.nullcontext()
        return writing(self._ledger.checkpoint)

    @contextlib.contextmanager
    def in_background(self) -> Iterator[Callable[..., None]]:
        """Gives a way to call this store's methods while the fitting goes on. All are done when the block ends."""
        slots = threading.Semaphore(_WAITING_WRITES)
        calls: list[Future[None]] = []

        def call(method: Callable[..., None], *arguments: Any) -> None:
            slots.acquire()
            future = writers.submit(method, *arguments)
            future.add_done_callback(lambda _: slots.release())
            calls.append(future)

        with ThreadPoolExecutor(_WAITING_WRITES) as writers:
            yield call
        for future in calls:
            future.result()

    def _write(self, path: Path, array: np.ndarray, offset: int = 0) -> None:
        if self._ledger is not None:
            self._ledger.release(path)
        path.touch()
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes_of(array).data)

    def _read(self, path: Path, nbytes: int, offset: int = 0) -> np.ndarray:
        if self._ledger is None:
            return np.fromfile(path, np.uint8, nbytes, offset=offset)
        self._ledger.require_unchanged(path)
        with reading(self._ledger.checkpoint, path):
            return np.fromfile(path, np.uint8, nbytes, offset=offset)

    def _save(self, name: str, array: np.ndarray) -> _Saved:
        with self._writing():
            self._write(self._folder / name, array)
        return _Saved(name, array.dtype.name, array.shape)

    def _load(self, name: str, dtype: str, shape: Sequence[int]) -> np.ndarray:
        data = self._read(self._folder / name, math.prod(shape) * np.dtype(dtype).itemsize)
        return data.view(dtype).reshape(shape)

    def write_codes(self, replacement: Replacement, which: int, expert: int, first_row: int, packed: Packed) -> None:
        """Writes consecutive experts' matrices, or the same rows of each."""
        _, _, shape, scheme = replacement.projections[which]
        for name, (dims, dtype) in scheme.arrays(1, shape).items():
            nbytes = math.prod(dims) * dtype.itemsize
            start = first_row * nbytes // shape[0]
            if name == "global_scales":
                start = 0
            for number, array in enumerate(packed.arrays()[name], expert):
                with self._writing():
                    self._write(self._codes(replacement, which, name), array.reshape(-1), number * nbytes + start)

    def packed(self, replacement: Replacement, which: int, expert: int) -> Packed:
        _, _, shape, scheme = replacement.projections[which]
        arrays = {}
        for name, (dims, dtype) in scheme.arrays(1, shape).items():
            nbytes = math.prod(dims) * dtype.itemsize
            data = self._read(self._codes(replacement, which, name), nbytes, expert * nbytes)
            arrays[name] = data.view(dtype).reshape(dims)
        return Packed(**arrays)

    def _codes(self, replacement: Replacement, which: int, name: str) -> Path:
        return self._folder / f"{_name(replacement)}-{which}.{name}"

    def finish(self, replacement: Replacement, found: LayerCalibration) -> None:
        files = [
            self._codes(replacement, which, name)
            for which, projection in enumerate(replacement.projections)
            for name in projection.scheme.arrays(1, projection.shape)
            if not replacement.keeps_codes
        ]
        self.record(_name(replacement), dataclasses.asdict(found), files)

    def finished(self, replacement: Replacement) -> LayerCalibration | None:
        fields = self.recorded(_name(replacement))
        if fields is None:
            return None
        return LayerCalibration(**fields)

    def save_snapshot(self, after: Site, runs: Sequence[Run], values: Callable[[], Sequence[ir.Value]]) -> None:
        """Saves the runs as they leave a site. `values` lists all of the model's, in a fixed order."""
        if self._ledger is None:
            return
        folder = self._folder / f"{_SNAPSHOT}-{after.name}"
        with self._writing():
            folder.mkdir(exist_ok=True)
        numbers, saved = {value: number for number, value in enumerate(values())}, []
        for index, run in enumerate(runs):
            arrays = {numbers[value]: array for value, array in run.values.items()}
            saved.append({n: self._save(f"{folder.name}/{index}-{n}", np.asarray(each)) for n, each in arrays.items()})
        files = [self._folder / each.name for run in saved for each in run.values()]
        self.record(_SNAPSHOT, [after.name, saved], files)
        self._remove_snapshots(but=folder)

    def drop_snapshots(self) -> None:
        if self._ledger is not None:
            self._ledger.remove(_SNAPSHOT)
            self._remove_snapshots()

    def _remove_snapshots(self, but: Path | None = None) -> None:
        for folder in set(self._folder.glob(f"{_SNAPSHOT}-*")) - {but}:
            shutil.rmtree(folder, ignore_errors=True)

    def load_snapshot(self, values: Sequence[ir.Value], scratch: Path) -> Snapshot | None:
        recorded = self.recorded(_SNAPSHOT)
        if recorded is None:
            return None
        after, saved = recorded
        runs = [{values[int(n)]: spill(self._load(*each), scratch) for n, each in run.items()} for run in saved]
        return Snapshot(after, runs)


def _name(replacement: Replacement) -> str:
    return f"{replacement.site.name}-{replacement.precision}".replace(" ", "-")
