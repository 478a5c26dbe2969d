"""The commands and their flags. Each row of `_COMMANDS` calls one public function of the package."""

from __future__ import annotations

import dataclasses
import gc
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import click
from click import Argument, Choice, Option

import onnx_qmoe
from onnx_qmoe.cli.display import say, show_report, showing_progress
from onnx_qmoe.cli.olive_config import package_config
from onnx_qmoe.cli.signals import Signals
from onnx_qmoe.cli.streams import guard_streams
from onnx_qmoe.options import CHOICES, CONVERT_DEFAULTS, OFF, OPTIONS, flag
from onnx_qmoe.targets import LAYOUT_NAMES, PROVIDERS, TARGETS
from onnx_qmoe.text import first_line

_QUIET = Option(["--quiet", "-q"], is_flag=True, help="Print only errors.")
_SOURCE = (
    Option(["--revision"], metavar="REV", help="A branch, tag or commit of the Hugging Face name. Default: main."),
    Option(["--adapter"], metavar="NAME|DIR", help="A PEFT LoRA to merge into the checkpoint."),
)
_STATUSES = (
    "Exit status: 0 done; 1 validation failed; 2 bad usage, bad input or a failed write; "
    "3 no MoE layer, or one refused."
)
_signals = Signals()


def _flags(names: Iterable[str], **defaults: Any) -> list[Option]:
    """Makes flags of the shared options. One that `defaults` turns on can be turned off again."""
    flags = []
    for name in names:
        option = OPTIONS[name]
        settings: dict[str, Any] = {"help": option.help, "metavar": option.metavar, "multiple": option.repeats}
        default = defaults.get(name, option.default)
        if default is False:
            settings["is_flag"] = True
        elif default:
            settings |= {"default": default, "show_default": True}
        if name in defaults and option.default is None:
            settings |= {"type": Choice([*CHOICES[name], OFF]), "callback": _off_as_none}
        elif CHOICES[name]:
            settings["type"] = Choice(CHOICES[name])
        flags.append(Option([flag(name)], **settings))
    return flags


def _off_as_none(context: click.Context, parameter: click.Parameter, value: str) -> str | None:
    if value == OFF:
        return None
    return value


def _epilog(examples: Sequence[str], statuses: str = "") -> str:
    lines = ["\b", "Examples:", *(f"  onnx-qmoe {example}" for example in examples), "", statuses]
    return "\n".join(lines).rstrip()


@dataclasses.dataclass(frozen=True)
class _Command:
    """A command whose arguments and flags are passed by name to a function that returns a report."""

    name: str
    help: str
    parameters: list[click.Parameter]
    examples: Sequence[str]
    statuses: str = ""
    function: str | None = None  # where it is not named as the command
    shows_progress: bool = True

    def as_click(self) -> click.Command:
        epilog = _epilog(self.examples, self.statuses)
        return click.Command(self.name, callback=self._run, params=self.parameters, help=self.help, epilog=epilog)

    def _run(self, quiet: bool = False, as_json: bool = False, **options: Any) -> NoReturn:
        for name in ("format", *CONVERT_DEFAULTS):  # their defaults depend on the model
            if click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.DEFAULT:
                del options[name]
        report = self._call(options, quiet)
        if as_json:
            click.echo(report.to_json(), nl=False)
        elif not quiet or not report.ok:
            show_report(report)
        if report.error:
            say(f"error: {report.error}", err=True)
        _signals.ignore()
        gc.freeze()  # or the exit would first take the graphs apart, object by object
        sys.exit(report.exit_status)

    def _call(self, options: dict[str, Any], quiet: bool) -> onnx_qmoe.Report | onnx_qmoe.Evaluation:
        """Calls the function and returns its report, also from an error that has one."""
        try:
            with showing_progress(quiet or not self.shows_progress) as progress:
                return getattr(onnx_qmoe, self.function or self.name)(progress=progress, **options)
        except onnx_qmoe.QMoEError as error:
            if error.report is None or _signals.stop:
                raise
            return error.report


