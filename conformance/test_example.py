"""examples/microcontroller.py, on a folder of stripes."""

import runpy
from pathlib import Path

from stripes import write_stripes

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_a_whole_run(tmp_path, capfd, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    write_stripes(tmp_path)
    main = runpy.run_path(str(EXAMPLES / "microcontroller.py"))["main"]
    main([str(tmp_path), "--epochs", "15", "--output", str(tmp_path / "model.tflite")])
    printed, allocations = capfd.readouterr()
    assert "Micro's accuracy: 100.00%" in printed and "scores that differ: 0 of 400" in printed
    assert "Arena allocation total" in allocations
