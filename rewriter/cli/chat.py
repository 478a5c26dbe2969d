"""`onnx-qmoe chat`: answers on stdout, and all else on stderr."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_qmoe.cli.display import say, stream
from onnx_qmoe.errors import InputError, UsageError
from onnx_qmoe.execution.placement import clashing_runtimes
from onnx_qmoe.genai import package
from onnx_qmoe.genai.config import NAME, GenaiConfig
from onnx_qmoe.genai.hosting import cpu_options, offload_options
from onnx_qmoe.genai.prompts import Prompts
from onnx_qmoe.genai.tuning import selected_provider, use_in
from onnx_qmoe.planning.settings import size_option
from onnx_qmoe.targets import PROVIDERS, TARGETS
from onnx_qmoe.targets.target import Provider
from onnx_qmoe.text import first_line, plural, size

if TYPE_CHECKING:
    from onnx_qmoe.genai.conversation import Conversation

_USUAL_TOP_K = 50
_ROOM_TO_ANSWER = 256  # tokens, or a quarter of the context


def chat(
    folder: str,
    prompt: str | None,
    system: str | None,
    max_new_tokens: int | None,
    context: int | None,
    gpu_memory: str | None,
    **sampling: Any,
) -> None:
    config = _read_config(Path(folder))
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "replace").replace("\r\n", "\n").rstrip("\n")
    if prompt is not None and not prompt.strip():
        raise UsageError("the prompt is empty")
    provider, card = PROVIDERS.get(selected_provider(config)), size_option("gpu_memory", gpu_memory)
    length, options = _plan(config, provider, context, card)
    with Prompts(config.folder) as prompts, _explained(provider):
        from onnx_qmoe.genai.conversation import Conversation, load

        gpu_bytes = _gpu_meter(provider)
        conversation = Conversation(load(config, options), config, _search(config, sampling) | {"max_length": length})
        session = _Session(prompts, conversation, length, max_new_tokens, gpu_bytes)
        if not prompts.has_template:
            say("this model has no chat template, so it continues your text", err=True)
        if system:
            session.system.append({"role": "system", "content": system + "\n\n" * (not prompts.has_template)})
        if prompt is None:
            session.converse()
        elif not session.answer(prompt):
            raise KeyboardInterrupt


def _read_config(folder: Path) -> GenaiConfig:
    try:
        config = GenaiConfig(folder)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{folder} has no usable {NAME} ({first_line(error, 100)}); name a folder from `convert`"
        ) from None
    if config.file(config.decoder) is None:
        raise InputError(f"{folder} lacks the decoder that its {NAME} names")
    if config.loads_a_library:
        raise InputError(f"{NAME} names a custom_ops_library, and we run no code that comes with a model")
    if not package.is_installed():
        raise UsageError('chat needs onnxruntime-genai; install onnx-qmoe with its genai extra: pip install ".[genai]"')
    return config


def _plan(
    config: GenaiConfig, provider: Provider | None, context: int | None, card: int | None
) -> tuple[int, Mapping[str, str | int]]:
    """Returns the context's length, and the session options for it on this machine."""
    use, target = use_in(config, context, card), TARGETS.get(selected_provider(config))
    if provider is None or target is None or not target.can_offload:
        if card is not None:
            raise UsageError("--gpu-memory is for a folder that was made with --target cuda")
        return use.context, cpu_options(config) if provider and not provider.needs_device else {}
    return use.context, offload_options(config, target, context, card)


def _gpu_meter(provider: Provider | None) -> Callable[[], int]:
    """Returns a function that tells how much of the GPU has been taken since."""
    free_memory = (provider and provider.free_memory) or (lambda: 0)
    before = free_memory()
    return lambda: before - free_memory()


def _search(config: GenaiConfig, flags: dict[str, Any]) -> dict[str, Any]:
    """Any of these flags but the seed turns sampling on, and a temperature of 0 turns it off."""
    search = {name: value for name, value in flags.items() if value is not None and name != "seed"}
    if search:
        search["do_sample"] = search.get("temperature") != 0
        if config.search.get("top_k") == 1:  # which would be greedy
            search.setdefault("top_k", _USUAL_TOP_K)
        if "top_k" in search:
            search["top_k"] = min(search["top_k"], config.model.get("vocab_size", sys.maxsize))
    if flags["seed"] is not None:
        search["random_seed"] = flags["seed"]
    return search


