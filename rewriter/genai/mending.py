"""Makes onnxruntime-genai's tokenizer give transformers' tokens, by spelling a folder's files in other ways."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from onnx_qmoe.execution.child import ChildFailure
from onnx_qmoe.genai.package import Genai
from onnx_qmoe.genai.respelling import Unspellable, respelt, without_spaces_after
from onnx_qmoe.genai.samples import FATAL, Expected, Sample
from onnx_qmoe.genai.tokenizer import CLASSES, MOST_SECONDS, SETTINGS, TEMPLATE, VOCABULARY
from onnx_qmoe.report.records import TextCheck
from onnx_qmoe.text import first_line

_BYTE_LEVEL_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class _Spelling(NamedTuple):
    files: Mapping[str, str]  # the texts that replace these
    changes: Sequence[str] = ()

    def also(self, name: str, text: str, change: str) -> _Spelling:
        return _Spelling({**self.files, name: text}, [*self.changes, f"{name} {change}"])


class Difference(NamedTuple):
    sample: Sample
    how: str
    is_in_the_template: bool = False

    def __str__(self) -> str:
        return f"{self.sample.what}: {self.how}"


def differences(genai: Genai, folder: Path, samples: Sequence[Sample]) -> list[Difference]:
    try:
        with genai.within(MOST_SECONDS):
            results = genai.ask("tokenize", str(folder.absolute()), samples)
    except ChildFailure as failure:
        return [Difference(each, f"the tokenizer does not load ({first_line(failure, 120)})") for each in samples]
    found = []
    for sample, (text, tokens) in zip(samples, results, strict=True):
        if tokens is None:
            found.append(Difference(sample, f"it fails ({first_line(text, 100)})", bool(sample.messages)))
        elif tokens != list(sample.tokens):
            found.append(Difference(sample, _first_difference(sample, text, tokens), text != sample.text))
    return found


def _first_difference(sample: Sample, text: str, tokens: list[int]) -> str:
    got, wanted, count = (text, sample.text, 24) if text != sample.text else (tokens, list(sample.tokens), 3)
    at = next((n for n, (a, b) in enumerate(zip(got, wanted, strict=False)) if a != b), min(len(got), len(wanted)))
    return f"it has {got[at : at + count]!r} where transformers has {wanted[at : at + count]!r}"


def verdict(genai: Genai, samples: Sequence[Sample], found: Sequence[Difference]) -> TextCheck:
    fatal = [each for each in found if each.sample.kind in FATAL]
    differing = {each.sample.kind for each in found}
    same = [kind for kind in dict.fromkeys(each.kind for each in samples) if kind not in differing]
    if fatal:
        return TextCheck("differs", str(fatal[0]), genai.version, same, list(map(str, found)))
    return TextCheck("agrees", None, genai.version, same, list(map(str, found)))


class Mender:
    """Tries spellings in a folder that has a genai_config.json, and leaves the best one there."""

    def __init__(self, genai: Genai, folder: Path, expected: Expected) -> None:
        self._genai, self._folder, self._expected = genai, folder, expected
        names = [name for name in (VOCABULARY, SETTINGS, TEMPLATE) if (folder / name).exists()]
        self._original = {name: (folder / name).read_text(encoding="utf-8") for name in names}

    def mend(self) -> tuple[Sequence[str], list[Difference]]:
        """Returns what was changed, and what still differs."""
        best = _Spelling({})
        found = self._try(best)
        if any(each.is_in_the_template for each in found):
            best, found = self._better(best, found, self._templates(best))
        if any(each.sample.kind in FATAL for each in found):
            best, found = self._better(best, found, self._tokenizers(best))
            if any(each.is_in_the_template for each in found) and TEMPLATE not in best.files:  # it did not load before
                best, found = self._better(best, found, self._templates(best))
        self._write(best)
        return best.changes, found

    def _write(self, spelling: _Spelling) -> None:
        for name, text in (self._original | dict(spelling.files)).items():
            (self._folder / name).write_text(text, encoding="utf-8", newline="\n")

    def _try(self, spelling: _Spelling) -> list[Difference]:
        self._write(spelling)
        return differences(self._genai, self._folder, self._expected.samples)

    def _better(
        self, best: _Spelling, found: list[Difference], others: Iterator[_Spelling]
    ) -> tuple[_Spelling, list[Difference]]:
        for other in others:
            its = self._try(other)
            if _badness(its) < _badness(found):
                best, found = other, its
            if not any(each.sample.kind in FATAL for each in found):
                break
        return best, found

    def _templates(self, start: _Spelling) -> Iterator[_Spelling]:
        with contextlib.suppress(Unspellable, TemplateError, RecursionError):
            text = respelt(self._expected.templates, self._expected.variables)
            yield start.also(TEMPLATE, text, "is spelt again, in the Jinja that onnxruntime-genai has")

    def _tokenizers(self, start: _Spelling) -> Iterator[_Spelling]:
        settings = json.loads(self._original[SETTINGS])
        for spelling in (start, *self._vocabularies(start)):
            if spelling is not start:
                yield spelling
            for name in (name for name in CLASSES if name != settings["tokenizer_class"]):
                text = json.dumps(settings | {"tokenizer_class": name}, indent=2, ensure_ascii=False) + "\n"
                yield spelling.also(SETTINGS, text, f'tokenizer_class: "{settings["tokenizer_class"]}" -> "{name}"')

    def _vocabularies(self, start: _Spelling) -> Iterator[_Spelling]:
        content = json.loads(self._original[VOCABULARY])
        first = content.get("pre_tokenizer") or {}

        def with_first(step: Mapping[str, Any], change: str) -> _Spelling:
            return start.also(VOCABULARY, json.dumps(content | {"pre_tokenizer": step}, ensure_ascii=False), change)

        steps = first.get("pretokenizers", [first])
        splits = [each for step in steps for each in _as_splits(step)]
        if splits != steps:
            yield with_first({"type": "Sequence", "pretokenizers": splits}, "splits text by regular expressions alone")
        if first.get("prepend_scheme") == "first" and "default" in self._expected.templates:
            # onnxruntime-genai puts a space after every special token, so the template must leave its own out.
            always = with_first(first | {"prepend_scheme": "always"}, "puts a space after each special token")
            chats = "".join(each.text for each in self._expected.samples if each.messages)
            tokens = [each["content"] for each in content["added_tokens"] if f"{each['content']} " in chats]
            for spelling in self._templates(always):
                yield spelling._replace(
                    files={**spelling.files, TEMPLATE: without_spaces_after(spelling.files[TEMPLATE], tokens)}
                )


def _badness(found: Sequence[Difference]) -> tuple[int, int]:
    return sum(each.sample.kind in FATAL for each in found), len(found)


def _as_splits(step: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """onnxruntime-genai follows a pre-tokenizer's Split steps, and passes over the others."""

    def split(pattern: str) -> dict[str, Any]:
        return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}

    if step.get("type") == "Digits":
        return [split(r"\p{N}" if step["individual_digits"] else r"\p{N}+")]
    if step.get("type") == "ByteLevel" and step.get("use_regex") and not step["add_prefix_space"]:
        return [split(_BYTE_LEVEL_WORDS), {**step, "use_regex": False}]
    return [step]
