"""Which way imports point, and what is loaded when."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import qk

PACKAGE = Path(qk.__file__).parent

# Each package, and those that it may import. The Quantizer imports deploy only on first use, as tested below.
LAYERS = {
    "_ops": set(),
    "_capture": set(),
    "_training": {"_ops"},
    "_dropin": {"_ops", "_training"},
    "quantization": {"_ops", "_training", "_capture", "deploy"},
    "deploy": {"_ops", "_training", "_capture", "quantization"},
}


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names]
            yield from (name.split(".")[1] for name in names if name.startswith("qk."))


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_one_way(package):
    found = {name for file in (PACKAGE / package).rglob("*.py") for name in imported_packages(file)}
    assert package in found
    assert found & LAYERS.keys() <= {package, *LAYERS[package]}


def run(script):
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.integration
def test_importing_qk_installs_no_import_hook():
    run("import sys, torch; before = list(sys.meta_path); import qk; assert sys.meta_path == before")


@pytest.mark.integration
def test_the_lazy_names_are_listed():
    run("import qk.quantization as q, qk; assert {*q.__all__} <= {*dir(q)} and {*qk.__all__} <= {*dir(qk)}")


@pytest.mark.integration
def test_a_first_prepare_and_training_load_nothing_of_deploy():
    run("""
import sys, torch, qk
from qk.quantization import Quantizer, QuantizerConfig

x = torch.randn(4, 3)
qk.FakeQuantize()(x)
for mode in ("graph", "eager"):
    quantizer = Quantizer(torch.nn.Linear(3, 2), QuantizerConfig(execution_mode=mode, quantize_bias=True))
    prepared = quantizer.prepare(x)
    with quantizer.training_mode():
        prepared(x).sum().backward()
    prepared.load_state_dict(prepared.state_dict())
    quantizer.summary()
assert "qk.deploy" not in sys.modules
quantizer.finalize()
assert "qk.deploy" in sys.modules
""")