@contextlib.contextmanager
def _explained(provider: Provider | None) -> Iterator[None]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    obstacle = provider and provider.why_absent()
    if provider and obstacle:
        raise UsageError(f"the folder is for {provider.label}, and {obstacle}; convert it with --target cpu")
    try:
        yield
    except (RuntimeError, ImportError) as error:
        raise InputError(f"onnxruntime-genai fails: {clashing_runtimes() or first_line(error)}") from None


@contextlib.contextmanager
def _noting_ctrl_c() -> Iterator[threading.Event]:
    """Turns Ctrl-C into an event, so that it lands between two tokens. A second one ends the chat."""
    pressed = threading.Event()

    def note(*_: object) -> None:
        pressed.set()
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, usual)


@dataclasses.dataclass
class _Session:
    prompts: Prompts
    conversation: Conversation
    length: int
    max_new_tokens: int | None
    gpu_bytes: Callable[[], int]
    system: list[dict[str, str]] = dataclasses.field(default_factory=list)
    turns: list[dict[str, str]] = dataclasses.field(default_factory=list)

    def converse(self) -> None:
        say("Ctrl-C stops an answer, and Ctrl-D (Ctrl-Z on Windows) ends the chat.", err=True)
        with contextlib.suppress(ImportError):  # it gives `input` a history and editing keys
            import readline  # noqa: F401
        while True:
            try:
                question = input("> ")
                if question.strip():
                    self.answer(question)
            except UsageError as error:
                say(str(error), err=True)
            except EOFError:
                say(err=True)
                return

    def answer(self, question: str) -> bool:
        """Returns False if Ctrl-C has stopped it."""
        tokens = self._take(question)
        pieces, times = list[str](), [time.perf_counter()]

        def timed() -> Iterator[int]:
            for token in itertools.islice(self.conversation.answer(), self.max_new_tokens):
                times.append(time.perf_counter())
                yield token
                if stopped.is_set():
                    return

        with _noting_ctrl_c() as stopped:
            settled = len(self.prompts.tokens([*self.system, *self.turns], awaits_answer=False))
            read = self.conversation.read(tokens, settled, stopped.is_set)
            if not stopped.is_set():
                for piece in self.prompts.pieces(timed(), tokens):
                    pieces.append(piece)
                    stream(piece)
        stream("\n")
        self.turns.append({"role": "assistant", "content": "".join(pieces)})
        if self.conversation.is_full:
            say(f"the answer ends here, since the context of {self.length} tokens is full; see --context", err=True)
        say(_speeds(read, np.diff(times), self.gpu_bytes()), err=True)
        return not stopped.is_set()

    def _take(self, question: str) -> list[int]:
        """Adds a question and returns the prompt. If room is short, old turns go until half of the context is free."""
        turns = [*self.turns, {"role": "user", "content": question}]
        tokens, dropped = self.prompts.tokens([*self.system, *turns]), 0
        if len(tokens) > self.length - min(_ROOM_TO_ANSWER, self.length // 4):
            while len(turns) > 1 and len(tokens) > self.length // 2:
                turns, dropped = turns[2:], dropped + 1
                tokens = self.prompts.tokens([*self.system, *turns])
        if len(tokens) >= self.length:
            raise UsageError(f"that takes {len(tokens)} tokens, and the context has {self.length}; see --context")
        if dropped:
            say(f"the context of {self.length} tokens is full, so the oldest {plural(dropped, 'turn')} went", err=True)
        self.turns = turns
        return tokens


def _speeds(read: int, seconds: np.ndarray, gpu_bytes: int) -> str:
    """Takes the time that each token of an answer took, of which the first is the prompt's."""
    if not len(seconds):
        return f"read {plural(read, 'token')}, and wrote none"
    text = f"read {plural(read, 'token')} at {read / seconds[0]:.0f} tokens/s, and wrote {len(seconds)}"
    if len(seconds) > 1:
        text += f" at {(len(seconds) - 1) / seconds[1:].sum():.1f} tokens/s"
    if gpu_bytes > 0:
        text += f", in {size(gpu_bytes)} of the GPU beside CUDA's context"
    return text
