"""A checkpoint in, a checked float model out. Its weights stay in the checkpoint's files."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from onnx_qmoe.checks.validation.providers import recorded_target
from onnx_qmoe.command import Command
from onnx_qmoe.errors import InputError, RefusedError
from onnx_qmoe.execution.child import ChildCrash, ChildFailure
from onnx_qmoe.execution.memory import Memory, estimate_run
from onnx_qmoe.execution.placement import usable_providers
from onnx_qmoe.execution.runtime import RuntimeFailure
from onnx_qmoe.execution.segments import Executor
from onnx_qmoe.execution.text import encode, find_tokenizer
from onnx_qmoe.exporting import folder as files
from onnx_qmoe.exporting.checkpoint import CONFIG, Checkpoint
from onnx_qmoe.exporting.exporter import Exporter
from onnx_qmoe.exporting.float_model import models_of
from onnx_qmoe.exporting.generation import unused_settings
from onnx_qmoe.exporting.graph import Reference, TracedDecoder
from onnx_qmoe.exporting.locating import Request
from onnx_qmoe.exporting.parity import LayerCheck, tiny_model_fault, vision_fault
from onnx_qmoe.exporting.text import Text
from onnx_qmoe.genai.card import LOCAL_ADAPTER, Origin
from onnx_qmoe.genai.samples import Expected
from onnx_qmoe.io.folders import Source
from onnx_qmoe.io.load import Loaded, ModelLike, traced_model
from onnx_qmoe.io.metadata import recorded_options
from onnx_qmoe.ops.last_token import keep_last_token
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.quantization.writer import write_float_model
from onnx_qmoe.rules.graph.shapes import size_along
from onnx_qmoe.targets import plain_target
from onnx_qmoe.targets.target import Export, Target
from onnx_qmoe.text import first_line, size

# The largest values come with the first token and the first marks of punctuation.
_TEXT = "The river rose.\n\nBy morning, 3 of the 12 bridges were closed."
_TOKENS = 16
_HEADROOM = 2  # for what other texts give


class FloatExport(NamedTuple):
    """A folder with every file but the models, which are in memory."""

    folder: Path
    models: Sequence[Loaded]
    traced: TracedDecoder

    def source(self) -> Source:
        return Source(self.folder, models=self.models)

    def write_models(self, folder: Path, progress: ProgressCallback | None = None) -> None:
        for loaded in self.models:
            assert loaded.path is not None
            write_float_model(loaded.model, folder / loaded.path.relative_to(self.folder), progress)


@dataclasses.dataclass
class Exporting:
    """The steps for one checkpoint."""

    command: Command
    exporter: Exporter
    checkpoint: Checkpoint
    target: Target
    scratch: Path
    joins_projections: bool  # not where the user names weights
    text: Text

    def _refusal(self, why: object) -> RefusedError:
        family = self.checkpoint.read(CONFIG)["model_type"]
        return RefusedError(f"{self.checkpoint.label} is of the family {family}, which is not supported: {why}")

    def _export(
        self, checkpoint: Checkpoint, how: Export, target: Target, tokenizer: Expected | None = None
    ) -> FloatExport:
        try:
            traced = self.exporter.trace(checkpoint, how, tokenizer)
        except ChildCrash as crash:
            raise InputError(f"cannot trace {checkpoint.label}: {crash}") from None
        except ChildFailure as failure:
            raise self._refusal(failure) from None
        folder = _new_folder(self.scratch)
        models = models_of(traced, target, self.joins_projections)
        files.write_settings(checkpoint, traced, next(iter(models.values())), folder)
        weights = {(part.folder / name).resolve() for part in checkpoint.parts for name in part.weight_files()}
        loaded = [traced_model(model, folder / name, weights) for name, model in models.items()]
        return FloatExport(folder, loaded, traced)

    def export(self, how: Export) -> FloatExport:
        """Before the download, the models have blanks for weights."""
        Phase(self.command.progress, "exporting: tracing the model")
        export = self._export(self.checkpoint, how, self.target, self.text.expected)
        shutil.copytree(self.text.folder, export.folder, dirs_exist_ok=True)
        return export

    def origin(self) -> Origin:
        checkpoint, adapter = self.checkpoint, self.checkpoint.adapter
        front_matter = self.exporter.front_matter(checkpoint)
        merged = None
        if adapter is not None:
            merged = adapter.published() or LOCAL_ADAPTER
        return Origin(checkpoint.published(), front_matter, checkpoint.nbytes, merged)

    def download(self) -> None:
        self.exporter.download(self.checkpoint, self.command.progress)
        for part in self.checkpoint.parts:
            part.absent = []
            part.measure()

    def check_tiny_model(self) -> None:
        """Raises unless a tiny model with the checkpoint's config computes what transformers does."""
        Phase(self.command.progress, "exporting: checking a tiny model")
        tiny = Checkpoint(self.checkpoint.label, _new_folder(self.scratch))
        try:
            expected = self.exporter.write_tiny(self.checkpoint, tiny.folder)
        except ChildFailure as failure:
            note = f"transformers cannot make a tiny model of it ({failure}), so only a short prompt is compared"
            self.command.report.notes.append(note)
            return
        how = self.target.exports[0]._replace(dtype="float32", attention_dtype="float32")
        export = self._export(tiny, how, plain_target())
        keep_last_token(export.models[0].model)
        export.write_models(export.folder)
        try:
            fault = tiny_model_fault(export.folder, expected, self.command.runtime, self.scratch)
        except RuntimeFailure as failure:
            fault = f"its graph does not run ({first_line(failure, 200)})"
        if fault is not None:
            raise self._refusal(fault)

    def checked(self, export: FloatExport, max_memory: int | None) -> FloatExport:
        """Compares the real weights with transformers. Returns the export, or a wider one if its values need that."""
        Phase(self.command.progress, "exporting: running transformers")
        try:
            expected = self.exporter.reference(self.checkpoint, _tokens(export))
        except ChildFailure as failure:
            raise InputError(f"transformers cannot run {self.checkpoint.label}: {failure}") from None
        if not np.isfinite(expected.logits.max()):
            raise InputError(f"the logits of {self.checkpoint.label} are not finite in transformers; it is damaged")
        first, widest = self.target.exports[0], self.target.exports[-1]
        how = next((each for each in self.target.exports if _holds(each, expected)), widest)
        if how != first:
            why = f"the model's values reach {expected.largest:.3g}, too near the end of {first.attention_dtype}"
            self.command.report.notes.append(f"{why}, so it computes in {how.attention_dtype}")
            export = self.export(how)
        self.exporter.stop()  # the next steps need its memory
        self._check_layers(export, how, expected, max_memory)
        return export

    def _check_layers(self, export: FloatExport, how: Export, expected: Reference, max_memory: int | None) -> None:
        Phase(self.command.progress, "exporting: comparing each kind of layer")
        runtime = self.command.runtime
        provider = usable_providers(runtime, self.target.providers)[0][0]
        check = LayerCheck(export.traced, how, self.target, provider)
        budget = Memory(max_memory, export.models, uses_cupy=False).budget(estimate_run(check.model, provider))
        try:
            with Executor(runtime, budget, self.scratch) as executor:
                fault = check.fault(expected, executor)
                if fault is None and expected.image is not None:
                    fault = vision_fault(export.models[-1].model, expected.image, how, provider, executor)
        except RuntimeFailure as failure:
            fault = f"its graph does not run on {provider.label} ({first_line(failure, 200)})"
        if fault is not None:
            raise self._refusal(fault)


