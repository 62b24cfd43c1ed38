"""`python -m qk`, and the environment variables that are read at import."""

import os
import re
import subprocess
import sys

import pytest

from conftest import ISAS
from qk._cli import main
from qk._ops.backends import definitions


def python(*arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("QK_", "TRITON_"))}
    return subprocess.run(
        [sys.executable, *arguments], env=inherited | environment, capture_output=True, text=True
    )


def test_info_shows_the_choices_and_why_others_are_missing():
    output = python("-m", "qk", "info", QK_CPU_ISA="scalar", QK_BACKEND="reference").stdout
    for line in (
        "isa +scalar",
        "back end +reference",
        "  native, cpu +available",
        "  (neon|avx2) +missing: it needs",
    ):
        assert re.search(f"^{line}", output, re.MULTILINE)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("QK_CPU_ISA", "mmx", "there is none of that name. Available here:"),
        ("QK_CPU_ISA", "avx2" if "neon" in ISAS else "neon", "it needs an"),
        ("QK_BACKEND", "fast", "must be one of native, triton, reference"),
        ("QK_HUGE_PAGES", "no", "must be 0 or 1"),
    ],
)
def test_a_bad_setting_stops_the_import(variable, value, message):
    assert re.search(
        f"RuntimeError: {variable}.*{message}", python("-c", "import qk", **{variable: value}).stderr
    )


@pytest.mark.skipif(
    not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="needs Linux's huge pages"
)
@pytest.mark.parametrize("allowed", [True, False])
def test_large_outputs_ask_for_huge_pages(allowed):
    script = """
import torch, qk
x = torch.empty(2**24, dtype=torch.int8)
def advised(): return open("/proc/self/smaps").read().count(" hg")
before, y = advised(), qk.dequant(x, 1.0)
print(advised() > before)
"""
    assert python("-c", script, QK_HUGE_PAGES=str(int(allowed))).stdout.strip() == str(allowed)


def test_importing_loads_nothing_but_torch():
    script = "import sys, torch; before = set(sys.modules); import qk; print(*set(sys.modules) - before)"
    packages = {module.split(".")[0] for module in python("-c", script).stdout.split()}
    assert packages - sys.stdlib_module_names <= {"qk", "torch"}
    assert "qk" in packages


def test_check_passes_and_can_fail(capsys, monkeypatch):
    assert main(["check"]) == 0
    assert re.search(rf"^requant, gemmlowp( +ok){{{len(ISAS)}}}", capsys.readouterr().out, re.MULTILINE)
    monkeypatch.setattr(definitions, "round_float", lambda t, mode: (t + 0.5).floor())
    assert main(["check"]) == 1
    assert re.search(r"^quant +\d+ WRONG", capsys.readouterr().out, re.MULTILINE)


def test_the_demo_learns_and_its_integer_model_agrees(capsys):
    assert main(["demo"]) == 0
    output, progress = capsys.readouterr()
    assert len(re.findall(r"\d+ us +\d+ us", output)) == 4
    assert re.search("observing.*fake-quant.*ranges frozen: 100%", progress, re.DOTALL)
    assert [float(figure) > 95 for figure in re.findall(r"accuracy +([\d.]+)%", output)] == [True, True]
    assert int(re.search(r"(\d+) of 450 predictions differ", output.splitlines()[-1])[1]) <= 1


def test_the_demo_names_what_it_needs(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert main(["demo"]) == 1
    assert capsys.readouterr() == ("", "The demo needs another package: pip install scikit-learn\n")
