"""check.py must bring something home from a run that fails, crashes or hangs. Needs no GPU."""

import sys
import time
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import check
from results import Result
from verdict import Outcome, verdict


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    return check.Runner(tmp_path)


def run_tests(runner, source, *options, seconds=120):
    (file := runner.logs / "test_it.py").write_text(f"import os, time, pytest\n{source}")
    return runner.pytest("it", time.time() + seconds, file, f"--rootdir={runner.logs}", *options)


def test_failures_are_grouped_and_a_crash_does_not_end_the_run(runner):
    source = """
def test_crash(): os.abort()
def test_needs_a_package(): raise ModuleNotFoundError("No module named 'pydantic'")
@pytest.mark.parametrize("n", range(40))
def test_many(n):
    if n % 2: raise RuntimeError(f"{n} values differ")
"""
    outcome = run_tests(runner, source, "-n1")
    status, missing, many, crash, last = verdict([outcome], runner.logs)
    assert status.startswith("FAILED") and status.endswith("21 failed, 20 passed, 1 skipped")
    assert missing.startswith("NOT TESTED: all that needs pydantic")
    assert many.startswith("20 x RuntimeError: ") and "test_it.py::test_many[" in many
    assert crash.startswith("1 x worker") and crash.endswith("test_it.py::test_crash")
    assert last == f"FAILED. The logs are in {runner.logs}"


@pytest.mark.parametrize("options", [(), ("-n1",)], ids=["alone", "workers"])
def test_pytest_winds_down_at_the_deadline(runner, monkeypatch, options):
    monkeypatch.setattr(check, "WIND_DOWN", 120)
    outcome = run_tests(runner, "@pytest.mark.parametrize('n', range(9))\ndef test(n): pass", *options)
    assert (outcome.word, outcome.not_run) == ("UNFINISHED", 8)
    assert outcome.status is not None


def test_the_rows_that_were_timed_survive_a_crash(runner):
    row = Result("", "first", "", 1, False, "cuda", 2.0, {"copy": 1.0}, {}, {}, 1, "")
    source = f"""
@pytest.fixture
def benchmark(): return type("Benchmark", (), {{"extra_info": {vars(row)}}})
def test_first(benchmark): pass
def test_second(): os.abort()
"""
    assert run_tests(runner, source, "-pno:benchmark").rows == [row]


def test_a_hang_is_killed_with_its_children(runner):
    outcome = runner.run("hang", "hang", time.time() + 2, "sh", "-c", "sleep 600 & echo $!; wait")
    assert (outcome.word, outcome.status) == ("UNFINISHED", None)
    with pytest.raises(FileNotFoundError):  # a dead process has none, even before it is reaped
        for _ in range(100):
            Path(f"/proc/{outcome.last_line}/exe").readlink()
            time.sleep(0.1)


def test_a_missing_program_is_named(runner):
    outcome = runner.run("tool", "tool", time.time() + 60, "no-such-tool")
    assert outcome.word == "FAILED" and "no-such-tool" in str(outcome)


def test_triton_gets_its_turn_after_cuda_fails_to_build_and_the_check_fails(runner, monkeypatch):
    def fail_some(deadline, command, log, env):
        return int(env.get("QK_CUDA") == "1" or "-c" in command)

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    monkeypatch.setattr(check, "_run_until", fail_some)
    check.run_stages(runner, time.time() + 60, ["check", "bench", "test"], ["cuda", "triton"])
    assert {each.name: each.word for each in runner.outcomes} == {
        "build": "FAILED",
        "build, no CUDA": "ok",
        "check": "FAILED",
        "compile": "ok",
        "bench": "ok",
        "test-triton": "ok",
    }


def test_the_verdict_has_30_lines_and_the_worst_rows():
    failures = {f"t::{n}": {"outcome": "failed", "reason": "x" * n} for n in range(99)}
    rows = [
        Result("", f"row {n}", "", 1, False, "cuda", n, {"copy": 1}, {}, {"copy": 1.1}, 1, "")
        for n in (1, 2, 4, 3)
    ]
    lines = verdict([Outcome("test", 1, 0, "", 99, failures, rows)], Path("logs"))
    assert len(lines) == 30 and lines[-1] == "FAILED. The logs are in logs"
    assert lines[1:4] == [
        "cuda: median 42% of the floor's speed, 3 of 4 rows miss a target",
        "  row 4: 4.00 times copy",
        "  row 3: 3.00 times copy",
    ]
