"""Drives mobius. Runs in the exporter's process."""

from __future__ import annotations

import contextlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import mobius
import numpy as np
import onnx_ir as ir
import safetensors.torch
import torch
import transformers
from mobius.integrations.ort_genai import write_ort_genai_config

from onnx_qmoe.errors import InputError, RefusedError
from onnx_qmoe.exporting import repairs
from onnx_qmoe.exporting.checkpoint import CONFIG, PREPROCESSOR, PROCESSOR, TOKENIZER_FILES, Checkpoint
from onnx_qmoe.exporting.exporter import Reference
from onnx_qmoe.exporting.miniature import VOCABULARY, miniature, untrained
from onnx_qmoe.exporting.needs import Outline
from onnx_qmoe.progress import Phase, ProgressCallback
from onnx_qmoe.targets.target import Export
from onnx_qmoe.text import first_line

_TOKENS = 48
_USUAL_CONTEXT = 4096


def _write_config(checkpoint: Checkpoint, folder: Path) -> None:
    (folder / CONFIG).write_text(json.dumps(repairs.settings_for_mobius(checkpoint.read(CONFIG))), encoding="utf-8")


def _config(checkpoint: Checkpoint) -> Any:
    model_type = checkpoint.read(CONFIG)["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise RefusedError(
            f"{checkpoint.label} is of the family {model_type}, which transformers {transformers.__version__} does "
            "not support, and we run no code from a model's repository"
        )
    try:
        with tempfile.TemporaryDirectory() as folder:
            _write_config(checkpoint, Path(folder))
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"transformers cannot read {CONFIG} of {checkpoint.label}: {first_line(error, 160)}") from None


def outline(checkpoint: Checkpoint) -> Outline:
    """Raises for a family that mobius lacks. It would guess at one, by the names in its config."""
    config = _config(checkpoint)
    if config.model_type not in mobius.registry:
        raise RefusedError(
            f"{checkpoint.label} is of the family {config.model_type}, which mobius {mobius.__version__} does not "
            "support; export it in another way, and run `onnx-qmoe rewrite` on that"
        )
    try:
        with torch.device("meta"):
            tensors = dict(untrained(config).named_parameters())
    except Exception:
        return Outline(sum(checkpoint.sizes.values()) // 2)
    stacks = [tensor for tensor in tensors.values() if tensor.ndim == 3 and tensor.shape[1] > 1]
    matrices = [tensor.numel() for tensor in tensors.values() if tensor.ndim == 2]
    return Outline(sum(map(torch.numel, tensors.values())), max(matrices), sum(map(len, stacks)) // 2)


def make_reference(checkpoint: Checkpoint, folder: Path) -> Reference:
    config = _config(checkpoint)
    tokens = np.random.default_rng(0).integers(1, VOCABULARY // 2, _TOKENS)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def logits_of(model: Any) -> np.ndarray:
        return model(input_ids=torch.from_numpy(tokens[None]), use_cache=False).logits[0].numpy()

    model = miniature(config)
    model.save_pretrained(folder)
    logits: dict[int | None, np.ndarray] = {None: logits_of(model)}
    if window := getattr(config.get_text_config(), "sliding_window", None):
        logits[window] = logits_of(miniature(config, keeps_window=True))
    return Reference(Checkpoint(checkpoint.label, folder), tokens.tolist(), logits)


def _build(checkpoint: Checkpoint, export: Export, clean: Path) -> Any:
    weights: dict[str, Any] = {}
    for name in checkpoint.weight_files():
        weights |= safetensors.torch.load_file(checkpoint.folder / name)
    if any(tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1 for tensor in weights.values()):
        raise RefusedError(f"{checkpoint.label} has 8-bit weights; convert the model that it was made from")
    # Its own reader takes the links of a Hugging Face cache for an attack.
    with mock.patch("mobius._builder._download_weights", lambda _: dict(weights)):
        package = mobius.build(str(clean), dtype=export.dtype, execution_provider=export.provider)
    repairs.add_single_experts(package, weights)
    config = _config(checkpoint)
    repairs.unround_yarn(package, config)
    repairs.scale_latent_attention(package, config)
    repairs.widen_value_caches(package)
    if unset := repairs.unset_weights(package):
        raise ValueError(f"it finds no weights for {unset[0]}")
    for name, model in package.items():
        model.graph.name = name  # in place of our path
    return package


def export(checkpoint: Checkpoint, how: Export, folder: Path, progress: ProgressCallback | None = None) -> None:
    """mobius sees a folder with nothing but the config and the tokenizer, so no code can come with it."""
    Phase(progress, "exporting: building the graph")
    clean = folder / "checkpoint"
    clean.mkdir(parents=True)
    _write_config(checkpoint, clean)
    for name in filter(checkpoint.has, TOKENIZER_FILES):
        shutil.copyfile(checkpoint.folder / name, clean / name)
    _complete_tokenizer(clean)
    package = _build(checkpoint, how, clean)
    _save(package, folder, progress)
    # Unasked, mobius promises the usual context even where the rotary tables end sooner.
    positions = getattr(_config(checkpoint).get_text_config(), "max_position_embeddings", None)
    write_ort_genai_config(package, str(folder), ep=how.provider, context_length=positions or _USUAL_CONTEXT)
    for name in TOKENIZER_FILES:  # as they are: mobius would change the tokenizer's class without a check
        if (clean / name).exists():
            (clean / name).replace(folder / name)
    if (folder / PROCESSOR).exists():
        original = checkpoint.read(PREPROCESSOR) or checkpoint.read(PROCESSOR).get("image_processor", {})
        repairs.set_image_statistics(folder / PROCESSOR, original)
    for name in checkpoint.licences():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(checkpoint.folder / name, folder / name)
    shutil.rmtree(clean)


def _complete_tokenizer(folder: Path) -> None:
    """onnxruntime-genai needs these two files, which older checkpoints go without."""
    main, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not main.exists() and any((folder / name).exists() for name in ("tokenizer.model", "vocab.json")):
        with contextlib.suppress(Exception):  # the summary names what is still missing
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            tokenizer.backend_tokenizer.save(str(main))
    if main.exists() and not settings.exists():
        settings.write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}), encoding="utf-8")


def _save(package: Any, folder: Path, progress: ProgressCallback | None) -> None:
    """As the package's own `save` lays it out."""
    phase = Phase(
        progress,
        "exporting",
        sum(value.const_value.nbytes for value in repairs.initializers(package) if value.const_value is not None),
        "B",
    )
    for name, model in package.items():
        path = folder / name / "model.onnx" if len(package) > 1 else folder / "model.onnx"
        path.parent.mkdir(exist_ok=True)
        ir.save(model, path, external_data="model.onnx.data", callback=lambda tensor, _: phase.advance(tensor.nbytes))
