import ntpath
from pathlib import PureWindowsPath
from types import SimpleNamespace

from onnx_qmoe.execution import locations


def test_files_on_another_drive_are_copied_only_if_they_must_be(monkeypatch):
    monkeypatch.setattr(locations, "os", SimpleNamespace(path=ntpath))
    spill, near, far = map(PureWindowsPath, ("C:/temp/spill", "C:/models/data", "D:/models/data"))
    assert locations.out_of_reach({far}, spill) == locations.out_of_reach({near, spill}, spill) == set()
    assert locations.out_of_reach({near, far}, spill) == locations.out_of_reach({far, spill}, spill) == {far}
