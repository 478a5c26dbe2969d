"""Whether a model's trained values leave the range of its export's type, which no miniature shows."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnx_qmoe.execution.feeds import CannotMakeInput, FeedMaker
from onnx_qmoe.execution.memory import Memory, estimate_run
from onnx_qmoe.execution.placement import usable_providers
from onnx_qmoe.execution.runtime import Runtime, RuntimeFailure
from onnx_qmoe.execution.segments import Executor, Run
from onnx_qmoe.execution.text import encode, find_tokenizer
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.targets.target import Target

# The largest values come with the first token and the first marks of punctuation.
_TEXT = "The river rose in the night.\n\nBy morning, 3 of the 12 bridges were closed; nobody knew for how long."
_DRAWN_TOKENS = 24


def overflows(export: Loaded, target: Target, runtime: Runtime, limit: int | None, scratch: Path) -> bool:
    """One short run in segments. The validator would only fail the run, where a wider export can mend it."""
    model, maker = export.model, FeedMaker(export.model, export.folder)
    provider = usable_providers(runtime, target.providers)[0][0]
    room = Memory(limit, [export], uses_cupy=False).budget(estimate_run(model, provider))
    tokenizer = find_tokenizer(export.folder)
    tokens = tokenizer and encode(tokenizer, _TEXT, maker.vocabulary)
    ids = np.array([tokens]) if tokens else maker.draw_ids(1, _DRAWN_TOKENS, np.random.default_rng(0))
    logits = model.graph.outputs[0]
    try:
        run = Run(maker.make(ids), {logits})
        with Executor(runtime, room, scratch) as executor:
            executor.run(model, provider, [run])
    except (RuntimeFailure, CannotMakeInput):  # the validator meets it too, and reports it
        return False
    return not np.isfinite(np.asarray(run.values[logits])).all()