_COMMANDS = (
    _Command(
        "rewrite",
        "Quantize the MoE layers of MODEL, an .onnx file or a model folder.",
        [
            Argument(["model"]),
            Option(["--output", "-o"], metavar="OUT", help="Default: MODEL.qmoe.onnx, or the folder MODEL-qmoe."),
            *_flags(OPTIONS),
            _QUIET,
        ],
        [
            "rewrite model.onnx                          # writes model.qmoe.onnx",
            "rewrite export --target cpu --dense auto    # writes the folder export-qmoe",
            "rewrite export --effort default --report report.html",
        ],
        _STATUSES,
    ),
    _Command(
        "convert",
        "Make a folder for onnxruntime-genai from a Hugging Face name, a local checkpoint or an adapter.\n\n"
        "It takes the flags of `rewrite`. Here, --target auto is cuda if that runs on this machine, else cpu.",
        [
            Argument(["model"], metavar="NAME|CHECKPOINT"),
            Option(["--output", "-o"], metavar="FOLDER", required=True, help="The folder to write."),
            *_SOURCE,
            Option(["--keep-export"], metavar="DIR", help="Write the float model there too. Default: none is written."),
            Option(
                ["--logits"],
                type=Choice(["last", "all"]),
                default="last",
                show_default=True,
                help="The tokens of a prompt that get logits.",
            ),
            *_flags(OPTIONS, **CONVERT_DEFAULTS),
            _QUIET,
        ],
        [
            "convert ibm-granite/granite-3.1-1b-a400m-instruct -o granite",
            "convert ./checkpoint -o model --effort best --max-size 12GB",
        ],
        f"{_STATUSES} A family that is not supported gives 3 too.",
    ),
    _Command(
        "inspect",
        "Show what `rewrite` would do, or `convert` with a name or a checkpoint. No weights are downloaded.",
        [
            Argument(["model"]),
            Option(["--json", "as_json"], is_flag=True, help="Print the report as JSON."),
            *_SOURCE,
            *_flags(name for name, option in OPTIONS.items() if option.scope == "plan"),
        ],
        ["inspect model.onnx", "inspect export --format int8 --json", "inspect Qwen/Qwen3-30B-A3B"],
        shows_progress=False,
    ),
    _Command(
        "validate",
        "Check the QMoE model AFTER, from any tool, against the float model or checkpoint BEFORE.",
        [
            Argument(["before"]),
            Argument(["after"]),
            *_SOURCE,
            Option(["--provider"], type=Choice(PROVIDERS), help="Where AFTER is meant to run. Default: as it says."),
            *_flags(["inputs", "max_memory", "report", "force"]),
            _QUIET,
        ],
        ["validate model.onnx model.qmoe.onnx --report report.html"],
    ),
    _Command(
        "eval",
        "Compare models from any tool with their original BEFORE, or its checkpoint: size, quality, speed and memory.",
        [
            Argument(["before"]),
            Argument(["after"], nargs=-1, required=True),
            *_SOURCE,
            Option(
                ["--text"], metavar="FILE", help="Text or chats (a file or a folder) to compare on. Default: our own."
            ),
            *_flags(["text_column"]),
            Option(["--inputs"], metavar="FEEDS.npz", help="Your own inputs, instead of text."),
            Option(["--provider"], type=Choice(PROVIDERS), help="Where the models run. Default: as they say."),
            Option(["--json", "as_json"], is_flag=True, help="Print the figures as JSON."),
            *_flags(["gpu_memory", "max_memory", "report", "force"]),
            _QUIET,
        ],
        ["eval export export-qmoe", "eval export int4 int8 --text chats.jsonl --report eval.html"],
        "Exit status: 0 done; 1 a model has no figures; 2 bad usage, bad input or a failed write.",
        function="evaluate",
    ),
    _Command(
        "repack",
        "Change the layout of a QMoE model's weights, keeping their codes.",
        [
            Argument(["model"]),
            Option(["--output", "-o"], metavar="OUT", required=True, help="The model to write."),
            Option(["--target"], type=Choice(TARGETS), required=True, help="Where the result runs."),
            Option(["--source-layout"], type=Choice(LAYOUT_NAMES), help="MODEL's layout, if it does not say."),
            *_flags(["max_shard_size", "inputs", "max_memory", "no_validate", "report", "force"]),
            _QUIET,
        ],
        ["repack model.qmoe.onnx -o cpu/model.onnx --target portable"],
    ),
)
_EXAMPLES = (
    "convert OWNER/MODEL -o folder",
    "chat folder",
    "rewrite model.onnx",
    "inspect model.onnx",
    "validate model.onnx model.qmoe.onnx",
)


