"""The one family of exceptions. Each carries the exit status that the command line gives for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx_qmoe.report.records import Report


class QMoEError(Exception):
    """The base of every error that onnx_qmoe raises on purpose."""

    exit_status = 2

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class UsageError(QMoEError):
    """The options contradict each other, the target or this machine."""


class InputError(QMoEError):
    """A model or another input cannot be read."""


class OutputError(QMoEError):
    """The output cannot be written. Nothing is left behind."""


class ValidationError(QMoEError):
    """The rewritten model does not compute what it should; `report` says where."""

    exit_status = 1


class RefusedError(QMoEError):
    """No MoE layer was found, or one cannot be rewritten; `report` says why."""

    exit_status = 3
