"""A chat as a folder's tokens, and tokens as text, as transformers makes them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from onnx_qmoe.datasets.chats import find_template
from onnx_qmoe.errors import InputError
from onnx_qmoe.execution.child import Child, ChildFailure
from onnx_qmoe.execution.text import find_tokenizer

_MOST_SECONDS = 20
_CONTEXT = 6  # tokens before a new one, on which its spelling may depend

Messages = Sequence[Mapping[str, str]]


class Prompts:
    """It owns the process in which the chat template runs."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer: Any = find_tokenizer(folder)
        if self._tokenizer is None:
            raise InputError(f"{folder} has no usable tokenizer.json, so it takes no text")
        self._template, self._sandbox = find_template(folder), Child()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._sandbox.__exit__()

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def tokens(self, messages: Messages, awaits_answer: bool = True) -> list[int]:
        """Without a template the texts follow one another, behind what the tokenizer adds, such as BOS."""
        if self._template is None:
            return list(self._tokenizer.encode("".join(each["content"] for each in messages)).ids)
        file, source, variables = self._template
        try:
            with self._sandbox.within(_MOST_SECONDS):
                text = self._sandbox.call(
                    "onnx_qmoe.datasets.sandbox", "prompt", source, variables, messages, awaits_answer
                )
        except ChildFailure as failure:
            raise InputError(f"the chat template in {file} fails: {failure}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def pieces(self, tokens: Iterable[int], after: Sequence[int]) -> Iterator[str]:
        """Yields the text that each token adds, which is empty until a character's bytes are all there."""
        window = [] if self.has_template else list(after[-_CONTEXT:])
        shown = self._tokenizer.decode(window)
        for token in tokens:
            window.append(token)
            text = self._tokenizer.decode(window)
            if text.endswith("\ufffd") or text == shown:
                yield ""
                continue
            yield text[len(shown) :]
            window = window[-_CONTEXT:]
            shown = self._tokenizer.decode(window)
        yield self._tokenizer.decode(window)[len(shown) :]