@click.group(
    commands=[command.as_click() for command in _COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=_epilog(_EXAMPLES, _STATUSES),
)
@click.version_option(onnx_qmoe.__version__, prog_name="onnx-qmoe")
def cli() -> None:
    """Rewrite float mixture-of-experts ONNX graphs into ONNX Runtime's QMoE operator."""


@cli.command(epilog=_epilog(['chat granite "What is the capital of France?"', "chat granite --temperature 0.7"]))
@click.argument("folder")
@click.argument("prompt", required=False)
@click.option("--system", metavar="TEXT", help="A system prompt.")
@click.option("--temperature", type=click.FloatRange(0), metavar="T", help="0 is greedy. Default: the folder's.")
@click.option("--top-k", type=click.IntRange(0), metavar="K", help="Sample among this many tokens; 0 for all.")
@click.option("--top-p", type=click.FloatRange(0, 1, min_open=True), metavar="P", help="Or this much probability.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), metavar="N", help="For the same samples in every run.")
@click.option("--max-new-tokens", type=click.IntRange(1), metavar="N", help="The longest answer. Default: no limit.")
@click.option("--context", type=click.IntRange(2), metavar="TOKENS", help="Default: the folder's max_length.")
@click.option("--gpu-memory", metavar="SIZE", help="The most to take of the GPU. Default: as the folder says.")
def chat(**options: Any) -> None:
    """Talk to a FOLDER in onnxruntime-genai. With a PROMPT, or text on stdin, it answers once."""
    from onnx_qmoe.cli.chat import chat

    chat(**options)


@cli.command("olive-config", epilog=_epilog(["olive-config > olive_config.json"]))
def olive_config() -> None:
    """Print Olive's package config with the OnnxQMoERewrite pass added."""
    click.echo(json.dumps(package_config(), indent=2))


def _fail(message: str, status: int) -> NoReturn:
    _signals.ignore()
    if _signals.stop is not None:  # an import or a library may have turned the interrupt into any other error
        message, status = _signals.stop
    say(f"error: {message}", err=True)
    sys.exit(status)


def _set_up_the_process() -> None:
    """Changes the process-wide settings, which the library itself must leave alone."""
    guard_streams()
    _signals.install()
    logging.getLogger().addHandler(logging.NullHandler())  # libraries' warnings would break up the one-line errors
    warnings.simplefilter("ignore")
    gc.set_threshold(1 << 20)  # a graph is millions of long-lived objects; scanning them doubles the time to build it
    for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(name, "1")  # experts run side by side instead


def main() -> NoReturn:
    try:
        _set_up_the_process()
        sys.exit(cli.main(standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(f"{' '.join(error.format_message().split())} See --help.", 2)
    except onnx_qmoe.QMoEError as error:
        _fail(str(error), error.exit_status)
    except MemoryError:
        _fail("out of memory; nothing was written", 2)
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted", 128 + signal.SIGINT)
    except Exception as error:  # Python's own status for this would be 1, which means a failed validation
        if os.environ.get("ONNX_QMOE_DEBUG"):
            raise
        cause = f"{type(error).__name__}: {first_line(error)}"
        _fail(f"a corrupt model, or a bug ({cause}); nothing was written. ONNX_QMOE_DEBUG=1 shows where", 2)
