"""The manual's examples run, and its signatures are the real ones."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    namespace = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, namespace)


@pytest.mark.parametrize(
    "op", ["quant", "dequant", "fake_quant", "requant", "requant_fixed", "gated_fake_quant", "observe"]
)
def test_documented_schemas(op):
    (arguments,) = re.findall(
        rf"^{op}(\(Tensor x.*?\))$", (ROOT / "docs/ops.md").read_text(), re.DOTALL | re.MULTILINE
    )
    schema = str(getattr(torch.ops.qk, op).default._schema)
    assert schema.split(" -> ")[0] == f"qk::{op}{' '.join(arguments.split())}"
