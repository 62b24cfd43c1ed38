"""The pytest plug-in of check.py. It records results, keeps to a deadline, and skips what lacks a package."""

import json
import os
import random
import re
import time

import pytest

OPTIONAL = "accelerate coreai_opt lightning matplotlib onnx onnxruntime onnxscript pydantic regex safetensors"
OPTIONAL += " ai_edge_litert peft sklearn torchao tqdm transformers yaml"
MISSING = re.compile(rf"ModuleNotFoundError: No module named '({OPTIONAL.replace(' ', '|')})'")
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def record(**fields):
    """One line at a time, so that what is known survives if the run is killed."""
    with open(os.environ["QK_CHECK_RECORDS"], "a", encoding="utf-8") as file:
        print(json.dumps(fields), file=file)


def pytest_collection_finish(session):
    record(collected=len(session.items))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Mixed up, the tests that compile most are shared out, and a run cut short samples every file."""
    if IS_WORKER:
        random.Random(0).shuffle(items)


def pytest_runtest_teardown(item):
    benchmark = getattr(item, "funcargs", {}).get("benchmark")
    if benchmark and benchmark.extra_info:  # pytest-benchmark writes its own file only at the end
        record(row=benchmark.extra_info)
    if time.time() > float(os.environ["QK_CHECK_DEADLINE"]):
        item.session.shouldstop = "out of time"


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.failed and (missing := MISSING.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {missing[1]}")
    return report


pytest_runtest_makereport = pytest_make_collect_report


def pytest_runtest_logreport(report):
    """A worker's reports reach the controller too, which also hears of its crash."""
    if IS_WORKER or (report.passed and report.when != "call"):
        return
    record(test=report.nodeid, outcome=report.outcome, reason=reason_in(report.longrepr))


def reason_in(details):
    if isinstance(details, tuple):  # a skip
        return details[2]
    if crash := getattr(details, "reprcrash", None):
        return crash.message.partition("\n")[0]
    return str(details or "").strip().rpartition("\n")[2]


pytest_collectreport = pytest_runtest_logreport
