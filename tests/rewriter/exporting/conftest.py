import pytest

from onnx_qmoe.calibration import data


@pytest.fixture(autouse=True)
def few_calibration_tokens(monkeypatch):
    """`convert` calibrates by default, and a tiny model needs few tokens for that."""
    monkeypatch.setattr(data, "_USUAL_LEAST_TOKENS", 512)
