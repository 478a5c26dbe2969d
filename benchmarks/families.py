"""Converts a tiny checkpoint of each MoE family, and prints the table of docs/families.md.

    python -m benchmarks.families [FAMILY ...]

Needs the packages of `make test-heavy`.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import transformers

import onnx_qmoe

sys.path.append(str(Path(__file__).parents[1] / "fixtures"))
from checkpoints import FAMILIES, write_checkpoint
from conversations import conversation_errors

MOST_FLOAT_ERROR = 1e-4


def row(family: str, scratch: Path) -> tuple[bool, str]:
    checkpoint, output, export = write_checkpoint(family, scratch / family), scratch / "output", scratch / "export"
    try:
        report = onnx_qmoe.convert(
            checkpoint, output, keep_export=export, target="cpu", effort="fast", format="int8", dense=None
        )
    except onnx_qmoe.RefusedError as error:
        why = re.sub(r"^.*(is not supported: |Layer \d+: )", "", str(error))
        return False, f"| `{family}` | refused | | | {why} |"
    exact, quantized = (max(conversation_errors(each, checkpoint).values()) for each in (export, output))
    verdicts = report.validation.verdict, report.generation.verdict
    is_right = exact < MOST_FLOAT_ERROR and verdicts == ("passed", "agrees")
    patterns = (r"(context ends at [\d,]+)", r"(left out) of the checkpoint.*(: .*)")
    found = [re.search(pattern, note) for pattern in patterns for note in report.notes]
    limits = "; ".join("".join(each.groups()) for each in found if each).replace("*", r"\*")
    result = "converts" if is_right else "WRONG"
    return is_right, f"| `{family}` | {result} | {exact:.0e} | {quantized:.1%} | {limits} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.families", description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES, metavar="FAMILY")
    arguments, count = parser.parse_args(), 0
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print("| Family | Result | Float | int8 | Limits, or why |\n|---|---|--:|--:|---|")
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as scratch:
            is_right, line = row(family, Path(scratch))
        count += is_right
        print(line, flush=True)
    print(f"\n{count} of {len(arguments.families)} convert.")


if __name__ == "__main__":
    main()
