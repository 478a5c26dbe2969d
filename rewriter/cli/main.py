"""The commands and their flags."""

from __future__ import annotations

import gc
import json
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import click

import onnx_qmoe
from onnx_qmoe.cli.display import say, show_report, showing_progress
from onnx_qmoe.cli.signals import Signals
from onnx_qmoe.cli.streams import guard_streams
from onnx_qmoe.options import CHOICES, CONVERT_DEFAULTS, OFF, OPTIONS, flag
from onnx_qmoe.targets import LAYOUT_NAMES, PROVIDERS, TARGETS
from onnx_qmoe.text import first_line

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_QUIET = click.option("--quiet", "-q", is_flag=True, help="Print only errors.")
_STATUSES = (
    "Exit status: 0 done; 1 validation failed; 2 bad usage, bad input or a failed write; "
    "3 no MoE layer, or one refused."
)
_signals = Signals()


def _flags(names: Collection[str], **defaults: Any) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for name in reversed(list(names)):
            option = OPTIONS[name]
            settings: dict[str, Any] = {"help": option.help, "metavar": option.metavar, "multiple": option.repeats}
            if option.default is False:
                settings["is_flag"] = True
            elif default := defaults.get(name, option.default):
                settings |= {"default": default, "show_default": True}
            if CHOICES[name]:
                settings["type"] = click.Choice([*CHOICES[name], OFF] if name in defaults else CHOICES[name])
            command = click.option(flag(name), **settings)(command)
        return command

    return decorate


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def _perform(name: str, *arguments: Any, quiet: bool = False, as_json: bool = False, **options: Any) -> NoReturn:
    report: onnx_qmoe.Report | onnx_qmoe.Evaluation | None
    if click.get_current_context().get_parameter_source("format") is click.core.ParameterSource.DEFAULT:
        del options["format"]  # quantized experts keep theirs unless one is asked for
    try:
        with showing_progress(quiet or name == "inspect") as progress:
            report = getattr(onnx_qmoe, name)(*arguments, progress=progress, **options)
    except onnx_qmoe.QMoEError as error:
        if (report := error.report) is None or _signals.stop:
            raise
    assert report is not None
    if as_json:
        click.echo(report.to_json(), nl=False)
    elif not quiet or not report.ok:
        show_report(report)
    if report.error:
        say(f"error: {report.error}", err=True)
    _signals.ignore()
    gc.freeze()  # or the exit would first take the graphs apart, object by object
    sys.exit(report.exit_status)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=_examples(
        "onnx-qmoe convert OWNER/MODEL -o folder",
        "onnx-qmoe rewrite model.onnx",
        "onnx-qmoe inspect model.onnx",
        "onnx-qmoe validate model.onnx model.qmoe.onnx",
    )
    + f"\n\n{_STATUSES}",
)
@click.version_option(onnx_qmoe.__version__, prog_name="onnx-qmoe")
def cli() -> None:
    """Rewrite float mixture-of-experts ONNX graphs into ONNX Runtime's QMoE operator."""


@cli.command(
    epilog=_examples(
        "onnx-qmoe rewrite model.onnx                          # writes model.qmoe.onnx",
        "onnx-qmoe rewrite export --target cpu --dense auto    # writes the folder export-qmoe",
        "onnx-qmoe rewrite export --calibration auto --report report.html",
    )
    + f"\n\n{_STATUSES}"
)
@click.argument("model")
@click.option("--output", "-o", metavar="OUT", help="Default: MODEL.qmoe.onnx, or the folder MODEL-qmoe.")
@_flags(OPTIONS)
@_QUIET
def rewrite(model: str, output: str | None, **options: Any) -> None:
    """Quantize the MoE layers of MODEL, an .onnx file or a model folder."""
    _perform("rewrite", model, output, **options)


