"""The pass that a model needs in order to be published."""

from __future__ import annotations

import dataclasses

from onnx_qmoe.errors import ValidationError
from onnx_qmoe.report.records import Validation
from onnx_qmoe.report.summary import where


@dataclasses.dataclass(frozen=True)
class Verdict:
    """It cannot be made of a failed validation, nor of a missing one unless the user has turned validation off."""

    validation: Validation | None
    is_waived: bool = False

    def __post_init__(self) -> None:
        if self.validation is None and not self.is_waived:
            raise ValidationError("validation did not run")
        if self.validation is not None and self.validation.failures:
            raise ValidationError(f"validation failed: {where(self.validation.failures[0])}")
