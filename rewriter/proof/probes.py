"""The routings and inputs that a reduced subgraph is run on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_qmoe.proof.frames import Frame, Shape
from onnx_qmoe.proof.reduced import widened
from onnx_qmoe.rules.moe.layer import MoeLayer
from onnx_qmoe.rules.moe.region import Input, Region


class Probe(NamedTuple):
    name: str
    ids: np.ndarray  # [decisions, k] of the router's classes
    spread: float = 1.0  # of x
    drops: bool = False  # whether some weights are zero, or too small to pass a threshold


class Probes:
    """Makes the probes for one frame, in which the router decides for each token or for each sequence."""

    def __init__(self, layer: MoeLayer, region: Region, frame: Frame, random: np.random.Generator) -> None:
        self._layer, self._region, self._frame, self._random = layer, region, frame, random
        self._first, self._experts, self._k = layer.routing.skipped_before, len(layer.experts), layer.routing.k
        choosing = [
            math.prod(shape) // math.prod(each.tail)
            for each, shape in zip(region.inputs.values(), frame.inputs, strict=True)
            if each.role in ("ids", "sparse weights", "scores")
        ]
        self._decisions = max(1, min(choosing, default=math.prod(frame.batch)))

    def every_pair(self) -> Iterator[Probe]:
        """Yield probes until every expert has been in every slot. The first few already use every expert."""
        order = self._random.permutation(self._experts) + self._first
        offsets = np.arange(self._k) * self._experts // self._k
        for first in range(0, self._experts, self._decisions):
            ids = order[(first + np.arange(self._decisions)[:, None] + offsets) % self._experts]
            yield Probe("every expert in every slot", self._random.permutation(ids))

    def every_expert(self) -> Iterator[Probe]:
        return itertools.islice(self.every_pair(), math.ceil(math.ceil(self._experts / self._k) / self._decisions))

    def lopsided(self) -> Iterator[Probe]:
        shuffled = self._random.random((self._decisions, self._experts)).argsort()
        yield Probe("random routing", shuffled[:, : self._k] + self._first, drops=True)
        for name, chosen in (("first", np.arange(self._k)), ("last", self._experts - 1 - np.arange(self._k))):
            yield Probe(f"all tokens on the {name} experts", np.tile(chosen + self._first, (self._decisions, 1)))

    def crowded(self) -> Iterator[Probe]:
        """Yield probes until each expert has had all the tokens."""
        for first in range(0, self._experts, self._k):
            chosen = (first + np.arange(self._k)) % self._experts + self._first
            yield Probe("all tokens on the same experts", np.tile(chosen, (self._decisions, 1)))

    def extremes(self) -> Iterator[Probe]:
        routing, limit = self._layer.routing, self._layer.activation.limit
        spread = 2 * limit if limit < math.inf else 8.0
        for probe in self.every_expert():
            yield probe._replace(name="activations past the clamps", spread=spread)
        yield from self.lopsided()
        ids = next(self.every_pair()).ids
        yield Probe("weights that are zero", ids, drops=True)
        if not routing.distinct:
            yield Probe("an expert listed twice", np.where(self._some((len(ids), 1), 0.3), ids[:, :1], ids))
        for stray in routing.stray_ids:
            yield Probe(f"the id {stray}", np.where(self._some(ids.shape, 0.2), stray, ids))

    def _some(self, shape: Shape, share: float) -> np.ndarray:
        chosen = self._random.random(shape) < share
        chosen.flat[0] = True
        return chosen

    def feeds(self, probe: Probe) -> list[np.ndarray]:
        """An array for each of the region's inputs."""
        arrays = []
        for (value, each), shape in zip(self._region.inputs.items(), self._frame.inputs, strict=True):
            dtype = widened(self._region.dtypes[value])
            arrays.append(self._array(each, shape, dtype, probe).reshape(shape).astype(dtype.numpy()))
        return arrays

    def _array(self, given: Input, shape: Shape, dtype: ir.DataType, probe: Probe) -> np.ndarray:
        role, random = given.role, self._random
        if role == "x":
            return random.standard_normal(shape) * probe.spread
        if role == "addend":
            return random.standard_normal(shape)
        columns = math.gcd(math.prod(given.tail), math.prod(shape))
        rows = math.prod(shape) // columns
        ids = probe.ids[np.arange(rows) * len(probe.ids) // rows]
        if role == "ids":
            return ids
        hits = ids[:, :, None] == np.arange(columns)
        if role == "scores":  # like probabilities, whose top k are the probe's ids in order
            ranks = (hits * np.linspace(0.65, 0.3, self._k)[:, None]).max(axis=1)
            return ranks + random.uniform(0.05, 0.25, (rows, 1)) + random.uniform(0, 0.3 / self._k, ranks.shape)
        array = np.ones((rows, columns))
        if dtype.is_floating_point():
            array = random.uniform(0.2, 1.5, array.shape)
        if probe.drops:
            array *= random.choice([0, 1e-4, 1, 1], (rows, 1)) * random.choice([0, 1, 1, 1], array.shape)
        if role == "sparse weights":
            return array * hits.any(axis=1)
        if role == "inverted mask":
            return array == 0
        return array
