"""A pytest plug-in for check.sh: it skips what needs a package that the GPU machine lacks."""

import re

import pytest

OPTIONAL = "matplotlib|onnx|onnxruntime|onnxscript|pydantic|sklearn|torchao|tqdm|transformers|yaml"
MISSING = re.compile(rf"ModuleNotFoundError: No module named '({OPTIONAL})'")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.failed and (missing := MISSING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {missing[1]}")
    return report


pytest_runtest_makereport = pytest_make_collect_report
