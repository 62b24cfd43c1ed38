"""The manual's examples run, its signatures are the real ones, and its links lead somewhere."""

import re
from collections import Counter
from pathlib import Path

import pytest
import torch

import qk  # noqa: F401  (registers the ops)

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    """Each Python block, compiled so that a traceback points at its lines in the page."""
    text = read(page)
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield compile("\n" * text.count("\n", 0, block.start(1)) + block[1], str(page), "exec")


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", read(page), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The destinations of the page's relative links and images."""
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", without_code) if not re.match(r"\w+:", link)]


def anchors(page):
    """The anchors that GitHub gives the page's headings. It numbers a heading that repeats."""
    headings = re.findall(r"^#+ +(.*?) *$", prose(page), re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    destination = page.parent / path if path else page
    return destination.exists() and (not anchor or anchor in anchors(destination))


def with_examples():
    """The guides train and export whole models."""
    for page in (page for page in PAGES if "```python" in read(page)):
        yield pytest.param(page, marks=[pytest.mark.integration] if page.parent.name == "guides" else [])


@pytest.mark.parametrize("page", list(with_examples()), ids=name_of)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # guides write files
    namespace = {}
    for example in examples(page):
        exec(example, namespace)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


@pytest.mark.parametrize(
    "op", ["quant", "dequant", "fake_quant", "requant", "requant_fixed", "gated_fake_quant", "observe"]
)
def test_documented_schemas(op):
    (arguments,) = re.findall(
        rf"^{op}(\(Tensor x.*?\))$", read(ROOT / "docs/reference/ops.md"), re.DOTALL | re.MULTILINE
    )
    schema = str(getattr(torch.ops.qk, op).default._schema)
    assert schema.split(" -> ")[0] == f"qk::{op}{' '.join(arguments.split())}"
