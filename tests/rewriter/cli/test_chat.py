"""`onnx-qmoe chat`, and the conversation behind it."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import COMMAND, cli

from onnx_qmoe.cli.display import stream
from onnx_qmoe.genai.config import GenaiConfig

FAMILIES = ["qwen3_moe", "qwen3_next", "lfm2_moe"]


def test_an_answer_cannot_drive_the_terminal(capsys):
    stream("a\x1b[2J\r\x9b\u202eb\n\t👩\u200d🔬")
    assert capsys.readouterr().out == "a\\x1b[2J\\r\\x9b\\u202eb\n\t👩\u200d🔬"


def test_what_is_no_folder_gets_one_line(tmp_path):
    result = cli("chat", tmp_path, "Hello")
    assert (result.returncode, result.stdout) == (2, "") and "no usable genai_config.json" in result.stderr


def converted(family, folder, target="cpu"):
    from checkpoints import write_checkpoint

    import onnx_qmoe

    options = {"target": target, "effort": "fast", "dense": None, "no_validate": True}
    onnx_qmoe.convert(write_checkpoint(family, folder / "in"), folder / "out", **options)
    return folder / "out"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return converted("qwen3_moe", tmp_path_factory.mktemp("chat"))


def assert_turns_are_right(folder, tolerance):
    from onnx_qmoe.genai.conversation import Conversation, load

    config = GenaiConfig(folder)
    model, search = load(config, {}), {"max_length": 96, "min_length": 96}
    conversation, tokens = Conversation(model, config, search), list(range(10, 30))

    def read(one, tokens, settled=0):
        count = one.read(tokens, settled, lambda: False)
        return count, np.array(one._generator.get_logits()).ravel()

    def check(tokens, settled, most_read):
        count, logits = read(conversation, tokens, settled)
        _, fresh = read(Conversation(model, config, search), tokens)
        assert count <= most_read and np.linalg.norm(logits - fresh) < tolerance * np.linalg.norm(fresh)
        return [token for token, _ in zip(conversation.answer(), range(5), strict=False)][:6]

    answer = check(tokens, 17, 20)
    tokens += [*conversation._generator.get_sequence(0).tolist()[len(tokens) :], 7, 8, 9, 10]  # an answer cut short
    assert answer and check(tokens, len(tokens) - 2, 4)
    assert check([*tokens[:-1], 50, 51, 52], 0, 4)  # the template has dropped the answer's thoughts
    assert check([9, *tokens], 0, 96)


@pytest.mark.heavy
@pytest.mark.usefixtures("one_exporter")
@pytest.mark.parametrize("family", [pytest.param(FAMILIES[0], marks=pytest.mark.integration), *FAMILIES[1:]])
def test_each_turn_is_read_once_and_is_right_after_a_cut_or_a_changed_history(family, tmp_path):
    assert_turns_are_right(converted(family, tmp_path), 0.03)


@pytest.mark.heavy
@pytest.mark.gpu
@pytest.mark.usefixtures("one_exporter")
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_it_chats_on_cuda(family, tmp_path):
    folder = converted(family, tmp_path, "cuda")
    result = cli("chat", folder, "Hello", "--max-new-tokens", 9, "--temperature", 1, "--seed", 1)
    assert result.returncode == 0 and "wrote 9 at" in result.stderr, result.stderr
    assert_turns_are_right(folder, 0.05)


@pytest.mark.heavy
def test_a_prompt_or_stdin_gets_one_answer_and_a_seed_repeats_it(folder):
    def answer(*flags, **options):
        result = cli("chat", folder, *flags, "--max-new-tokens", 24, **options)
        assert result.returncode == 0 and "tokens/s" in result.stderr and "tokens/s" not in result.stdout
        return result.stdout

    assert (
        answer("Hello")
        == answer(input="Hello\n")
        == answer("Hello", "--temperature", 0)
        != answer("Hello", "--system", "S")
    )
    sampled = [answer("Hello", "--temperature", 2, "--seed", seed) for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


@pytest.mark.heavy
def test_a_full_context_is_said(folder):
    assert "context of 24 tokens is full" in cli("chat", folder, "Hi", "--context", 24).stderr
    result = cli("chat", folder, "Hi" * 20, "--context", 24)
    assert result.returncode == 2 and "the context has 24" in result.stderr


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_ctrl_c_stops_an_answer_and_not_the_chat_and_old_turns_make_room(folder, tmp_path):
    import shutil

    folder = shutil.copytree(folder, tmp_path / "endless")
    config = json.loads((folder / "genai_config.json").read_text())
    config["search"]["min_length"] = 4000
    (folder / "genai_config.json").write_text(json.dumps(config))
    keyboard, terminal = os.openpty()
    command = [*COMMAND, "chat", folder, "--temperature", "2", "--context", "4000"]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.write(keyboard, b"Hello\n")
        process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        os.write(keyboard, b"Go on\n" + b"x" * 1000 + b"\n\x04")
        said = process.communicate(timeout=100)[1].decode()
    assert process.returncode == 0 and said.count("tokens/s, and wrote") == 3
    assert said.count("the answer ends here") == 2 and "is full, so the oldest" in said
