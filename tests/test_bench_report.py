"""The benchmark's report and its check on peers, with made-up times."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "bench"))

import report
from contest import Contest
from results import Result, Run


def saved_run(path, seconds, floor, **fields):
    result = Result(
        section="By size.",
        name="quant, 1M",
        op="quant",
        size=1 << 20,
        out=False,
        backend="avx2",
        seconds=seconds,
        baselines={"floor": floor},
        peers={"ATen": 1e-3, "torchao": 9e-3},
        targets={"best peer": 1, "floor": 3},
        bytes_moved=4_000_000,
        note="",
    )
    result = replace(result, **fields)
    ours = {"cores": 2, "gpu": None, "versions": {"torch": "2.13.0"}}
    machine = {
        "cpu": {"brand_raw": "A CPU"},
        "machine": "",
        "system": "Linux",
        "python_version": "3",
        "qk": ours,
    }
    path.write_text(json.dumps({"machine_info": machine, "benchmarks": [{"extra_info": vars(result)}]}))
    return path


def test_a_lost_row_is_shown_beside_the_stamp(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["report.py", str(saved_run(tmp_path / "run.json", 2e-3, 1e-3))])
    report.main()
    table = (tmp_path / "run.md").read_text(encoding="utf-8")
    assert "| quant, 1M | avx2 | 2,000 | 2.0 | 50% |" in table
    assert "**best peer 2.00 > 1**, floor 2.00 ≤ 3" in table
    for text in (table, (tmp_path / "run.svg").read_text(encoding="utf-8")):
        assert "A CPU" in text and "torch 2.13.0" in text


def test_a_training_step_is_shown_over_floats(tmp_path, monkeypatch):
    memory = {"qk": [3e6, 9e6], "float": [4e6, 10e6], "torchao": [8e6, 20e6]}
    fields = {"baselines": {"float": 1e-3}, "targets": {}, "memory": memory, "memory_target": 0.5}
    monkeypatch.setattr(sys, "argv", ["report.py", str(saved_run(tmp_path / "run.json", 2e-3, 0, **fields))])
    report.main()
    table = (tmp_path / "run.md").read_text(encoding="utf-8")
    assert "| 4 / 10 | 2.00 / 0.75 / 0.90 | 9.00 / 2.00 / 2.00 | **0.5** |" in table
    assert "1 of 1 rows miss" in table
    assert ">0.75<" in (tmp_path / "run-steps.svg").read_text(encoding="utf-8")


def test_comparing_removes_the_machines_drift(tmp_path):
    old, new = saved_run(tmp_path / "old.json", 1e-3, 1e-3), saved_run(tmp_path / "new.json", 3e-3, 2e-3)
    assert report.compare(Run.load(old), Run.load(new)).split()[-2:] == ["3.00", "1.50"]


def test_another_file_is_refused(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(ValueError, match="not a JSON file written by `make bench`"):
        Run.load(tmp_path / "other.json")


@pytest.mark.parametrize("wrong", [[0, 0, 0, 2.0], [1.0, 1, 0, 0], [0, 0, 0, torch.nan]])
def test_a_wrong_peer_is_not_timed(wrong):
    def contest(values):
        return Contest(lambda: torch.zeros(4), {"peer": lambda: torch.tensor(values)}, share=0.25)

    contest([0, 0, 0, 1.0]).check_peers()
    with pytest.raises(AssertionError, match="peer differs from qk"):
        contest(wrong).check_peers()
