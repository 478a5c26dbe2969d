"""Text for a decoder that takes embeddings, as in a folder with vision: the folder's embedding model makes them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from onnx_qmoe.calibration.data import Batches
from onnx_qmoe.execution.feeds import FeedMaker
from onnx_qmoe.execution.runtime import Feeds
from onnx_qmoe.execution.segments import Executor, Run
from onnx_qmoe.io.load import Loaded
from onnx_qmoe.targets.target import Provider


class Embedder(NamedTuple):
    model: ir.Model
    maker: FeedMaker

    def embedded(self, batches: Batches, decoder: FeedMaker, executor: Executor, provider: Provider) -> Batches:
        """Turns its own feeds into the decoder's."""
        output = self.model.graph.outputs[0]
        runs = [Run(feeds, [output]) for feeds in (*batches.feeds, batches.probe)]
        executor.run(self.model, provider, runs)

        def for_the_decoder(run: Run) -> Feeds:
            return decoder.make(self.maker.leading(run.feeds), given={output.name or "": run.values[output]})

        *feeds, probe = map(for_the_decoder, runs)
        return Batches(feeds, batches.origin, probe)


def find_embedder(decoder: Loaded, models: Iterable[Loaded]) -> Embedder | None:
    inputs = {value.name for value in decoder.model.graph.inputs}
    for loaded in models:
        outputs = loaded.model.graph.outputs
        if len(outputs) == 1 and outputs[0].name in inputs:
            maker = FeedMaker(loaded.model, loaded.folder)
            if maker.ids_name is not None:
                return Embedder(loaded.model, maker)
    return None
