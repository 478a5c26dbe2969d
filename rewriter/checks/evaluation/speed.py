"""Times the model that is open in a runtime, as a program that generates text would run it."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

import numpy as np

from onnx_qmoe.checks.evaluation.subject import Subject
from onnx_qmoe.execution.decoding import Decoder
from onnx_qmoe.execution.feeds import CannotMakeInput
from onnx_qmoe.execution.runtime import Feeds, Runtime, RuntimeCrash, RuntimeFailure

PROMPT, DECODED = 256, 64
_SHORT_PROMPT, _FEW_DECODED = 32, 16  # for a model with few positions
_WARM_UP_STEPS = 5
_ROUNDS, _ENOUGH_SECONDS = 3, 10


def _shared_caches(subject: Subject) -> dict[str, str]:
    """Finds the caches that GroupQueryAttention can append to in place: no other node may read their length."""
    inputs = {value.name: value for value in subject.loaded.model.graph.inputs}
    carry = subject.maker.carry
    shared = {}
    for present, past in carry.items():
        readers = inputs[past].consumers()
        if len(readers) == 1 and readers[0].op_type == "GroupQueryAttention":
            shared[present] = past
        elif any(node.op_type == "Shape" for node in readers):
            return {}
    outputs = {value.name: value.producer() for value in subject.loaded.model.graph.outputs}
    return {present: past for present, past in shared.items() if outputs[present] in inputs[past].consumers()}


def _steps(subject: Subject, ids: Sequence[int], prompt: int, decoded: int, shared: dict[str, str]) -> list[Feeds]:
    """Makes the feeds of a prompt and its decoding. All models get the text's tokens, and so meet the same experts."""
    maker, tokens = subject.maker, np.resize(ids, prompt + decoded)
    decoder = Decoder(maker)
    first = decoder.feeds(subject.fitted(tokens[:prompt]))
    for past in shared.values():
        batch, heads, length, width = first[past].shape
        first[past] = np.zeros((batch, heads, length or prompt + decoded, width), first[past].dtype)
    return [first, *(decoder.feeds(subject.fitted(token)) for token in tokens[prompt:, None])]


def _time(subject: Subject, runtime: Runtime, steps: Sequence[Feeds], shared: dict[str, str]) -> None:
    maker = subject.maker
    in_place, carry = shared | maker.in_place, maker.carry
    runtime.timed(steps[:_WARM_UP_STEPS], in_place, carry)
    rounds: list[list[float]] = []
    while len(rounds) < _ROUNDS and sum(map(sum, rounds)) < _ENOUGH_SECONDS:
        rounds.append(runtime.timed(steps, in_place, carry))
    prefill = statistics.median(seconds[0] for seconds in rounds)
    subject.figures.prefill_tokens_per_second = maker.token_count(steps[0]) / prefill
    if len(steps) > 1:
        decode = statistics.median(sum(seconds[1:]) for seconds in rounds)
        subject.figures.decode_tokens_per_second = (len(steps) - 1) / decode


def time_one_run(subject: Subject, runtime: Runtime, feeds: Feeds) -> None:
    """Times a model that generates no text."""
    _time(subject, runtime, [feeds], {})


def time_generation(subject: Subject, runtime: Runtime, ids: Sequence[int], longest: int) -> None:
    """Times a prompt and the tokens after it. `longest` is the most tokens that one run has the memory for."""
    notes, fixed = subject.figures.notes, subject.maker.batch_shape(1, 0)[1]
    prompts = [min(PROMPT, longest), min(_SHORT_PROMPT, longest)]
    attempts, why = [(prompt, 0) for prompt in prompts], "it has no cache"
    if fixed:
        attempts, why = [(fixed, 0)], "its length is fixed"
    elif subject.maker.has_cache:
        attempts = [*zip(prompts, (DECODED, _FEW_DECODED), strict=True), *attempts]
    shared = _shared_caches(subject)
    for prompt, decoded in attempts:
        try:
            _time(subject, runtime, _steps(subject, ids, prompt, decoded, shared), shared)
        except RuntimeCrash:
            raise
        except (RuntimeFailure, CannotMakeInput, ValueError) as failure:
            why = f"it fails: {failure}"
            continue
        if prompt != PROMPT or decoded not in (0, DECODED):
            notes.append(
                f"it was timed on a prompt of {prompt} tokens, since it cannot take {PROMPT} and {DECODED} more"
            )
        if not decoded:
            notes.append(f"decoding was not timed: {why}")
        return
    notes.append(f"speed was not measured: {why}")