def _new_folder(scratch: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=scratch), "model").absolute()  # with the usual permissions
    folder.mkdir()
    return folder


@contextlib.contextmanager
def opened(
    command: Command,
    request: Request,
    target: Target,
    scratch: Path,
    exclude: Sequence[str],
    private: Sequence[Path] = (),
) -> Iterator[Exporting]:
    """Finds the checkpoint. Of one on the Hub it fetches all but the weights."""
    command.outputs.protect(*request.local_folders())
    with Exporter(scratch) as exporter:
        Phase(command.progress, "finding the checkpoint")
        checkpoint = request.locate(exporter)
        command.outputs.protect(*(part.folder for part in checkpoint.parts))
        for part in checkpoint.parts:
            part.private = list(private)
        text = Text.of(checkpoint, exporter, _new_folder(scratch), command.report)
        yield Exporting(command, exporter, checkpoint, target, scratch, not exclude, text)


def notes_on(traced: TracedDecoder, checkpoint: Checkpoint) -> list[str]:
    notes = [f"the sizes before are those of the float graph; the checkpoint has {size(checkpoint.nbytes)}"]
    if checkpoint.adapter is not None:
        notes.append(f"the adapter {checkpoint.adapter.label} is merged into {checkpoint.label}")
    unused = unused_settings(checkpoint)
    if unused:
        notes.append(f"the folder samples without the checkpoint's {', '.join(unused)}")
    if traced.why_limited:
        notes.append(
            f"the context ends at {traced.context:,} tokens, up to which the graph is exact: {traced.why_limited}"
        )
    if traced.left_out:
        notes.append(f"left out of the checkpoint, as the graph has no use for them: {', '.join(traced.left_out)}")
    return notes


def original_of(
    command: Command, given: ModelLike, request: Request | None, like: Loaded, scratch: Path, max_memory: int | None
) -> Source:
    """Returns what `like` is compared with. A checkpoint's `request` is traced, in the types that `like` has."""
    if request is None:
        source = Source(given)
        command.outputs.protect(source.folder)
        return source
    target = recorded_target(like.model) or plain_target()
    how = _export_like(like.model, target)
    exclude = recorded_options(like.model).get("exclude") or ()
    with opened(command, request, dataclasses.replace(target, exports=(how,)), scratch, exclude) as exporting:
        exporting.check_tiny_model()
        if not exporting.checkpoint.is_downloaded:
            exporting.download()
        export = exporting.checked(exporting.export(how), max_memory)
    decoder = dataclasses.replace(export.models[0], label=os.fspath(request.model))
    return Source(export.folder, models=[decoder])


def _export_like(model: ir.Model, target: Target) -> Export:
    """Returns the export whose logits and caches are those of a model for that target."""
    logits = model.graph.outputs[0]
    keys = next((value for value in model.graph.inputs if (value.name or "").endswith(".key")), logits)
    types = [value.dtype and value.dtype.numpy().name for value in (logits, keys)]
    how = next((each for each in target.exports if [each.dtype, each.attention_dtype] == types), target.exports[0])
    return how._replace(caches_latents=how.caches_latents and size_along(keys, 1) == 1)


def _holds(how: Export, expected: Reference) -> bool:
    return _HEADROOM * expected.largest < float(ml_dtypes.finfo(np.dtype(how.attention_dtype)).max)


def _tokens(export: FloatExport) -> list[int]:
    vocabulary, tokenizer = export.traced.vocabulary, find_tokenizer(export.folder)
    tokens = tokenizer and encode(tokenizer, _TEXT, vocabulary)
    drawn = np.random.default_rng(0).integers(vocabulary, size=_TOKENS).tolist()
    return [*(tokens or ()), *drawn][: min(_TOKENS, export.traced.context)]
