"""The model card. Whatever comes from a model is checked against a pattern or goes into a code block."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.tokenizer import has_chat_template
from onnx_qmoe.options import CONVERT_DEFAULTS, OFF, flag
from onnx_qmoe.report import summary
from onnx_qmoe.report.records import Report
from onnx_qmoe.targets import HOST, TARGETS
from onnx_qmoe.text import printable, size
from onnx_qmoe.version import __version__

NAME = "README.md"
REPOSITORY = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
_WORD = re.compile(r"[A-Za-z0-9][\w.+-]{0,95}", re.ASCII)
_LICENCE_FIELDS = {
    "license": _WORD,
    "license_name": _WORD,
    "license_link": re.compile(r"https://[\w.~/%#?=&+-]+|LICEN[SC]E[\w.-]*", re.ASCII),
}
_USAGE = """\
import onnxruntime_genai as genai

model = genai.Model(".")  # this folder
tokenizer = genai.Tokenizer(model)
{prompt}
settings = genai.GeneratorParams(model)
settings.set_search_options(max_length={max_length})
generator = genai.Generator(model, settings)
generator.append_tokens(prompt)
while not generator.is_done():
    generator.generate_next_token()
print(tokenizer.decode(generator.get_sequence(0)[len(prompt) :]))"""
_CHAT = """\
messages = '[{"role": "user", "content": "What is the capital of France?"}]'
prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True))"""
_TEXT = 'prompt = tokenizer.encode("The capital of France is")'


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model came from, as far as that is known."""

    base_model: str | None = None
    front_matter: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of its card
    checkpoint_bytes: int | None = None

    @property
    def licence(self) -> dict[str, str]:
        found = {}
        for key, pattern in _LICENCE_FIELDS.items():
            value = self.front_matter.get(key)
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if isinstance(value, str) and pattern.fullmatch(value):
                found[key] = value
        return found


def hub_name(name: object, near: Path) -> str | None:
    """Configs and graphs keep what a model was loaded from, which may as well be a path."""
    if not isinstance(name, str) or not REPOSITORY.fullmatch(name):
        return None
    places = (Path(), near, *near.absolute().parents)
    return None if any((place / name.partition("/")[0]).is_dir() for place in places) else name


def _seal(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"<!-- onnx-qmoe replaces this card only while it is unchanged: {digest} -->\n"


def is_our_card(path: Path) -> bool:
    if not path.is_file():
        return False
    *lines, last = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True) or [""]
    return last == _seal("".join(lines))


def _code(*lines: str) -> str:
    """Indented, so that no text can end the block."""
    return textwrap.indent("\n".join(map(printable, lines)), "    ")


def _table(rows: summary.Table) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in lines)


def _scalar(text: str) -> str:
    """Quoted unless YAML is sure to read it as text."""
    is_plain = text[0].isalpha() and text.lower() not in ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    return text if is_plain else json.dumps(text)


def _front_matter(report: Report, origin: Origin, has_vision: bool) -> str:
    fields = {"base_model": origin.base_model, "base_model_relation": origin.base_model and "quantized"}
    fields |= origin.licence
    fields |= {"library_name": "onnxruntime-genai"}
    fields |= {"pipeline_tag": "image-text-to-text" if has_vision else "text-generation"}
    tags = ["onnx", "onnxruntime-genai", "moe", "quantized", report.options["format"]]
    lines = [f"{key}: {_scalar(value)}" for key, value in fields.items() if value]
    return "\n".join(["---", *lines, "tags:", *(f"- {tag}" for tag in tags), "---"])


def _command(report: Report, origin: Origin, options: Mapping[str, Any]) -> str:
    source = (origin.base_model or "CHECKPOINT") if report.command == "convert" else "EXPORT"
    words = ["onnx-qmoe", report.command, source, "-o", "FOLDER"]
    for name, value in options.items():
        if name == "calibration" and value == "data":
            value = "FILE"
        if name in CONVERT_DEFAULTS and report.command == "convert":
            value = value or OFF
        for each in filter(None, value if isinstance(value, list) else [value]):
            words += [flag(name)] if each is True else [flag(name), str(each)]
    return shlex.join(words)


def _sizes(report: Report, origin: Origin) -> str:
    rows = [["", "all", "the experts"]]
    if origin.checkpoint_bytes:
        rows.append(["the checkpoint", size(origin.checkpoint_bytes), ""])
    rows.append(["the ONNX export", size(report.bytes_before), size(report.cost.bytes_before)])
    rows.append(["this folder", size(report.bytes_after or 0), size(report.cost.bytes_after)])
    return _table(rows)


def _figures(report: Report) -> Iterator[str]:
    if report.validation is None:
        yield "It was not validated, so there are no figures."
        return
    yield f"Validation against the export: {summary.verdict(report)}."
    rows = [["step", "tokens", "KL, nats a token", "top-1 agreement", "error of the logits"]]
    for check in (check for part in report.models if part.validation for check in part.validation.outputs):
        if check.kl is not None:
            shares = map(summary.percent, (check.top1_agreement, check.relative_error))
            rows.append([check.step, str(check.tokens), f"{check.kl:.3g}", *shares])
    if len(rows) > 1:
        yield _table(rows)
        yield (
            f"These were measured on {summary.INPUTS[report.validation.inputs]}, in a few short rows. "
            "`onnx-qmoe eval` measures the same figures on more and longer text."
        )
    generation = report.generation
    if generation is None or generation.verdict == "not tried":
        yield "Generation in onnxruntime-genai was not tried."
    elif generation.verdict not in ("agrees", "not compared"):
        yield f"When it was tried in onnxruntime-genai, the result was: {generation.verdict}."
    else:
        yield f"It generated {summary.generated(dataclasses.replace(generation, reason=None))}."
        if generation.prompt and generation.answer:
            yield _code(f"prompt: {generation.prompt}", f"answer: {' '.join(generation.answer.split())}")


def render_card(report: Report, origin: Origin, options: Mapping[str, Any], config: GenaiConfig) -> str:
    """`options` are those of the command that makes this model again."""
    base, target = origin.base_model, TARGETS[report.options["target"]]
    title = name = "A mixture-of-experts model"
    if base:
        title, name = f"`{base.partition('/')[2]}`", f"[`{base}`](https://huggingface.co/{base})"
    package = target.providers[-1].serving.package or HOST.providers[0].serving.package
    accepted = [layer for layer in report.layers if layer.status == "accepted"]
    prompt = _CHAT if has_chat_template(config.folder) else _TEXT
    blocks = [
        _front_matter(report, origin, "vision" in config.parts),
        f"# {title}, quantized for ONNX Runtime",
        f"{name}, with its experts in ONNX Runtime's `QMoE` operator: {summary.formats(accepted)}. "
        f"It runs on {' and '.join(provider.label for provider in target.providers)}, and needs ONNX Runtime 1.32 or "
        "later. The base model's licence applies.",
        "## Usage",
        _code(f"pip install {package}"),
        f"```python\n{_USAGE.format(prompt=prompt, max_length=config.length_for(256))}\n```",
        "## Size",
        _sizes(report, origin),
        "## Measured",
        *_figures(report),
        "## How it was made",
        f"With onnx-qmoe {__version__}:",
        _code(_command(report, origin, options)),
    ]
    text = "\n\n".join(blocks) + "\n\n"
    return text + _seal(text)