@cli.command(
    epilog=_examples(
        "onnx-qmoe convert ibm-granite/granite-3.1-1b-a400m-instruct -o granite",
        "onnx-qmoe convert ./checkpoint -o model --target cuda --calibration auto --keep-export export",
    )
    + f"\n\n{_STATUSES} A family that is not supported gives 3 too."
)
@click.argument("model", metavar="NAME|CHECKPOINT")
@click.option("--output", "-o", metavar="FOLDER", required=True, help="The folder to write.")
@click.option("--keep-export", metavar="DIR", help="Keep the float export there. Default: it is removed.")
@_flags(OPTIONS, **CONVERT_DEFAULTS)
@_QUIET
def convert(model: str, output: str, **options: Any) -> None:
    """Make a folder for onnxruntime-genai from a Hugging Face name or a local checkpoint.

    It takes the flags of `rewrite`. Here, --target auto is cuda if that runs on this machine, else cpu.
    """
    options |= {name: None for name in CONVERT_DEFAULTS if options[name] == OFF}
    _perform("convert", model, output, **options)


@cli.command(epilog=_examples("onnx-qmoe inspect model.onnx", "onnx-qmoe inspect export --format int8 --json"))
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@_flags([name for name, option in OPTIONS.items() if option.scope == "plan"])
def inspect(model: str, **options: Any) -> None:
    """Show what `rewrite` would do, without reading the weights through."""
    _perform("inspect", model, **options)


@cli.command(epilog=_examples("onnx-qmoe validate model.onnx model.qmoe.onnx --report report.html"))
@click.argument("before")
@click.argument("after")
@click.option(
    "--provider", type=click.Choice(list(PROVIDERS)), help="Where AFTER is meant to run. Default: as it says."
)
@_flags(["inputs", "max_memory", "report", "force"])
@_QUIET
def validate(before: str, after: str, **options: Any) -> None:
    """Check the QMoE model AFTER, from any tool, against the float model BEFORE."""
    _perform("validate", before, after, **options)


@cli.command(
    "eval",
    epilog=_examples(
        "onnx-qmoe eval export export-qmoe",
        "onnx-qmoe eval export int4 int8 --text chats.jsonl --report eval.html",
    )
    + "\n\nExit status: 0 done; 1 a model has no figures; 2 bad usage, bad input or a failed write.",
)
@click.argument("before")
@click.argument("after", nargs=-1, required=True)
@click.option("--text", metavar="FILE", help="Text or chats (a file or a folder) to compare on. Default: our own.")
@_flags(["text_column"])
@click.option("--inputs", metavar="FEEDS.npz", help="Your own inputs, instead of text.")
@click.option("--provider", type=click.Choice(list(PROVIDERS)), help="Where the models run. Default: as they say.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@_flags(["max_memory", "report", "force"])
@_QUIET
def evaluate(before: str, after: tuple[str, ...], **options: Any) -> None:
    """Compare models from any tool with their original BEFORE: size, quality, speed and memory."""
    _perform("evaluate", before, *after, **options)


@cli.command(epilog=_examples("onnx-qmoe repack model.qmoe.onnx -o cpu/model.onnx --target portable"))
@click.argument("model")
@click.option("--output", "-o", metavar="OUT", required=True, help="The model to write.")
@click.option("--target", type=click.Choice(list(TARGETS)), required=True, help="Where the result runs.")
@click.option("--source-layout", type=click.Choice(LAYOUT_NAMES), help="MODEL's layout, if it does not say.")
@_flags(["max_shard_size", "inputs", "max_memory", "no_validate", "report", "force"])
@_QUIET
def repack(model: str, output: str, **options: Any) -> None:
    """Change the layout of a QMoE model's weights, keeping their codes."""
    _perform("repack", model, output, **options)


@cli.command("olive-config", epilog=_examples("onnx-qmoe olive-config > olive_config.json"))
def olive_config() -> None:
    """Print Olive's package config with the OnnxQMoERewrite pass added."""
    from onnx_qmoe.cli.olive_config import package_config

    click.echo(json.dumps(package_config(), indent=2))


def _fail(message: str, status: int) -> NoReturn:
    _signals.ignore()
    if _signals.stop is not None:  # an import or a library may have turned the interrupt into any other error
        message, status = _signals.stop
    say(f"error: {message}", err=True)
    sys.exit(status)


def _set_up_the_process() -> None:
    """What the library leaves to its host."""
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
        _fail(f"a damaged model, or a bug ({cause}); nothing was written. ONNX_QMOE_DEBUG=1 shows where", 2)
