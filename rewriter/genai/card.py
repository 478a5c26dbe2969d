"""The model card. Whatever comes from a model is checked against a pattern, or stays on one line of a code block."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from onnx_qmoe.genai.config import GenaiConfig
from onnx_qmoe.genai.tokenizer import has_chat_template
from onnx_qmoe.options import CONVERT_DEFAULTS, OFF, flag
from onnx_qmoe.report import summary
from onnx_qmoe.report.records import Generation, Report
from onnx_qmoe.targets import TARGETS
from onnx_qmoe.targets.target import Provider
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
_YAML_KEYWORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


class Published(NamedTuple):
    """A repository on the Hub."""

    name: str
    commit: str | None = None


LOCAL_ADAPTER = Published("ADAPTER")


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a model came from, as far as that is known."""

    base: Published | None = None
    front_matter: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of its card
    checkpoint_bytes: int | None = None
    adapter: Published | None = None

    @property
    def base_model(self) -> str | None:
        """The name of what was quantized, which is the adapter if that is published."""
        published = self.base
        if self.adapter not in (None, LOCAL_ADAPTER):
            published = self.adapter
        return published and published.name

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
    """Returns what a model says it was loaded from, if that is a name on the Hub and not a local path."""
    if not isinstance(name, str) or not REPOSITORY.fullmatch(name):
        return None
    places = (Path(), near, *near.absolute().parents)
    if any((place / name.partition("/")[0]).is_dir() for place in places):
        return None
    return name


def _seal(text: str) -> str:
    """Makes the card's last line, which shows whether anyone has edited the text."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"<!-- onnx-qmoe replaces this card only while it is unchanged: {digest} -->\n"


def is_our_card(path: Path) -> bool:
    if not path.is_file():
        return False
    *lines, last = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True) or [""]
    return last == _seal("".join(lines))


def _yaml_string(text: str) -> str:
    """Quotes the text unless YAML is sure to read it as a string."""
    if text[0].isalpha() and text.lower() not in _YAML_KEYWORDS:
        return text
    return json.dumps(text)


def _command(report: Report, origin: Origin, options: Mapping[str, Any]) -> str:
    source = ["EXPORT"]
    if report.command == "convert":
        base = origin.base or Published("CHECKPOINT")
        source = [
            base.name,
            *_flag_words("revision", base.commit),
            *_flag_words("adapter", origin.adapter and origin.adapter.name),
        ]
    words = ["onnx-qmoe", report.command, *source, "-o", "FOLDER"]
    for name, value in options.items():
        if name == "calibration" and value == "data":
            value = "FILE"
        if name in CONVERT_DEFAULTS and report.command == "convert":
            value = value or OFF
        words += _flag_words(name, value)
    return shlex.join(words)


def _flag_words(name: str, value: Any) -> list[str]:
    if not value:
        return []
    if value is True:
        return [flag(name)]
    if isinstance(value, list):
        return [word for each in value for word in _flag_words(name, each)]
    return [flag(name), str(value)]


def _package(provider: Provider) -> str | None:
    """Names the build of onnxruntime-genai to install. A provider in a plugin uses that of its fallback."""
    if provider.serving.package is None and provider.fallback is not None:
        return _package(provider.fallback)
    return provider.serving.package


def render_card(report: Report, origin: Origin, options: Mapping[str, Any], config: GenaiConfig) -> str:
    """Writes the card's text. `options` are those of the command that makes this model again."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        finalize=lambda value: printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"yaml": _yaml_string, "size": size, "percent": summary.percent}
    providers = TARGETS[report.options["target"]].providers
    checks = [check for part in report.models if part.validation for check in part.validation.outputs]
    generation = report.generation or Generation("not tried")
    text = templates.get_template("card.md.jinja").render(
        report=report,
        origin=origin,
        config=config,
        summary=summary,
        formats=summary.formats([layer for layer in report.layers if layer.status == "accepted"]),
        providers=providers,
        package=_package(providers[-1]),
        has_chat_template=has_chat_template(config.folder),
        logit_checks=[check for check in checks if check.kl is not None],
        generation=dataclasses.replace(generation, reason=None),  # which may hold local paths
        version=__version__,
        command=_command(report, origin, options),
    )
    return text + _seal(text)
