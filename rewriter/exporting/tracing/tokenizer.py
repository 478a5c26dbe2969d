"""What onnxruntime-genai needs of a tokenizer, and a checkpoint may have in another form."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from torch.utils._pytree import tree_leaves

from onnx_qmoe.exporting.checkpoint import GENERATION, Checkpoint
from onnx_qmoe.exporting.tracing import models


def complete_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    """Writes two files that older checkpoints go without. The folder holds no code that could come with them."""
    main, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if not main.exists() and any((folder / name).exists() for name in ("tokenizer.model", "vocab.json")):
        with contextlib.suppress(Exception):  # the summary names what is still missing
            config = models.read_config(checkpoint)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            tokenizer.backend_tokenizer.save(str(main))
    if main.exists() and not settings.exists():
        settings.write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}), encoding="utf-8")


def special_tokens(checkpoint: Checkpoint, config: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """A chat model's end of turn is often in generation_config.json alone."""
    sources = config, checkpoint.holder_of(GENERATION).read(GENERATION)

    def ids(name: str) -> list[int]:
        listed = tree_leaves([source.get(name) for source in sources])
        return list(dict.fromkeys(each for each in listed if isinstance(each, int) and 0 <= each < vocabulary))

    stops = ids("eos_token_id")
    first = {"bos_token_id": ids("bos_token_id"), "eos_token_id": stops, "pad_token_id": ids("pad_token_id") or stops}
    found: dict[str, Any] = {name: each[0] for name, each in first.items() if each}
    if len(stops) > 1:
        found["eos_token_id"] = stops
    return found
