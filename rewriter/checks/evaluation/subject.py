"""One model under evaluation: what it takes, and what it gives."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.runtime import Feeds
from onnx_qmoe.genai.tuning import configured_options
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.planning.fitting import planned_context
from onnx_qmoe.planning.offload import PREFIX, Use, plan_offload
from onnx_qmoe.report.evaluation import ModelFigures
from onnx_qmoe.targets import TARGETS, plain_target


class Unmeasurable(Exception):
    """One model gets no figures. The others still do."""


def _declared(value: ir.Value, axis: int) -> int | None:
    if not value.shape:
        return None
    size = value.shape[axis]
    if not isinstance(size, int):
        return None
    return size


class Subject:
    def __init__(self, loaded: Loaded, label: str) -> None:
        self.loaded, self.label = loaded, str(loaded.label or loaded.path or label)
        self.maker = FeedMaker(loaded.model, loaded.folder)
        self.figures = ModelFigures(None, loaded.nbytes)
        if loaded.path is not None:
            self.figures.path = self.label
        self.provider = plain_target().providers[0]  # until it is placed
        self.why_untimed: str | None = None
        self.session_options: dict[str, str] = {}
        self.least_gpu_bytes = math.inf  # if it offloads
        self.inputs = {value.name or "" for value in loaded.model.graph.inputs}
        # Caches are left out: tools store them in different ways, and they show in the other outputs.
        results = [value for value in loaded.model.graph.outputs if value.name not in self.maker.carry]
        self.outputs = [value.name or "" for value in results]
        logits = self._find_logits(results)
        self.logits: str | None = None
        self.width: int | None = None
        if logits is not None:
            self.logits, self.width = logits.name, _declared(logits, -1)
        self.only_logits = self.predicts_tokens  # other models' outputs are all compared, number by number too
        self.declares_last_token_only = logits is not None and self._has_one_row(logits)

    def configure(self, gpu_memory: int | None) -> None:
        """Takes its folder's session options, and offloads as they say, unless the user names a card."""
        model, folder, target = self.loaded.model, self.loaded.folder, TARGETS[self.provider.name]
        self.session_options = configured_options(folder, self.provider)
        if not target.can_offload:
            return
        offload = plan_offload(model, target, Use(planned_context(model, folder, None), gpu_memory, all_logits=False))
        if gpu_memory is not None:
            self.session_options |= offload.session_options
        if f"{PREFIX}mode" in self.session_options:
            self.least_gpu_bytes = offload.least_gpu_bytes

    def _find_logits(self, results: list[ir.Value]) -> ir.Value | None:
        named = [value for value in results if "logits" in (value.name or "") and "router" not in (value.name or "")]
        if named:
            return min(named, key=lambda value: value.name != "logits")
        if not self.maker.vocabulary:
            return None
        for value in results:
            if _declared(value, -1) == self.maker.vocabulary and "hidden" not in (value.name or ""):
                return value
        return None

    def _has_one_row(self, logits: ir.Value) -> bool:
        return logits.shape is not None and len(logits.shape) == 3 and _declared(logits, 1) == 1

    @property
    def predicts_tokens(self) -> bool:
        """Whether it is a language model. A classifier has few logits, and an encoder's decoder reads other tokens."""
        if self.logits is None or self.maker.ids_name is None:
            return False
        is_wide = self.width is None or 2 * self.width > max(2, self.maker.vocabulary or 0)
        return is_wide and sum(name.endswith("input_ids") for name in self.inputs) <= 1

    def require_comparable(self, original: Subject) -> None:
        """Settles which of its outputs stand for the original's, and raises if none can."""
        remedy = "give models that were made from BEFORE"
        self.only_logits = original.only_logits
        if original.maker.ids_name and not self.maker.ids_name:
            raise InputError(f"{self.label} takes no token ids, and the original does; {remedy}")
        if original.logits is not None:
            if self.logits is None and original.logits not in self.outputs:
                raise InputError(f"{self.label} has no logits among its outputs, and the original has; {remedy}")
            self.logits = self.logits or original.logits
            if self.width and original.width and self.width != original.width:
                sizes = f"{self.width} logits a token, and the original {original.width}"
                raise InputError(f"{self.label} has {sizes}; {remedy}")
        else:
            self.logits = None
        if self.only_logits:
            return
        if set(original.outputs) <= set(self.outputs):
            self.outputs = original.outputs
        elif len(self.outputs) != len(original.outputs):
            missing = next(name for name in original.outputs if name not in self.outputs)
            raise InputError(f"{self.label} lacks the original's output '{missing}'; {remedy}")

    @property
    def compared(self) -> list[str]:
        if self.logits and self.only_logits:
            return [self.logits]
        return self.outputs

    def feeds(self, given: Mapping[str, np.ndarray], ids_name: str) -> Feeds:
        """Adapts the original's feeds: what this model does not take is dropped, and what it lacks is made."""
        own = {name: array for name, array in given.items() if name in self.inputs and name != ids_name}
        if ids_name in given and self.maker.ids_name is not None:
            own[self.maker.ids_name] = given[ids_name]
        return self.maker.complete(own, f"the sample for {self.label}")

    def fitted(self, ids: np.ndarray) -> np.ndarray:
        """Repeats one row of tokens, and pads its end, where the model fixes its sizes."""
        batch, length = self.maker.batch_shape(1, len(ids))
        return np.tile(np.pad(ids, (0, max(0, length - len(ids))), mode="edge")[:length], (batch, 1))
