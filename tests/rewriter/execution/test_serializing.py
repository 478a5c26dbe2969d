import ntpath
from pathlib import PureWindowsPath
from types import SimpleNamespace

from onnx_qmoe.execution import serializing


def test_files_on_another_drive_are_copied_only_if_they_must_be(monkeypatch):
    monkeypatch.setattr(serializing, "os", SimpleNamespace(path=ntpath))
    spill, near, far = map(PureWindowsPath, ("C:/temp/spill", "C:/models/data", "D:/models/data"))
    assert serializing.out_of_reach({far}, spill) == serializing.out_of_reach({near, spill}, spill) == set()
    assert serializing.out_of_reach({near, far}, spill) == serializing.out_of_reach({far, spill}, spill) == {far}
